"""Users' scorers and rules in `acdir eval` and `acdir matrix`, and what happens to stored results when they change."""

import json
from pathlib import Path

import pytest

from tests.evaluation.harness import ROOT, predictions_of, summary_of, write_lines, write_sums

WITHIN = ROOT / "examples" / "plugins" / "within.py"
RULE = "from acdir_server.decoding.rules.random import build\n"


@pytest.fixture
def sums(acdir, endpoint):
    """The references are 1 to 4, and the server always says 4."""
    endpoint.answer = lambda body: "It is 4."
    write_sums("sums.jsonl", 4)

    def run(*flags, output="run", status=0):
        return acdir("eval", "--data", "sums.jsonl", "--url", endpoint.url, "--output", output, *flags, status=status)

    return run


def test_a_scorer_gets_its_checked_options_and_the_server_does_not(sums, endpoint):
    flags = ["--plugins", WITHIN, "--scorer", "Within", "--plugin_options"]
    assert "tolerance: Input should be greater" in sums(*flags, '{"tolerance": -1}', status=2).err
    sums(*flags, '{"tolerance": 0.3}')
    assert summary_of("run")["accuracy"] == 0.5 and not any("plugin_options" in body for body in endpoint.bodies)
    assert "scorer_options was {'tolerance': 0.3}" in sums(*flags, '{"tolerance": 0.5}', status=2).err
    assert "load your own with --plugins" in sums("--scorer", "within", status=2).err


def test_a_sampler_gets_an_option_that_the_scorer_takes_too(sums, endpoint):
    Path("both.py").write_text(WITHIN.read_text() + "def decode(canvas): yield")
    flags = ["--plugins", "both.py", "--scorer", "both", "--algorithm", "both"]
    sums(*flags, "--plugin_options", '{"tolerance": 0.3}')
    assert summary_of("run")["accuracy"] == 0.5 and endpoint.bodies[0]["plugin_options"] == {"tolerance": 0.3}


def test_an_edited_scorer_scores_the_stored_replies_again(sums, endpoint, caplog):
    flags = ["--plugins", "mine.py", "--scorer", "mine"]
    Path("mine.py").write_text("def score(reply, references): return references[0] in reply")
    sums(*flags)
    Path("mine.py").write_text("def score(reply, references): return int(references[0]) / 4")
    output = sums(*flags).out
    assert len(endpoint.bodies) == 4 and "scoring 4 stored replies" in caplog.text
    assert "3 replies had another score" in output and "score, %" in output and "62.5 [" in output
    assert [(each["score"], each.get("earlier_score")) for each in predictions_of("run")][2:] == [(0.75, 0), (1, None)]


@pytest.mark.parametrize(("result", "told"), [("1 / 0", "raised ZeroDivisionError"), ("'yes'", "returned 'yes'")])
def test_a_failing_scorer_gives_no_verdict_and_loses_no_reply(sums, endpoint, result, told):
    flags = ["--plugins", "mine.py", "--scorer", "mine"]
    Path("mine.py").write_text(f"def score(reply, references): return references != ['2'] or {result}")
    assert f"The scorer mine {told}" in sums(*flags, status=1).err
    assert [summary_of("run")[name] for name in ("complete", "count", "accuracy")] == [False, 3, 1]
    Path("mine.py").write_text("def score(reply, references): return True")
    sums(*flags)
    assert len(endpoint.bodies) == 4 and [summary_of("run")[name] for name in ("accuracy", "rescored")] == [1, 0]


def test_verdicts_of_the_first_scorers_are_never_mixed_with_new_ones(acdir, sums, endpoint):
    sums("--shard", "0/2", output="old")
    sums("--shard", "1/2", output="new")
    run, (file,) = json.loads(Path("old/run.json").read_text()), Path("old").glob("*.jsonl")
    del run["problems"]["scorer_version"]
    Path("old/run.json").write_text(json.dumps(run))
    stored = [json.loads(line) | {"correct": True, "score": 1.0} for line in file.read_text().splitlines()]
    write_lines(file, [{key: each[key] for key in each.keys() - {"scorer_version"}} for each in stored])
    assert "another version of the scorer" in acdir("eval", "--merge", "old", "new", "--output", "all", status=2).err
    sums("--shard", "1/2", output="old")
    assert [summary_of("old")[name] for name in ("complete", "accuracy", "rescored")] == [True, 0.25, 2]
    assert len(endpoint.bodies) == 6


def test_an_edited_rule_is_refused_and_the_report_says_whose_result_it_shows(acdir, checkpoint, tmp_path, caplog):
    (tmp_path / "files").mkdir()
    write_sums("files/sums.jsonl", 1)
    Path("files/my_rule.py").write_text(RULE)
    Path("files/m.toml").write_text(f"""
        [defaults]
        plugins = ["my_rule.py", "{WITHIN}"]
        gen_length = 4
        [tasks.sums]
        data = "sums.jsonl"
        scorer = "within"
        plugin_options.tolerance = 0.1
        [settings.plain]
        [settings.mine]
        remask_method = "my_rule"
        remask_rate = 1
    """)
    flags = ["matrix", "files/m.toml", "--ckpt_path", checkpoint, "--device", "cpu", "--output", "out"]
    acdir(*flags)
    assert summary_of("out/sums/mine")["remask_count_mean"] > 0 and "no effect" not in caplog.text
    Path("files/my_rule.py").write_text(RULE + "# Edited.\n")
    output = acdir(*flags, status=1)
    assert "1 of 2 cells" in output.err and "plugins was {'my_rule':" in output.err
    assert output.out.count("an earlier run's") == 1 and "not finished" not in output.out


def test_a_matrix_sweeps_a_plugins_option(acdir, sums, endpoint):
    Path("m.toml").write_text("""
        [tasks.sums]
        data = "sums.jsonl"
        [settings.near]
        sweep.plugin_options.tolerance = [0, 0.5]
    """)
    acdir("matrix", "m.toml", "--url", endpoint.url, "--plugins", WITHIN, "--scorer", "within", "--output", "out")
    assert [summary_of(f"out/sums/near@{value}")["accuracy"] for value in (0, 0.5)] == [0.25, 0.75]
