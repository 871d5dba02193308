"""What an evaluation may replace in its folder, and what it says of the results that are stored there."""

import json
import shutil

import pytest

from acdir_server.errors import UsageError
from acdir_server.evaluation.report_files import HASHES
from acdir_server.evaluation.same_run import check_served, differences
from acdir_server.metrics import scorers
from tests.evaluation.harness import predictions_of, write_lines, write_sums


def test_a_needle_map_replaces_only_a_map_that_eval_wrote(acdir, endpoint, tmp_path):
    write_lines("ruler.jsonl", [{"input": "The number is 7. Which?", "outputs": ["7"], "length": 64}])
    command = ["eval", "--task", "niah", "--data", "ruler.jsonl", "--url", endpoint.url, "--output", "run"]
    picture = tmp_path / "run" / "map.png"
    picture.parent.mkdir()
    picture.write_bytes(b"my own, from Matplotlib")
    assert "map.png" in acdir(*command, status=2).err and not endpoint.bodies
    picture.unlink()
    acdir(*command)
    (tmp_path / "run" / HASHES).unlink()  # As an earlier release left the folder.
    acdir(*command)

    shutil.copytree("run", "shard")
    picture.write_bytes(edited := picture.read_bytes() + b"edited")
    for arguments in (command, ["eval", "--merge", "shard", "--output", "run"]):
        assert "`acdir eval` did not write" in acdir(*arguments, status=2).err
    assert picture.read_bytes() == edited


def test_progress_counts_the_new_scores_of_stored_replies(acdir, endpoint, tmp_path, monkeypatch):
    command = ["eval", "--data", write_sums("sums.jsonl", 4), "--url", endpoint.url, "--output", "run"]
    acdir(*command)
    stale = [each | {"correct": False, "score": 0.0} for each in predictions_of("run")[:3]]
    write_lines(tmp_path / "run" / "predictions.jsonl", stale)
    monkeypatch.setattr(scorers, "VERSION", scorers.VERSION + 1)
    assert "4/4, 100.0% right" in acdir(*command).err


def test_a_refusal_names_the_earlier_demo_critic():
    old, new = ({"critic_fingerprint": each, "remask_method": "count_set"} for each in ("67308e7b84d80ac2", "other"))
    runs = [{"format_version": 1, "problems": {}, "settings": each} for each in (old, new)]
    assert "demo critic of an earlier ACDiR" in json.dumps(differences(*runs))
    assert "git archive 9241f53:acdir_server/demo/critic" in json.dumps(differences(*runs))
    assert "demo critic" not in json.dumps(differences(*reversed(runs)))
    with pytest.raises(UsageError, match="demo critic of an earlier ACDiR"):
        check_served(old, new)
