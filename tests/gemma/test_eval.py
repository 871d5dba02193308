"""`acdir eval` on DiffusionGemma, which always samples and takes no temperature."""

from acdir_server.commands import main
from tests.evaluation.harness import predictions_of, results_of, summary_of, write_lines


def evaluate(gemma, output, answers, *flags):
    data = write_lines(
        output.parent / "data.jsonl", [{"question": "?" * n, "answer": x} for n, x in enumerate(answers, 1)]
    )
    model = ["--ckpt_path", gemma, "--device", "cpu", "--max_tokens", 12, "--max_denoising_steps", 2]
    return main(list(map(str, ["eval", "--data", data, "--scorer", "exact", *model, "--output", output, *flags])))


def test_replies_are_the_engines_and_shards_repeat_them(gemma, engine, tmp_path):
    assert evaluate(gemma, tmp_path / "first", ["never"] * 2) == 0
    stats = predictions_of(tmp_path / "first")[0]["stats"]
    expected = engine.generate("?", max_tokens=12, max_denoising_steps=2, seed=stats["seed"])
    answers = [expected.text, "never"]
    assert evaluate(gemma, tmp_path / "whole", answers) == 0
    assert [each["correct"] for each in predictions_of(tmp_path / "whole")] == [True, False]
    assert stats["algorithm"] == "renoise" and stats["forward_passes"] == expected.stats["forward_passes"]
    for shard in ("1/2", "0/2"):
        assert evaluate(gemma, tmp_path / "parts", answers, "--shard", shard) == 0
    assert results_of(tmp_path / "parts") == results_of(tmp_path / "whole")
    assert evaluate(gemma, tmp_path / "whole", answers, "--t_max", 0.9) == 2


def test_several_samples_differ_without_a_temperature(gemma, tmp_path, caplog):
    assert evaluate(gemma, tmp_path / "first", ["never"], "--n", 2) == 0
    [first] = predictions_of(tmp_path / "first")
    assert evaluate(gemma, tmp_path / "second", [first["further_samples"][0]["text"]], "--n", 2) == 0
    assert summary_of(tmp_path / "second")["metrics"] == {"pass@1": 0.5, "pass@2": 1, "maj@2": 0}
    assert "no effect" not in caplog.text
