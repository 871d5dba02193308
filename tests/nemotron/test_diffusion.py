"""The critic, remasking and grammars in Nemotron's diffusion, and the commands that run the model."""

import json
import math
import re

import pytest
import torch

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.errors import UsageError
from acdir_server.planner import Raw
from acdir_server.training.probe import Probe
from tests.families.test_training import RECIPE
from tests.golden.checkpoints import read_cases
from tests.golden.nemotron import MASK, check_together

CASES = {case["name"]: case for case in read_cases("nemotron")}
PROMPT = Raw(CASES["dlm-threshold-stop"]["prompt_ids"])
SMALL = {"algorithm": "diffusion", "block_length": 4, "max_tokens": 12, "seed": 0, "trace": True}


@pytest.fixture(scope="module")
def judged(nemotron):
    with Engine(nemotron, critic_ckpt_path=nemotron / "critic", device="cpu") as engine:
        yield engine


def test_a_critic_that_remasks_nothing_changes_no_token(judged):
    case = CASES["dlm-threshold-stop"]
    fields = {"block_length": 8, "unmask_policy": "threshold", "confidence_threshold": 0.9}
    result = judged.generate(PROMPT, algorithm="diffusion", count_logit_bias="1000,0,0", **fields)
    assert result.token_ids == case["output_ids"][:-1]
    assert result.stats["policy_decisions"] > 0 and 0 < result.stats["answer_score"] < 1
    check_together(judged, [CASES["ar-stop"], CASES["spec-lora-stop"]])  # The critic's defaults are set aside.


@pytest.mark.parametrize("fields", [{}, {"reforward_after_remask": False}, {"causal_context": False}], ids=str)
def test_remasks_stay_in_the_open_block(judged, fields):
    result = judged.generate(PROMPT, count_logit_bias="0,1000,0", **SMALL, **fields)
    remasks = [(record["block"], each["position"]) for record in result.trace for each in record["remasks"]]
    assert len(remasks) > 3 and all(position // 4 == block for block, position in remasks)
    assert "causal_context" in fields or all(position % 4 for _, position in remasks)
    assert len(result.token_ids) == 12 and MASK not in result.token_ids


@pytest.mark.parametrize(
    ("retry", "fields"),
    [("restart", {"unmask_policy": "critic"}), ("backtrack", {}), ("backtrack", {"guided_regex": r"(\[\d+\])+a[c-f]"})],
)
def test_a_doubted_answer_is_tried_again(judged, retry, fields):
    result = judged.generate(PROMPT, max_tries=3, retry=retry, count_logit_bias="1000,0,0", **SMALL, **fields)
    assert (result.status, result.stats["tries"]) == ("ok", 3) and MASK not in result.token_ids


@pytest.mark.parametrize("pattern", [r"[a-c]{5}x\d", r"abcdefghi\[4\d\d\]z"])
def test_a_reply_fits_its_grammar(judged, pattern):
    result = judged.generate(PROMPT, guided_regex=pattern, **SMALL | {"max_tokens": 24})
    assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


def test_answers_are_judged_and_scored(judged):
    reply = CASES["ar-stop"]["output_ids"][:6]
    (answer,) = judged.judge(PROMPT, [reply], block_length=4)
    assert len(answer.tokens) == 6 and 0 < answer.answer_score < 1
    written = judged.generate(PROMPT, max_tokens=6, top_logprobs=0)
    (scored,) = judged.loglikelihood([(PROMPT.prompt, reply)])
    assert scored.loglikelihood == pytest.approx(sum(each.logprob for each in written.logprobs), abs=1e-4)


def test_training_reads_a_block_as_serving_does(nemotron):
    with Engine(nemotron, algorithm="diffusion", block_length=4, device="cpu") as engine:
        result = engine.generate(PROMPT, max_tokens=8, block_steps=1, top_logprobs=0)
        tokens, wanted = torch.tensor([result.token_ids], dtype=torch.int32), torch.arange(8)[None] > 4
        prompt = torch.tensor([PROMPT.prompt], dtype=torch.int32)
        opinion = Probe(engine)(prompt, tokens.masked_fill(wanted, MASK), wanted, tokens)
    assert opinion[2][wanted].tolist() == pytest.approx([math.exp(each.logprob) for each in result.logprobs[5:]], 1e-3)


def test_a_flag_that_the_default_algorithm_lacks_is_refused(nemotron):
    with pytest.raises(UsageError, match="set algorithm to diffusion"):
        Engine(nemotron, remask_method="low_confidence", device="cpu")


@pytest.fixture
def sums(tmp_path):
    rows = (json.dumps({"question": f"{7**n} + 1?", "answer": 7**n + 1}) + "\n" for n in range(12))
    (data := tmp_path / "sums.jsonl").write_text("".join(rows))
    return data


@pytest.mark.slow
def test_a_trained_critic_makes_diffusion_the_default(nemotron, sums, tmp_path):
    paths = ["--ckpt_path", nemotron, "--data", sums, "--output", critic := tmp_path / "critic"]
    assert main(["train-critic", *map(str, paths), *RECIPE.split(), "--block_length", "4"]) == 0
    with Engine(nemotron, critic_ckpt_path=critic, device="cpu") as engine:
        stats = engine.generate("2 + 1?", gen_length=10, remask_method="count_set", max_tries=2).stats
        assert stats["algorithm"] == "diffusion" and 0 <= stats["answer_score"] <= 1
        check_together(engine, [CASES["ar-stop"], CASES["spec-lora-stop"]])


@pytest.mark.slow
def test_eval_and_stats_report_tokens_a_cycle(nemotron, sums, tmp_path, capsys):
    output, log = tmp_path / "run", tmp_path / "stats.jsonl"
    flags = ["--ckpt_path", nemotron, "--data", sums, "--limit", 3, "--gen_length", 8, "--device", "cpu"]
    assert main(["eval", *map(str, flags), "--output", str(output)]) == 0
    rows = [json.loads(line)["stats"] for line in (output / "predictions.jsonl").read_text().splitlines()]
    mean = sum(row["tokens_per_cycle"] * row["cycles"] for row in rows if row["cycles"]) / sum(
        row["cycles"] for row in rows
    )
    assert json.loads((output / "summary.json").read_text())["tokens_per_cycle"] == pytest.approx(mean)
    assert "tokens/cycle" in capsys.readouterr().out
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["stats", str(log)]) == 0 and "tokens/cycle" in capsys.readouterr().out
