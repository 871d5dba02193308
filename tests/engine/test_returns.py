"""What RL trainers get back, against replayed traces and plain forward passes."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.errors import RequestError
from acdir_server.jobs import Delta
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings, ScoringSettings
from tests.engine.naive import canvases, uncached_logits
from tests.tiny import EOS, EOT, MASK
from tests.token_ids import check_token_ids

PROMPT = list(range(131, 153))
FAMILIES = ["llada", "dream", "sdar", "llada2"]
SHAPE = {"gen_length": 10, "block_length": 4, "block_steps": 2, "seed": 3}
PROCESSED = {"logprobs_mode": "processed_logprobs", "top_logprobs": 4}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_returns_the_ids_and_steps_of_its_trace(family_engine, family):
    engine, request = family_engine(family), SHAPE | {"temperature": 1.0, "ignore_eos": True}
    whole = check_token_ids(engine, Raw(PROMPT), **request)
    assert whole.prompt_token_ids == PROMPT and len(whole.token_ids) == 10 and len(set(whole.commit_steps)) > 2
    end = whole.token_ids[6]
    ended = check_token_ids(engine, Raw(PROMPT), **request, stop_token_ids=[end])
    assert ended.token_ids == whole.token_ids[: whole.token_ids.index(end) + 1]
    assert ended.stats["completion_tokens"] == len(ended.token_ids) - 1


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llada", {"remask_method": "random", "remask_rate": 0.7}),
        ("llada", {"llada_fast_mode": "dual_cache", "speculate": 4, "block_steps": 4}),
        ("llada", {"max_tries": 3, "retry": "backtrack"}),
        ("llada", {"max_tries": 3, "retry": "restart"}),
        ("llada", {"guided_regex": "[a-c]{3}xyz[0-9]"}),
        ("llada2", {"edit_threshold": 0.0, "max_edit_passes": 2}),
    ],
)
def test_a_token_that_is_written_again_has_its_last_step(critic_engine, family, fields):
    check_token_ids(critic_engine(family), Raw(PROMPT), **SHAPE | {"remask_method": "actor_only"} | fields)


def test_sampler_plugins_return_ids_steps_and_processed_logprobs(checkpoint):
    names, folder = ("wino", "remdm", "prophet"), Path(__file__).parents[2] / "examples" / "plugins"
    with Engine(checkpoint, device="cpu", plugins=[str(folder / f"{name}.py") for name in names]) as engine:
        for name in names:
            end = check_token_ids(engine, Raw(PROMPT), **SHAPE, algorithm=name, ignore_eos=True).token_ids[6]
            assert check_token_ids(engine, Raw(PROMPT), **SHAPE, algorithm=name, stop_token_ids=[end]).token_ids
            drawn = engine.generate(Raw(PROMPT), **SHAPE | PROCESSED, algorithm=name, temperature=2.0, top_k=1)
            assert {each.logprob for each in drawn.logprobs} == {0}


def test_holes_and_given_tokens(engine):
    result = check_token_ids(engine, Raw(PROMPT, canvas=[{"masks": 2}, [40, 41], {"masks": 1}]))
    assert result.token_ids[2:4] == [40, 41] and [step == -1 for step in result.commit_steps] == [0, 0, 1, 1, 0]
    assert len(check_token_ids(engine, Raw(PROMPT, "end"), max_tokens=4, min_tokens=2).token_ids) >= 2


def test_a_stop_string_and_an_empty_reply_keep_their_tokens(engine):
    letters = engine.config.tokenizer.encode_plain("ab")
    request = SHAPE | {"allowed_token_ids": letters, "temperature": 100}
    result = check_token_ids(engine, Raw(PROMPT), **request, stop="ab")
    assert engine.config.tokenizer.decode(result.token_ids) == result.text + "ab"
    empty = check_token_ids(engine, Raw(PROMPT), **SHAPE, logit_bias={EOT: 100})
    assert (empty.text, empty.token_ids) == ("", [EOT])


def test_without_the_option_nothing_changes(engine):
    *deltas, result = engine.stream(Raw(PROMPT), **SHAPE, logit_bias={EOS: 100}, min_tokens=3, top_logprobs=0)
    assert (len(result.token_ids), len(result.logprobs), result.commit_steps) == (3, 3, [])
    assert deltas and not any(each.token_ids for each in deltas if isinstance(each, Delta))


def sampling_logprobs(logits, temperature, top_k=0, top_p=1.0, min_p=0.0, top_p_first=False):
    """The distribution of one draw, with the filters applied one after another."""
    logits = logits.double().index_fill(0, torch.tensor([MASK]), -math.inf)
    if not temperature:
        return logits.log_softmax(0)
    logits = logits / temperature
    order = logits.argsort(descending=True)
    for name in ("top_p", "top_k") if top_p_first else ("top_k", "top_p"):
        ranked = logits.softmax(0)[order]
        dropped = order[top_k or len(order) :] if name == "top_k" else order[ranked.cumsum(0) - ranked >= top_p]
        if name == "top_k" or top_p < 1:
            logits[dropped] = -math.inf
    return logits.masked_fill(logits.softmax(0) < min_p * logits.softmax(0).max(), -math.inf).log_softmax(0)


def check_processed(engine, reference, sampling):
    request = SHAPE | PROCESSED | sampling | {"trace": True, "ignore_eos": True, "return_token_ids": True}
    result, card = engine.generate(Raw(PROMPT), **request), engine.config.card
    seen = [canvas for _, canvas in canvases(result)]
    for position, (found, step) in enumerate(zip(result.logprobs, result.commit_steps, strict=True)):
        logits = uncached_logits(reference, PROMPT + seen[step], SHAPE["block_length"])[len(PROMPT) + position]
        expected = sampling_logprobs(logits, **sampling, top_p_first=card.top_p_first)
        assert found.logprob == pytest.approx(expected[found.token_id].item(), abs=2e-3)
        values, tokens = expected.topk(4)
        assert dict(found.top) == pytest.approx(
            {token: value for token, value in zip(tokens.tolist(), values.tolist(), strict=True) if value > -math.inf},
            abs=2e-3,
        )


@settings(max_examples=12)
@given(
    family=st.sampled_from(FAMILIES),
    temperature=st.sampled_from([2.5, 0.6, 0.0]),
    filters=st.sampled_from([{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 5, "top_p": 0.8}]),
)
def test_processed_logprobs_are_those_of_the_draw(family_engine, family, temperature, filters):
    check_processed(family_engine(family), family_engine(family), {"temperature": temperature, **filters})


def test_the_mode_changes_no_token_and_no_other_request(engine):
    request = SHAPE | {"temperature": 2.0, "top_k": 3, "top_logprobs": 4, "remask_method": "low_confidence"}
    requests = [request, request | PROCESSED, request | PROCESSED | {"top_logprobs": 0}]
    jobs = [engine.planner.jobs([Raw(PROMPT)], RequestSettings(**each))[0] for each in requests]
    raw, processed, lean = together = engine.run(jobs)
    for result, own in zip(together, requests, strict=True):  # On a CPU, the batch changes the last digits.
        for found, alone in zip(result.logprobs, engine.generate(Raw(PROMPT), **own).logprobs, strict=True):
            assert found.logprob == pytest.approx(alone.logprob, abs=1e-4)
            assert dict(found.top) == pytest.approx(dict(alone.top), abs=1e-4)
    assert raw.canvas_ids == processed.canvas_ids and raw.logprobs != processed.logprobs
    assert [each.logprob for each in lean.logprobs] == pytest.approx(
        [each.logprob for each in processed.logprobs], abs=1e-4
    )


def test_processed_logprobs_sum_to_one_under_a_ban_or_a_grammar(critic_engine):
    request = SHAPE | PROCESSED | {"temperature": 3.0, "top_k": 4, "remask_method": "actor_only"}
    for fields in ({"max_tries": 4, "retry": "backtrack"}, {"guided_regex": "[a-z]{6}"}):
        result = critic_engine("llada").generate(Raw(PROMPT), **request | fields)
        drawn = [each for each in result.logprobs if each.top]
        assert drawn and all(dict(each.top)[each.token_id] == pytest.approx(each.logprob) for each in drawn)
        assert [sum(math.exp(value) for _, value in each.top) for each in drawn] == pytest.approx([1] * len(drawn))


def plain_scores(engine, context, continuation, mask):
    shown = [MASK if at in mask else token for at, token in enumerate(continuation)]
    rows = uncached_logits(engine, context + shown, engine.planner.defaults.block_length)[len(context) :]
    return [rows[at].log_softmax(-1)[continuation[at]].item() for at in mask]


@st.composite
def masked_items(draw):
    continuation = draw(st.lists(st.sampled_from([40, 41, 99, EOS]), min_size=1, max_size=14))
    mask = st.lists(st.integers(0, len(continuation) - 1), min_size=1, unique=True)
    context = draw(st.sampled_from([PROMPT, [131, MASK, 133, MASK, 135]]))
    return context, continuation, draw(st.lists(mask, min_size=1, max_size=3))


def check_given_masks(engine, reference, items):
    for (context, continuation, masks), found in zip(items, engine.loglikelihood(items), strict=True):
        expected = [plain_scores(reference, context, continuation, mask) for mask in masks]
        assert found.token_logprobs == [pytest.approx(each, abs=2e-3) for each in expected]
        assert found.loglikelihood == pytest.approx(sum(map(sum, expected)), abs=1e-2)


@settings(max_examples=20)
@given(family=st.sampled_from(FAMILIES), items=st.lists(masked_items(), min_size=1, max_size=3))
def test_given_masks_are_scored_as_one_plain_pass_would(family_engine, family, items):
    check_given_masks(family_engine(family), family_engine(family), items)


@pytest.mark.parametrize("family", FAMILIES)
def test_masks_from_commit_steps_give_back_the_sampled_logprobs(family_engine, family):
    engine, request = family_engine(family), {"gen_length": 10, "temperature": 1.0, "seed": 1, "ignore_eos": True}
    result = engine.generate(Raw(PROMPT), **request, top_logprobs=0, return_token_ids=True)
    steps = result.commit_steps
    masks = [[at for at, step in enumerate(steps) if step >= own] for own in steps]
    (scored,) = engine.loglikelihood([{"context": PROMPT, "continuation": result.token_ids, "masks": masks}])
    replayed = [
        scores[mask.index(at)] for at, (mask, scores) in enumerate(zip(masks, scored.token_logprobs, strict=True))
    ]
    assert replayed == pytest.approx([each.logprob for each in result.logprobs], abs=2e-3)


def test_masked_items_share_a_pass_and_leave_other_items_alone(engine):
    items = [(PROMPT, [40, 41], [[0, 1]]), (PROMPT, [42, 43]), (PROMPT, [44, 45], [[1, 0]])]
    masked, _ = engine.run(engine.planner.scoring_jobs(items, ScoringSettings()))
    assert (masked.stats["scored_items"], masked.stats["masked_views"]) == (2, 1)
    found, (alone,) = engine.loglikelihood(items, is_greedy=True), engine.loglikelihood([items[1]])
    assert (found[1].loglikelihood, found[1].token_logprobs) == (pytest.approx(alone.loglikelihood), None)
    assert [each.is_greedy for each in found] == [False] * 3


@pytest.mark.parametrize(
    "masks", [[], [[]], [0], "0", [[2]], [[-1]], [[0, 0]], [[True]], [[0.0]], [[[0]]], [[0]] * 4097]
)
def test_bad_masks_are_refused(engine, masks):
    with pytest.raises(RequestError, match=r"(?i)item 1 has"):
        engine.loglikelihood([(PROMPT, [40]), (PROMPT, [40, 41], masks)])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_on_a_gpu(family_engine, family_checkpoint, family):
    with Engine(family_checkpoint(family), device="cuda", actor_forward_dtype="float32") as engine:
        check_token_ids(engine, Raw(PROMPT), **SHAPE, temperature=1.0)
        for sampling in ({"temperature": 0.0}, {"temperature": 2.5, "top_k": 3}, {"temperature": 0.6, "top_p": 0.9}):
            check_processed(engine, family_engine(family), sampling)
        check_given_masks(engine, family_engine(family), [(PROMPT, list(range(40, 54)), [[13, 0, 5], [2]])])
