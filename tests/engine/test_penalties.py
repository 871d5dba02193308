"""Penalties, `bad_words` and `allowed_token_ids`, against transformers' processors and uncached passes."""

import math
import pickle
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from acdir_server import Engine
from acdir_server.decoding.rows import LogitRows
from acdir_server.decoding.sampling_plan import SamplingPlan
from acdir_server.engine.model_runner.upload import StagingBuffer
from acdir_server.errors import RequestError
from acdir_server.jobs import Delta
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.full_critic import FAMILIES, UNSHRUNK, fitted, mixed_settings
from tests.engine.naive import uncached_logits
from tests.engine.scripted import remask
from tests.engine.strategies import job_of, prompts
from tests.engine.test_autoregressive import served  # noqa: F401
from tests.engine.test_lookahead import run
from tests.tiny import EOS, EOT, MASK

A, B, C = 64, 65, 66  # The letters' ids.
SILENT = 260  # The model has this token, and its tokenizer does not.
PROMPT = [10, A, 30, B, EOT]
PENALTIES = {"repetition_penalty": 1.7, "frequency_penalty": 0.6, "presence_penalty": -0.4}
CROWDED = {"logit_bias": {A: 24, B: 24, C: 20}, "bad_words": ["bb", "aba", "ca"]}
_limits = st.fixed_dictionaries(
    {
        "bad_words": st.lists(st.text("ab", min_size=2, max_size=4), min_size=1, max_size=3),
        "logit_bias": st.sampled_from([{A: 30, B: 30}, {A: 30}, {A: 20, B: 20, SILENT: 20, EOS: 15}]),
        "allowed_token_ids": st.sampled_from([None, [A, B, C], [A, B, C, SILENT, EOT]]),
        "frequency_penalty": st.sampled_from([0, 1.5]),
        "repetition_penalty": st.sampled_from([1, 1.2]),
        "max_tries": st.sampled_from([1, 3]),
        "retry": st.sampled_from(["restart", "backtrack"]),
        "stop": st.just([]),
    }
)
limited_requests = st.tuples(prompts, st.builds(lambda base, limits: base | limits, mixed_settings, _limits))


def penalized(logits, prompt, written, request):
    """Return one row's logits after transformers' repetition penalty and OpenAI's formula."""
    from transformers import RepetitionPenaltyLogitsProcessor

    processor = RepetitionPenaltyLogitsProcessor(request["repetition_penalty"])
    logits = processor(torch.tensor([prompt + written]), logits[None].clone())[0]
    for token, count in Counter(written).items():
        logits[token] -= count * request["frequency_penalty"] + request["presence_penalty"]
    return logits


def canvas_logits(engine, canvas):
    return uncached_logits(engine, PROMPT + canvas, 4)[len(PROMPT) :].clone()


def test_an_autoregressive_model_writes_what_transformers_does(served):  # noqa: F811
    engine, model = served
    letters, prompt = [A, B, C, C + 1, EOS], [*range(40, 70), EOS, 5]
    words = {"aa": [A, A], "bcb": [B, C, B], "d": [C + 1], "cc": [C, C], "bb": [B, B]}
    limits = {"bad_words": list(words), "allowed_token_ids": letters, "ignore_eos": True, "logit_bias": {EOS: -9}}
    theirs = {"bad_words_ids": list(words.values()), "prefix_allowed_tokens_fn": lambda *_: letters}
    theirs |= {"sequence_bias": [[[EOS], -9.0]]}
    for factor, own, other in ((1.5, {"ignore_eos": True}, {}), (0.7, {"ignore_eos": True}, {}), (1.3, limits, theirs)):
        job = job_of(engine, prompt, own | {"max_tokens": 24, "repetition_penalty": factor})
        expected = model.generate(
            torch.tensor([prompt]), max_new_tokens=24, repetition_penalty=factor, eos_token_id=263, **other
        )
        [(*_, result)] = run(engine, [(0, job)], looks_ahead=True)
        assert result.token_ids == expected[0, len(prompt) :].tolist()


