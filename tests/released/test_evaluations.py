"""An evaluation that a release began ends as it would have ended there. record_evaluations.py wrote the folders."""

import contextlib
import functools
import json
import shutil
from pathlib import Path

import pytest

from acdir_server.commands import main
from tests.api.harness import Server
from tests.evaluation.harness import predictions_of, summary_of
from tests.released.runs import EVALUATIONS, SERVED, write_inputs

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
RUNS = [(release, name) for release, runs in EVALUATIONS.items() for name in runs if name != "matrix"]


@pytest.fixture(scope="module")
def server_of(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(actor):
            folder = HERE / ("stored" if actor == "actor" else "actors") / actor
            return stack.enter_context(Server(tmp_path_factory.mktemp("server"), "--ckpt_path", folder))

        yield start


@pytest.fixture
def interrupted(tmp_path, monkeypatch, server_of):
    """Copy a release's folder as it was after its first problem, and return the command that resumes it."""
    monkeypatch.chdir(shutil.copytree(HERE / "stored", tmp_path / "stored"))
    shutil.copytree(HERE / "actors", ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    write_inputs()

    def copy(release, name):
        shutil.copytree(HERE / "evaluations" / release / name, "run")
        for file in Path("run").rglob("predictions.jsonl"):
            file.write_text(file.read_text().splitlines(keepends=True)[0])
        if name in SERVED:
            server = server_of(SERVED[name])
            run = json.loads(Path("run/run.json").read_text())
            run["settings"]["url"] = f"{server.url}/v1"
            Path("run/run.json").write_text(json.dumps(run))
        return [*EVALUATIONS[release][name], *(["--url", server.url] if name in SERVED else []), "--output", "run"]

    return copy


def outcome_of(folder):
    figures = [summary_of(folder)[key] for key in ("format_version", "scorer", "count", "refused", "accuracy")]
    return figures, [(each["question"], each["text"], each["extracted"]) for each in predictions_of(folder)]


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_it_resumes_with_its_own_scorer_problems_and_samples(interrupted, release, name):
    command, released = interrupted(release, name), HERE / "evaluations" / release / name
    for _ in range(2):  # The second time it is finished.
        assert main(command) == 0
        assert outcome_of("run") == outcome_of(released)
    assert predictions_of("run")[0]["started"] == predictions_of(released)[0]["started"]
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 1
    assert summary_of("run")["settings"]["model"] != "any-name"


def test_a_matrixs_further_cells_are_scored_as_its_first(interrupted):
    command = [each for each in interrupted("238a251", "matrix") if each not in ("--only", "first")]
    assert main(command) == 0
    assert outcome_of("run/mmlu/first") == outcome_of(HERE / "evaluations/238a251/matrix/mmlu/first")
    assert [summary_of("run/mmlu/second")[key] for key in ("format_version", "scorer")] == [1, "likelihood"]


def test_replies_that_were_added_since_hold_it_to_the_whole_hash(interrupted, capsys):
    command = interrupted("238a251", "samples")
    assert main(command) == 0
    Path("actor/special_tokens_map.json").write_text("{}")  # The fingerprint skips this file.
    assert main(command) == 2 and "actor_hash was" in capsys.readouterr().err


def test_a_run_that_knows_its_model_only_by_name_refuses_a_server_with_another(interrupted, capsys):
    command, file = interrupted("0ecc396", "served"), Path("run/predictions.jsonl")
    file.write_text(file.read_text().replace("acdir:actor-only", "acdir:some-critic"))
    assert main(command) == 2 and "come from the model 'acdir:some-critic'" in capsys.readouterr().err
