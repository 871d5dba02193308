"""Several samples for a problem, and part marks."""

import pytest
from acdir_server.metrics.voting import majority

from acdir_server import Engine
from tests.evaluation.harness import predictions_of, question_of, summary_of, write_lines, write_sums


@pytest.mark.parametrize("flags", [("--n", 5), ("--extra_body", '{"n": 5}')])
def test_all_samples_count(acdir, endpoint, flags, caplog):
    answers = {"0": ["7", "1", r"\frac{2}{2}", "7", "1.0"], "1": ["5", "5", "2", "6", "8"]}  # 1 and 2 are right.
    endpoint.answer = lambda body: [rf"\boxed{{{each}}}" for each in answers[question_of(body).split()[2]][: body["n"]]]
    line = ["eval", "--data", write_sums("sums.jsonl", 2), "--url", endpoint.url, "--output", "run"]
    line += ["--temperature", 1]
    assert "maj@5, %" in acdir(*line, *flags).out
    summary = summary_of("run")
    assert (summary["accuracy"], summary["completion_tokens_mean"]) == (pytest.approx(0.4), 1)
    assert summary["metrics"] == pytest.approx({"pass@1": 0.4, "pass@2": (0.9 + 0.4) / 2, "pass@5": 1, "maj@5": 0.5})
    assert "n was 5, now 3" in acdir(*line, "--n", 3, status=2).err


def test_a_server_that_ignores_n_is_refused(acdir, endpoint):
    line = ["eval", "--data", write_sums("sums.jsonl", 2), "--url", endpoint.url, "--output", "run", "--n", 2]
    assert "sent 1 choices where `n` asked for 2" in acdir(*line, "--temperature", 1, status=2).err


def test_samples_in_process_are_the_engines_choices(acdir, checkpoint, caplog):
    line = ["eval", "--data", write_sums("sums.jsonl", 1), "--ckpt_path", checkpoint, "--gen_length", 4, "--n", 3]
    acdir(*line, "--temperature", 1, "--output", "run")
    (first,) = predictions_of("run")
    with Engine(checkpoint) as engine:
        own = engine.generate_many([first["question"]], n=3, gen_length=4, temperature=1, seed=first["stats"]["seed"])
    assert [each["text"] for each in (first, *first["further_samples"])] == [each.text for each in own]
    assert "no effect" not in caplog.text
    acdir(*line, "--unmask_policy", "random", "--output", "random")


@pytest.mark.parametrize("flags", ["", "--temperature 1 --top_k 1", "--temperature 1 --no_sample"])
def test_samples_that_would_be_equal_are_refused_before_any_is_asked(acdir, checkpoint, endpoint, tmp_path, flags):
    line = ["eval", "--data", write_sums("sums.jsonl", 1), "--n", 8, *flags.split(), "--output", "run"]
    for model in (["--ckpt_path", checkpoint], ["--url", endpoint.url]):
        assert "all 8 samples are the same" in acdir(*line, *model, status=2).err
    assert not endpoint.bodies and not (tmp_path / "run").exists()


def test_the_earliest_answer_wins_a_tie_and_none_abstains():
    assert majority([None, None, None, "b", "A.", "a", "B"]) == 3 and majority([None]) is None


def test_summaries_are_reported_by_rouge(acdir, endpoint):
    write_lines("news.jsonl", [{"article": "Long.", "summary": text} for text in ("rain fell", "snow fell")])
    endpoint.answer = lambda body: "Rain fell."
    output = acdir("eval", "--data", "news.jsonl", "--url", endpoint.url, "--output", "run").out
    assert "75.0 [" in output and "accuracy" not in output and summary_of("run")["metrics"]["rouge2"] == 0.5
    assert question_of(endpoint.bodies[0]) == "Long.\n\nSummarize the text above."