def test_an_autoregressive_models_probabilities_follow_all_three_penalties(served):  # noqa: F811
    engine, model = served
    bias, prompt = {0: 12, A: 12, EOS: 12}, [A, EOS, 7]
    request = {"max_tokens": 16, "ignore_eos": True, "top_logprobs": 0, "temperature": 1, "seed": 0, "logit_bias": bias}
    result = engine.generate(Raw(prompt), **request, **PENALTIES)
    logits = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 :]
    logits[:, list(bias)] += 12
    assert len(set(result.token_ids)) < 16
    for position, entry in enumerate(result.logprobs):
        row = penalized(logits[position], prompt, result.token_ids[:position], PENALTIES)
        assert entry.logprob == pytest.approx(row.log_softmax(0)[entry.token_id].item(), abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_canvas_counts_the_other_positions_tokens_of_earlier_passes_but_no_end_token(critic_engine, family):
    engine, bias = critic_engine(family), {A: 36, B: 36, EOT: 16}
    request = {"gen_length": 11, "block_length": 4, "block_steps": 2, "unmask_policy": "random", "seed": 1}
    request |= {"logit_bias": bias, "ignore_eos": True, "trace": True, "edit_threshold": 0.1, "max_edit_passes": 2}
    result = engine.generate(Raw(PROMPT), **fitted(engine, request), **PENALTIES)
    canvas = [MASK] * 11
    for record in result.trace:
        logits, written = canvas_logits(engine, canvas), record["commits"] + record.get("edits", [])
        logits[:, list(bias)] += torch.tensor(list(bias.values()))
        for entry in written:
            others = [
                each for at, each in enumerate(canvas) if at != entry["position"] and each not in (MASK, EOS, EOT)
            ]
            row = penalized(logits[entry["position"]], PROMPT[:-1], others, PENALTIES).softmax(0)
            assert entry["confidence"] == pytest.approx(row[entry["token_id"]].item(), abs=1e-3)
        for entry in written:
            canvas[entry["position"]] = entry["token_id"]
    assert len(set(canvas)) < 10 and (family != "llada2" or result.stats["edit_count"])


def test_the_strongest_penalties_leave_the_padding_whole(engine):
    request = {"gen_length": 24, "ignore_eos": True, "logit_bias": {EOT: 30}, "frequency_penalty": 2}
    assert engine.generate(Raw(PROMPT), **request, repetition_penalty=1e300).canvas_ids == [EOT] * 24
    assert engine.generate(Raw(PROMPT), **request, repetition_penalty=1e-300).status == "ok"
    padded = engine.generate(Raw(PROMPT), gen_length=8, logit_bias={EOS: 50}, allowed_token_ids=[A, EOT])
    assert padded.canvas_ids[0] == EOS


@pytest.mark.parametrize("family", ["llada", *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES[1:])])
@settings(max_examples=8, phases=UNSHRUNK)
@given(batch=st.lists(limited_requests, min_size=2, max_size=2))
def test_a_banned_word_is_never_written(critic_engine, family, batch):
    """No pass leaves a banned word on the canvas, and neither the batch nor drafts change an answer."""
    engine = critic_engine(family)
    requests = [(prompt, fitted(engine, request)) for prompt, request in batch]
    together = engine.run([pickle.loads(pickle.dumps(job_of(engine, *each))) for each in requests])
    for (prompt, request), result in zip(requests, together, strict=True):
        [alone] = engine.run([job_of(engine, prompt, request | {"speculate": 3 - request["speculate"]})])
        assert (result.status, result.canvas_ids) == ("ok", alone.canvas_ids)
        assert not any(word in result.text for word in request["bad_words"])
        assert set(result.token_ids) <= set(request["allowed_token_ids"] or result.token_ids)
        canvas = {}
        for record in result.trace:
            canvas |= {each["position"]: each["token_id"] for each in record["commits"] + record.get("edits", [])}
            for position in (*(each["position"] for each in record["remasks"]), *record.get("reopened", ())):
                canvas.pop(position, None)
            text = "".join(
                {A: "a", B: "b", SILENT: ""}.get(canvas.get(at), "_") for at in range(len(result.canvas_ids))
            )
            assert not any(word in text for word in request["bad_words"])


@pytest.mark.parametrize("steps", [8, 16])
def test_a_draft_that_would_spell_a_word_is_not_used(engine, steps):
    request = {"gen_length": 16, "block_length": 16, "block_steps": steps, "fast_mode": "dual_cache"}
    request |= {"logit_bias": {A: 34, B: 20}, "bad_words": ["aaa"], "frequency_penalty": 0.1, "ignore_eos": True}
    request |= {"unmask_policy": "sequential", "top_logprobs": 0}
    drafted, plain = (engine.generate(Raw(PROMPT), **request, speculate=count) for count in (4, 0))
    assert drafted.canvas_ids == plain.canvas_ids and "aa" in plain.text and "aaa" not in plain.text
    assert [each.logprob for each in drafted.logprobs] == pytest.approx(
        [each.logprob for each in plain.logprobs], abs=1e-3
    )
    assert (drafted.stats["accepted_length"] > 1) == (steps == 16)  # With two a step, every draft clashes.


