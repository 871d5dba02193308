"""What a request to DiffusionGemma may ask: its settings, the trace, structured output and the judge."""

import json
import math
import re

import pytest
import torch
from jsonschema import validate

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.rules.count_set import CountSet
from acdir_server.errors import GenerationError, RequestError, UsageError
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings
from acdir_server.text.grammar.cursor import GrammarCursor
from acdir_server.training.canvas_probe import CanvasProbe
from acdir_server.training.critic_training import train_critic
from acdir_server.training.recipes import CriticData, CriticRecipe
from tests.golden.gemma import CANVAS, ENDS

QUICK = {"max_denoising_steps": 3, "seed": 5}


@pytest.mark.parametrize(
    "fields",
    [
        *({name: 2} for name in ("temperature", "top_k", "steps", "block_length", "speculate", "cfg_scale")),
        *({"unmask_policy": "entropy"}, {"llada_fast_mode": "dual_cache"}, {"remask_method": "low_confidence"}),
        *({"retry": "backtrack"}, {"t_max": 0.4}, {"entropy_bound": 0}, {"confidence_threshold": 0}),
        {"algorithm": "autoregressive"},
    ],
    ids=str,
)
def test_a_setting_that_means_nothing_is_refused_by_name(engine, fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        engine.planner.jobs(["Hi"], RequestSettings(**fields))


def test_what_the_model_cannot_do_is_refused(engine, gemma):
    with pytest.raises(RequestError, match="defines no likelihood"):
        engine.loglikelihood([("a", "b")])
    with pytest.raises(RequestError, match="cannot see what follows"):
        engine.generate(Raw("a", "b"))
    with pytest.raises(RequestError, match="maximum context length"):  # The canvas is whole, however short the reply.
        engine.generate(Raw([20] * (1024 - CANVAS + 1)), max_tokens=1)
    with pytest.raises(UsageError, match="cannot offload their cache"):
        Engine(gemma, offload="cache")


@pytest.mark.parametrize("fields", [{"t_max": 1.0}, {"max_denoising_steps": 4}, {"confidence_threshold": 1.5}], ids=str)
def test_other_families_refuse_its_settings(checkpoint, fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        Planner(EngineConfig(EngineOptions(ckpt_path=checkpoint))).jobs(["Hi"], RequestSettings(**fields))


def test_a_stats_row_repeats_its_answer_and_the_trace_rebuilds_it(engine):
    first = engine.generate("Hi", max_tokens=20, algorithm="diffusion", confidence_threshold=1.5, trace=True)
    again = {name: value for name, value in first.stats.items() if name in RequestSettings.model_fields}
    assert engine.generate("Hi", **again).canvas_ids == first.canvas_ids
    assert engine.generate("Hi", **again | {"seed": again["seed"] + 1}).canvas_ids != first.canvas_ids
    standing = {}
    for record in first.trace:
        for remask in record["remasks"]:
            assert standing.pop(remask["position"]) == remask["token_id"]
        standing |= {commit["position"]: commit["token_id"] for commit in record["commits"]}
    assert [standing[position] for position in range(len(standing))] == first.canvas_ids


def test_logit_bias_and_min_tokens_act_on_every_position(engine):
    result = engine.generate("Hi", logit_bias={16: 100}, min_tokens=CANVAS + 2, **QUICK)
    assert (len(result.token_ids), result.finish_reason, result.stats["open_ended"]) == (CANVAS + 2, "stop", True)
    assert not ENDS.keys() & set(result.token_ids)


_SCHEMA = {
    "type": "object",
    "properties": {"a long name of a key": {"type": "string", "maxLength": 9}, "fits": {"type": "boolean"}},
    "required": ["a long name of a key", "fits"],
    "additionalProperties": False,
}
_FORMS = [
    ({"json": _SCHEMA}, lambda text: validate(json.loads(text), _SCHEMA) is None),
    ({"regex": "[a-f]{20}-[0-9]{2,3}"}, re.compile("[a-f]{20}-[0-9]{2,3}").fullmatch),
    ({"choice": ["yes", "no"]}, {"yes", "no"}.__contains__),
    ({"choice": ["x" * CANVAS]}, ("x" * CANVAS).__eq__),
]


@pytest.mark.parametrize("steps", [1, 4, pytest.param(48, marks=pytest.mark.slow)])
def test_a_finished_reply_fits_its_form(engine, steps):
    requests = [RequestSettings(structured_outputs=form, max_denoising_steps=steps, seed=steps) for form, _ in _FORMS]
    results = engine.run([engine.planner.jobs(["Hi"], request)[0] for request in requests])
    for result, (_, fits) in zip(results, _FORMS, strict=True):
        assert result.finish_reason == "stop" and fits(result.text), result.text
        assert result.stats["forward_passes"] <= (steps + CANVAS) * len(result.canvas_ids) // CANVAS


def test_a_form_changes_no_reply_that_fits_and_a_cut_reply_is_not_finished(engine):
    only_text = dict.fromkeys([*range(100), *range(194, 640)], -100)
    free = engine.generate("Hi", max_tokens=CANVAS, logit_bias=only_text, **QUICK)
    held = engine.generate("Hi", max_tokens=CANVAS, logit_bias=only_text, guided_regex="[!-~]{16}", **QUICK)
    assert (held.text, held.finish_reason, held.stats["forward_passes"]) == (free.text, "stop", 3)
    assert engine.generate("Hi", max_tokens=3, guided_regex="[!-~]{16}", **QUICK).finish_reason == "length"


def test_a_grammar_that_fails_fails_only_its_own_request(engine, monkeypatch):
    def too_slow(cursor, length):
        raise cursor._compiled.fail("it took too long")

    monkeypatch.setattr(GrammarCursor, "allowed", too_slow)
    free = engine.stream("Hi", max_tokens=4 * CANVAS, ignore_eos=True, **QUICK)
    next(free)
    with pytest.raises(GenerationError, match="it took too long"):
        engine.generate("Hi", guided_regex="[a-z]{18}", **QUICK)
    assert len(list(free)[-1].token_ids) == 4 * CANVAS


@pytest.mark.parametrize("form", [{}, {"guided_regex": "[a-z]{18}"}], ids=["free", "held"])
def test_retries_return_the_best_judged_try(engine, form):
    request = {"max_tokens": 20, "ignore_eos": not form, **QUICK, **form}
    result = engine.generate("Hi", max_tries=3, trace=True, **request)
    assert result.stats["tries"] == 3
    tries, standing = [], {}
    for record in result.trace:
        standing |= {commit["position"]: commit["token_id"] for commit in record["commits"]}
        if "answer_score" in record:
            tries.append((record["answer_score"], [standing[at] for at in range(len(result.token_ids))]))
    assert tries[0][1] == engine.generate("Hi", **request).token_ids
    assert len({tuple(tokens) for _, tokens in tries}) == 3
    assert tries[result.stats["kept_try"]] == (result.stats["answer_score"], result.token_ids)
    assert result.stats["answer_score"] == (None if form else max(tries)[0])


def test_training_shows_the_judge_what_serving_does(engine, monkeypatch):
    seen, judge_answer = [], CountSet.judge_answer
    monkeypatch.setattr(CountSet, "judge_answer", lambda *given: seen.append(given[1]) or judge_answer(*given))
    prompt, answer = list(range(100, 190)), list(range(200, 237))
    (judged,) = engine.judge(Raw(prompt), [answer], seed=0)
    assert len(judged.tokens) == len(answer) and all(math.isfinite(each.score) for each in judged.tokens)
    (window,) = seen
    assert window.tokens.tolist() == [[*answer, 16]]
    tokens = torch.tensor(window.tokens).repeat(2, 1)
    prompts = torch.tensor([[-1, *prompt], [7, *prompt]], dtype=torch.int32)
    opinion = CanvasProbe(engine)(prompts, tokens, tokens >= 0, tokens, with_hidden=True)
    torch.testing.assert_close(opinion.hidden[: tokens.shape[1]], window.visible.hidden[0], atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(opinion.asked_probability[:1], window.visible.probability, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_judge_is_trained_and_then_served(gemma, tmp_path):
    rows = (json.dumps({"question": f"What is {number} + 1?", "answer": str(number + 1)}) for number in range(20))
    (tmp_path / "sums.jsonl").write_text("\n".join(rows))
    options = EngineOptions(ckpt_path=gemma, device="cpu", gen_length=12, max_denoising_steps=2)
    data, sizes = CriticData(data=str(tmp_path / "sums.jsonl")), {"answer_rollouts": 6, "answer_steps": 4}
    with pytest.raises(UsageError, match="Leave --gate_steps out"):
        train_critic(options, data, CriticRecipe(gate_steps=5), tmp_path / "critic")
    assert "tries that restart" in train_critic(
        options, data, CriticRecipe(**sizes, answer_batch=4), tmp_path / "critic"
    )
    with Engine(gemma, critic_ckpt_path=tmp_path / "critic", device="cpu") as served:
        assert 0 < served.generate("What is 3 + 1?", max_tries=2).stats["answer_score"] < 1
