"""Caches, remasking and shared prefixes in every family, against plain forward passes without a cache."""

import queue

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.errors import RequestError
from acdir_server.jobs import Delta
from acdir_server.planner import Raw
from tests.engine.naive import canvases, uncached_logits
from tests.engine.scripted import remask
from tests.engine.strategies import job_of, remasking
from tests.tiny import MASK

PROMPT = list(range(10, 51))
CANVAS = {"gen_length": 15, "block_length": 4, "block_steps": 2, "unmask_policy": "confidence", "ignore_eos": True}
CAUSAL = ["sdar", "llada2"]


def assert_uncached_loop_agrees(engine, result, seen=()):
    """Every pass is redone from the canvas alone: its tokens, their order, and what the critic was shown."""
    prompt, length = list(result.job.prompt.ids), result.job.settings.block_length
    lead, shown = result.trace[0]["canvas"].get("block_offset", 0), {each.number: each for each in seen}
    for record, canvas in canvases(result):
        probabilities = uncached_logits(engine, prompt + canvas, length)[len(prompt) :].softmax(-1)
        confidence, tokens = probabilities.index_fill(1, torch.tensor([MASK]), 0).max(-1)
        for entry in record["commits"] + record.get("edits", []):
            assert entry["token_id"] == tokens[entry["position"]]
            assert entry["confidence"] == pytest.approx(confidence[entry["position"]].item(), abs=1e-3)
        refills = [entry["position"] for entry in record["commits"] if "previous_token" in entry]
        fresh = [entry["position"] for entry in record["commits"] if "previous_token" not in entry]
        masks = [at for at, token in enumerate(canvas) if token == MASK and (at + lead) // length == record["block"]]
        passed_over = [confidence[at] for at in masks if at not in fresh + refills]
        assert not (fresh and passed_over) or min(confidence[fresh]) >= max(passed_over) - 1e-4
        if check := shown.get(record["pass"]):
            assert check.probability == pytest.approx(probabilities[check.positions, check.tokens].tolist(), abs=1e-3)


@pytest.mark.parametrize("reforward", [True, False])
@pytest.mark.parametrize("family", ["dream", *CAUSAL])
def test_a_scripted_critic_remasks_into_an_earlier_block(family_engine, family, reforward):
    engine = family_engine(family)
    critic = engine.models.rules["scripted"]
    critic.play(lambda seen: remask(seen.positions[0], seen.positions[2]) if seen.number in (5, 8) else None)
    extra = {"remask_method": "scripted", "force_remask_window": 3, "reforward_after_remask": reforward}
    result = engine.generate(Raw(PROMPT), **CANVAS, **extra, trace=True)
    assert result.stats["remask_count"] == 4 and result.stats["effective_change_count"]
    assert result.trace[5]["block"] == 2 and result.trace[5]["remasks"][0]["position"] == 0
    assert_uncached_loop_agrees(engine, result, critic.seen)


@pytest.mark.parametrize("mode", ["block_cache", "dual_cache"])
def test_a_check_reads_dreams_first_token_without_changing_its_cache(family_engine, mode):
    engine, request = family_engine("dream"), CANVAS | {"llada_fast_mode": mode, "block_steps": 3, "trace": True}
    critic = engine.models.rules["scripted"]
    critic.play(lambda seen: None)
    plain = engine.generate(Raw(PROMPT), **request)
    checked = engine.generate(Raw(PROMPT), **request, remask_method="scripted")
    assert [step["commits"] for step in checked.trace[:-1]] == [
        [entry | {"confidence": pytest.approx(entry["confidence"], abs=1e-4)} for entry in step["commits"]]
        for step in plain.trace
    ]
    critic.play(lambda seen: remask(4) if seen.number == 4 else None)
    result = engine.generate(Raw(PROMPT), **request, remask_method="scripted")
    assert "previous_token" in result.trace[5]["commits"][-1] and MASK not in result.canvas_ids


shapes = st.fixed_dictionaries(
    {
        "gen_length": st.integers(1, 14),
        "block_length": st.sampled_from([1, 4, 4, 7]),
        "block_steps": st.integers(1, 5),
        "unmask_policy": st.sampled_from(["confidence", "threshold"]),
        "confidence_threshold": st.just(0.5),
        "trace": st.just(True),
    }
)
prompts = st.builds(
    lambda length, tail: PROMPT[:length] + tail, st.integers(1, 41), st.lists(st.integers(0, 2), max_size=6)
)


@pytest.mark.parametrize("family", CAUSAL)
@settings(max_examples=12)
@given(batch=st.lists(st.tuples(prompts, shapes, remasking, st.sampled_from([None, 0.3])), min_size=1, max_size=4))
def test_the_cache_is_exact_whatever_shares_it(family_engine, family, batch):
    engine, greedy = family_engine(family), {"temperature": 0, "logit_bias": {}}
    jobs = [
        job_of(engine, prompt, shape | remasks | greedy | {"edit_threshold": edits if family == "llada2" else None})
        for prompt, shape, remasks, edits in batch
    ]
    events = list(engine.events(jobs))
    for job in jobs:
        *own, result = [event for event in events if event.job is job]
        assert_uncached_loop_agrees(engine, result)
        assert "".join(event.text for event in own if isinstance(event, Delta)) == result.text


@pytest.mark.parametrize("family", CAUSAL)
def test_a_shared_prefix_is_computed_once_and_in_chunks(family_engine, family):
    engine, examples = family_engine(family), list(range(200, 150, -1))

    def counts(prompt, **extra):
        results = engine.generate_many([Raw(prompt)], **CANVAS | extra)
        return [(result.stats["cached_tokens"], result.stats["prefill_passes"]) for result in results]

    assert counts([*examples, 1, 2, 3], n=3) == [(0, 3), (52, 0), (52, 0)]
    assert counts([7] * 9) == [(0, 0)]
    assert counts([*examples, 4, 5]) == [(48, 0)]
    assert counts(examples, block_length=5)[0][0] == 0  # Keys depend on the block length.
    assert counts(examples, cfg_scale=1)[0][0] == 0


def test_a_request_that_waits_for_a_prefix_outlives_the_one_that_was_computing_it(family_engine):
    engine, prompt, events = family_engine("sdar"), list(range(60, 250)), queue.SimpleQueue()
    leader, follower = (job_of(engine, prompt, CANVAS | {"trace": True}) for _ in range(2))
    engine.engine_thread.submit([leader, follower], events.put)
    engine.engine_thread.cancel(leader.request_id)
    while not ((event := events.get(timeout=60)).job is follower and hasattr(event, "status")):
        pass
    assert_uncached_loop_agrees(engine, event)


@pytest.mark.parametrize(
    ("family", "prompt", "request_", "reason"),
    [
        ("sdar", Raw("a"), {"llada_fast_mode": "dual_cache"}, "exact cache is always on"),
        ("sdar", Raw("a", "b"), {}, "cannot see what follows"),
        ("sdar", Raw("a"), {"edit_threshold": 0.5}, "not trained to edit"),
        ("sdar", Raw([1] * 505), {"gen_length": 6, "block_length": 10}, "maximum context length"),
        ("dream", Raw("a"), {"llada_fast_mode": "dual_cache", "block_steps": 1}, "two steps or more"),
    ],
)
def test_what_a_family_cannot_do_is_refused_with_the_reason(family_engine, family, prompt, request_, reason):
    with pytest.raises(RequestError, match=reason):
        family_engine(family).generate(prompt, **request_)