def test_a_refill_that_clashes_waits_even_behind_the_open_block(family_engine):
    """The last check that the budget allows remasks the middle of "aa.a", and both tokens want to come back as "a"."""
    engine, prompt = family_engine("sdar"), [51, 20]  # After this prompt, the later of the two is more confident.
    engine.models.rules["scripted"].play(lambda seen: remask(2, 1) if len(seen.positions) == 4 else None)
    request = {"gen_length": 6, "block_length": 2, "logit_bias": {A: 18}, "bad_words": ["aaa"], "trace": True}
    request |= {"remask_method": "scripted", "max_total_remask_per_sample": 2, "force_remask_window": 2}
    result = engine.generate(Raw(prompt), **request, ignore_eos=True, block_steps=2, unmask_policy="sequential")
    refills = [[each for each in record["commits"] if "previous_token" in each] for record in result.trace]
    [first], [second] = filter(None, refills)
    assert (first["position"], first["token"], second["position"]) == (2, "a", 1)
    logits = uncached_logits(engine, [*prompt, A, MASK], 2)[-1].clone()
    logits[[A, MASK, *range(EOT + 1, 264)]] = -torch.inf  # A token without text would join "a" and "aa" too.
    assert second["token_id"] == logits.argmax().item()
    assert second["confidence"] == pytest.approx(logits.softmax(0).max().item(), abs=1e-3)


def test_of_one_steps_commits_that_clash_the_less_confident_waits(engine):
    request = {"gen_length": 2, "steps": 1, "logit_bias": {A: 24}, "trace": True}
    [both] = engine.generate(Raw(PROMPT), **request).trace
    *deltas, result = engine.stream(Raw(PROMPT), **request, bad_words=["aa"])
    assert [each["token_id"] for each in both["commits"]] == [A, A]
    assert result.trace[0]["commits"] == [max(both["commits"], key=lambda each: each["confidence"])]
    assert len(result.trace) == 2 and result.canvas_ids.count(A) == 1
    assert "".join(each.text for each in deltas if isinstance(each, Delta)) == result.text


def test_a_pass_that_is_started_ahead_changes_no_token(family_engine):
    engine, request = family_engine("sdar"), {"gen_length": 12, "block_length": 4, "block_steps": 2, "seed": 0}
    for extra in (CROWDED, PENALTIES | {"allowed_token_ids": [A, B, C]}):
        ahead, plain = (run(engine, [(0, job_of(engine, PROMPT, request | extra))], flag) for flag in (True, False))
        assert ahead[0][-1].canvas_ids == plain[0][-1].canvas_ids


def test_logits_in_chunks_and_inputs_in_one_staging_buffer_change_nothing(critic_engine, monkeypatch):
    """A GPU takes both paths."""

    def staged(device, **arrays):
        buffer = StagingBuffer(device, arrays)
        buffer.send(arrays)
        return buffer.tensors

    engine, request = critic_engine("llada"), {"gen_length": 12, "steps": 3, "remask_method": "count_set", "seed": 0}
    extras = [PENALTIES | {"logit_bias": {A: 20}}, {}, CROWDED, {"frequency_penalty": 2, "allowed_token_ids": [A, B]}]
    expected = [engine.generate(Raw(PROMPT), **request, **each).canvas_ids for each in extras]
    monkeypatch.setattr(engine.models.kernels, "logits_at_once", 1)
    monkeypatch.setattr("acdir_server.engine.model_runner.runner.upload", staged)
    assert [
        each.canvas_ids for each in engine.run([job_of(engine, PROMPT, request | each) for each in extras])
    ] == expected


def test_backtracking_skips_a_position_that_has_no_other_token(critic_engine):
    request = {"gen_length": 3, "max_tries": 3, "retry": "backtrack", "allowed_token_ids": [A]}
    result = critic_engine("llada").generate(Raw(PROMPT), **request)
    assert (result.text, result.stats["tries"]) == ("aaa", 1)


@pytest.mark.parametrize(
    "forcing",
    [
        {"logit_bias": {A: 40}},
        {"logit_bias": {A: 40}, "guided_regex": "[ab]{5}"},
        {"allowed_token_ids": [A]},
        {"repetition_penalty": 1e-6},
        {"min_tokens": 4, "stop_token_ids": range(200)},
    ],
)
def test_the_judge_reads_the_probabilities_from_before_the_forcing(critic_engine, forcing):
    engine, canvas, expected = critic_engine("llada"), [MASK] * 4, {}
    request = {"gen_length": 4, "unmask_policy": "critic", "best_of": 2, "trace": True}
    [result] = engine.run([job_of(engine, PROMPT, request | forcing)])
    for record in result.trace:
        probabilities = canvas_logits(engine, canvas).softmax(-1)
        for entry in record["commits"]:
            expected[entry["position"]] = (
                probabilities[entry["position"], entry["token_id"]].item(),
                entry["confidence"],
            )
            canvas[entry["position"]] = entry["token_id"]
    judged = engine.models.rules["count_set"].judged[result.job][-1]
    own, forced = zip(*(expected[at] for at in range(len(judged.tokens))), strict=True)
    assert judged.commit_probability == pytest.approx(own, rel=1e-2) and math.prod(own) < math.prod(forced) / 2
    assert [score == 0 for score in judged.gate_score] == [a < 0.9 * b for a, b in zip(own, forced, strict=True)]


def test_penalties_act_under_a_grammar(engine):
    request = {"gen_length": 8, "guided_regex": "[a-z]{8}", "logit_bias": {A: 20}}
    assert engine.generate("hi", **request).text == "a" * 8
    text = engine.generate("hi", **request, repetition_penalty=100).text
    assert text.isalpha() and len(text) == 8 and text.count("a") < 4


def test_neutral_values_need_nothing_that_a_cuda_graph_lacks(engine, monkeypatch):
    plans, plan_of = [], SamplingPlan.of

    def watched(rows: LogitRows, policies):
        plans.append(plan_of(rows, policies))
        return plans[-1]

    monkeypatch.setattr(SamplingPlan, "of", watched)
    for fields in ({}, {"repetition_penalty": 1, "presence_penalty": 0, "bad_words": []}, PENALTIES, CROWDED):
        engine.generate("hi", gen_length=1, **fields | {"logit_bias": {}})
    assert [plans[0].covers(plan) for plan in plans] == [True, True, False, False]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"frequency_penalty": 2.1}, "frequency_penalty"),
        ({"presence_penalty": -2.1}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"bad_words": "word"}, "bad_words"),
        ({"bad_words": [""]}, "at least 1"),
        ({"bad_words": ["\ud800"]}, "bad_words"),
        ({"bad_words": ["caf\ufffd"]}, "encoding"),
        ({"bad_words": ["a" * 100] * 200}, "bytes in all"),
        ({"allowed_token_ids": []}, "at least 1"),
        ({"allowed_token_ids": [264]}, "model lacks"),
        ({"allowed_token_ids": [MASK]}, "without any token"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "without any token"),
        ({"allowed_token_ids": [A, B], "bad_words": ["ab"]}, "without any token"),
        ({"bad_words": ["a"], "guided_regex": "b+"}, "could break the form"),
        ({"allowed_token_ids": [A], "guided_regex": "a+"}, "could break the form"),
    ],
)
def test_what_cannot_be_honoured_is_refused(engine, fields, problem):
    with pytest.raises((RequestError, ValidationError), match=problem):
        engine.planner.jobs(["hi"], RequestSettings(**fields))


@pytest.mark.gpu
def test_a_gpu_writes_and_judges_as_the_cpu_does_and_compiles_nothing(critic_engine, family_checkpoint):
    import triton

    plain = critic_engine("llada")
    base = {"gen_length": 12, "block_length": 6, "block_steps": 3, "ignore_eos": True, "remask_method": "count_set"}
    base |= {"count_logit_bias": "0,9,9", "max_total_remask_per_sample": 3, "seed": 0}
    extras = [PENALTIES | {"logit_bias": {B: 20}}, CROWDED, {"allowed_token_ids": [A, B, C], "temperature": 1}, {}]
    options = {"actor_forward_dtype": "float32", "kernels": "triton", "max_batch_tokens": 96, "max_batch_size": 8}
    compiled = []
    with (
        Engine(family_checkpoint("llada"), critic_ckpt_path=plain.config.critic_path, **options) as tuned,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        got, expected = (one.run([job_of(one, PROMPT, base | each) for each in extras]) for one in (tuned, plain))
    assert [each.canvas_ids for each in got] == [each.canvas_ids for each in expected]
    got_scores, scores = ([min(each.stats["answer_score"], 0.5) for each in own] for own in (got, expected))
    assert got_scores == pytest.approx(scores, rel=0.1)  # The CPU's rule is a `Watched`, which caps the score.
    assert not compiled
