"""Encoding the next pass ahead, as on a GPU, changes no answer. Large batches stream in fewer pieces."""

from contextlib import ExitStack
from functools import cache
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.decoding.outputs import PendingOutputs
from acdir_server.engine.core import EngineCore
from acdir_server.engine.kv_cache.manager import KVCacheManager
from acdir_server.engine.model_runner import lookahead
from acdir_server.jobs import Delta, Result
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.scripted import Scripted, remask
from tests.engine.second_core import restoring_caches
from tests.tiny import EOS

FIXED = {"remask_method": "actor_only", "unmask_policy": "confidence"}
requests = st.fixed_dictionaries(
    {
        "gen_length": st.integers(1, 14),
        "block_length": st.sampled_from([2, 4, 7]),
        "block_steps": st.integers(1, 4),
        "temperature": st.sampled_from([0, 1]),
        "logit_bias": st.sampled_from([{}, {EOS: 8}]),
        "unmask_policy": st.sampled_from(["confidence", "confidence", "sequential", "entropy", "threshold"]),
        "remask_method": st.sampled_from(["actor_only"] * 4 + ["random"]),
        "speculate": st.sampled_from([0, 0, 0, 2]),
        "max_total_remask_per_sample": st.just(1),
    }
)


@pytest.fixture(scope="module")
def own_engine(family_checkpoint):
    """An engine of any family, whose passes are so small that requests wait and prefills come in chunks."""
    with ExitStack() as stack:

        @cache
        def load(family):
            folder = family_checkpoint(family)
            options = {"critic_ckpt_path": folder / "critic", "remask_method": "actor_only", "device": "cpu"}
            options |= {"max_batch_size": 3, "max_batch_tokens": 24 if family == "sdar" else 256}
            return stack.enter_context(Engine(folder, rules={"scripted": Scripted()}, **options))

        yield load


@pytest.fixture(scope="module")
def sdar(own_engine):
    return own_engine("sdar")


def job_of(engine, length, request):
    return engine.planner.jobs([Raw(list(range(9, 9 + length)))], RequestSettings(**request, seed=1))[0]


@torch.inference_mode()
def run(engine, arrivals, looks_ahead, cancelled_at=None):
    """`arrivals` are pairs of a step and a job. Returns the events by request."""
    events, step = {job.request_id: [] for _, job in arrivals}, 0
    with restoring_caches(engine):
        core = EngineCore(engine.config, engine.models)
        core.runner.looks_ahead = looks_ahead
        while core.busy or step <= max(at for at, _ in arrivals):
            for job in (job for at, job in arrivals if at == step):
                core.add(job, events[job.request_id].append)
            if step == cancelled_at:
                core.cancel(arrivals[0][1].request_id)
            core.step()
            step += 1
    return list(events.values())


@settings(max_examples=25)
@given(
    batch=st.lists(st.tuples(st.integers(0, 6), st.integers(1, 30), requests), min_size=1, max_size=5),
    cancelled_at=st.none() | st.integers(0, 9),
)
def test_answers_are_the_same_whoever_comes_ends_or_is_cancelled(sdar, batch, cancelled_at):
    arrivals = [(at, job_of(sdar, length, request)) for at, length, request in batch]
    ahead, plain = run(sdar, arrivals, True, cancelled_at), run(sdar, arrivals, False)
    for (*_, got), (*_, expected) in zip(ahead, plain, strict=True):
        assert got.status == "cancelled" or (got.canvas_ids, got.text) == (expected.canvas_ids, expected.text)


def test_an_engine_still_has_its_cached_prefixes_after_a_run(sdar):
    request = FIXED | {"gen_length": 4, "top_logprobs": 0, "seed": 1}
    before = sdar.generate(Raw(list(range(100, 170))), **request)
    run(sdar, [(0, job_of(sdar, 70, FIXED | {"gen_length": 4}))], looks_ahead=True)
    after = sdar.generate(Raw(list(range(100, 170))), **request)
    assert after.stats["cached_tokens"] > 0
    assert [each.logprob for each in after.logprobs] == pytest.approx([each.logprob for each in before.logprobs])


def test_each_pass_runs_once_and_before_the_last_ones_update(sdar, monkeypatch):
    encode, update, order = sdar.models.actor.forward, EngineCore._update, []
    monkeypatch.setattr(sdar.models.actor, "forward", lambda batch: order.append("E") or encode(batch))
    monkeypatch.setattr(EngineCore, "_update", lambda *given: order.append("u") or update(*given))
    run(sdar, [(0, job_of(sdar, 6, FIXED | {"gen_length": 6, "ignore_eos": True}))], looks_ahead=True)
    assert "".join(order) == "E" + "Eu" * 5 + "u"


@pytest.mark.parametrize(
    "extra", [{"min_tokens": 2}, {"speculate": 1}, {"cfg_scale": 1}, {"unmask_policy": "threshold"}]
)
def test_what_can_change_more_than_ids_is_not_predicted(sdar, monkeypatch, extra):
    monkeypatch.setattr(lookahead, "Prediction", None)
    assert run(sdar, [(0, job_of(sdar, 6, FIXED | {"gen_length": 6} | extra))], True)[0][-1].status == "ok"


guessed_requests = st.fixed_dictionaries(
    {
        "gen_length": st.integers(6, 16),
        "block_length": st.sampled_from([4, 6]),
        "block_steps": st.sampled_from([3, 6]),
        "fast_mode": st.sampled_from(["dual_cache", "dual_cache", "block_cache", "truncate_future"]),
        "cache_refresh_blocks": st.integers(0, 1),
        "unmask_policy": st.sampled_from(["confidence", "threshold"]),
        "confidence_threshold": st.sampled_from([0.02, 0.1, 0.9]),
        "remask_method": st.sampled_from(["actor_only", "random"]),
        "force_remask_window": st.integers(1, 2),
        "max_total_remask_per_sample": st.sampled_from([1, 5]),
        "speculate": st.sampled_from([0, 2]),
        "top_logprobs": st.just(0),
    }
)


@pytest.mark.parametrize("family", ["llada", pytest.param("dream", marks=pytest.mark.slow)])
@settings(max_examples=20)
@given(batch=st.lists(st.tuples(st.integers(0, 6), guessed_requests), min_size=1, max_size=2))
def test_a_wrong_guess_leaves_nothing_in_an_approximate_cache(own_engine, family, batch):
    engine = own_engine(family)
    arrivals = [(at, job_of(engine, 5, request | {"ignore_eos": True})) for at, request in batch]
    for (*_, got), (*_, expected) in zip(run(engine, arrivals, True), run(engine, arrivals, False), strict=True):
        assert (got.status, got.canvas_ids) == ("ok", expected.canvas_ids)
        assert [each.logprob for each in got.logprobs] == pytest.approx(
            [each.logprob for each in expected.logprobs], abs=1e-4
        )


@pytest.mark.slow
def test_a_wrong_guess_leaves_nothing_in_an_accepted_draft_that_ends_a_block(own_engine, monkeypatch):
    """The device guesses wrongly where the gate's commits are unusual. A draft that edits nothing is not run again."""
    request = FIXED | {"gen_length": 12, "block_length": 4, "block_steps": 2, "edit_threshold": 0.99, "speculate": 3}
    engine, request = own_engine("llada2"), request | {"ignore_eos": True, "top_logprobs": 0, "logit_bias": {40: 5}}
    monkeypatch.setattr(lookahead, "write_drafts", lambda ids, *others: ids.fill_(77))
    got, expected = (run(engine, [(0, job_of(engine, 20, request))], each)[0][-1].logprobs for each in (True, False))
    assert [each.logprob for each in got] == pytest.approx([each.logprob for each in expected], abs=1e-4)


def test_a_guess_is_not_resumed_on_draft_pages_that_a_new_request_holds(sdar, monkeypatch):
    """New requests may copy cached prefixes into their pages. None fits into the pass, and the third waits."""
    check, newcomers, shared = lookahead.Guess.builder_of, [], []

    def watched(guess, requests, drafts):
        if builder := check(guess, requests, drafts):
            held = {page for each in newcomers if each not in requests for table in each.page_tables for page in table}
            shared.append(held & set(builder.page_table))
        return builder

    def take_prefix(cache, request, running, take=KVCacheManager.take_prefix):
        newcomers.append(request)
        return take(cache, request, running)

    monkeypatch.setattr(lookahead.Guess, "builder_of", watched)
    monkeypatch.setattr(KVCacheManager, "take_prefix", take_prefix)
    first = FIXED | {"gen_length": 16, "block_length": 8, "block_steps": 8, "speculate": 2, "ignore_eos": True}
    wide = FIXED | {"gen_length": 20, "block_length": 20, "block_steps": 1}
    for step in (4, 5):
        newcomers.clear()
        run(sdar, [(0, job_of(sdar, 8, first)), *((step, job_of(sdar, 20, wide)) for _ in range(3))], True)
    assert shared and not any(shared)


def test_a_refill_before_the_open_blocks_window_is_not_guessed(own_engine):
    """The first block's closing check remasks a token, whose refill has no place in a pass over the second block."""
    engine, request = own_engine("llada"), {"gen_length": 14, "block_length": 10, "block_steps": 10, "ignore_eos": True}
    request |= {"remask_method": "scripted", "force_remask_window": 1, "max_total_remask_per_sample": 9}
    engine.models.rules["scripted"].play(lambda seen: remask(0) if seen.number == 10 else None)
    arrivals = [(0, job_of(engine, 10, FIXED | request | {"fast_mode": "dual_cache"}))]
    got, expected = (run(engine, arrivals, looks_ahead)[0][-1] for looks_ahead in (True, False))
    assert (got.status, got.canvas_ids, got.stats["remask_count"]) == ("ok", expected.canvas_ids, 1)


@pytest.mark.parametrize(
    ("family", "extra", "most_misses"),
    [
        ("llada", {"fast_mode": "full_window"}, 0),
        ("llada", {"fast_mode": "dual_cache", "unmask_policy": "threshold", "confidence_threshold": 1}, 0),
        ("llada", {"fast_mode": "dual_cache", "remask_method": "count_set", "count_logit_bias": "1000,0,0"}, 0),
        ("llada", {"fast_mode": "dual_cache", "speculate": 2}, 6),
        ("sdar", {"unmask_policy": "threshold", "confidence_threshold": 0.05, "block_length": 4}, 1),
    ],
)
def test_guesses_are_usually_right(own_engine, monkeypatch, family, extra, most_misses):
    engine, outcomes, check = own_engine(family), [], lookahead.Guess.builder_of
    monkeypatch.setattr(lookahead.Guess, "builder_of", lambda *given: outcomes.append(check(*given)) or outcomes[-1])
    request = FIXED | {"gen_length": 32, "block_length": 16, "block_steps": 16, "ignore_eos": True} | extra
    run(engine, [(0, job_of(engine, 8, request))], True)
    assert outcomes.count(None) <= most_misses < len(outcomes) / 2


@pytest.mark.parametrize("failing", ["forward", "wait"])
@pytest.mark.parametrize("call", [2, 3, 6])
def test_a_pass_that_fails_once_changes_no_answer(sdar, monkeypatch, failing, call):
    arrivals = [(0, job_of(sdar, length, FIXED | {"gen_length": 9, "ignore_eos": True})) for length in (3, 6)]
    expected, calls = run(sdar, arrivals, False), count(1)
    owner = sdar.models.actor if failing == "forward" else PendingOutputs
    works = getattr(owner, failing)
    monkeypatch.setattr(owner, failing, lambda given: works(given) if next(calls) != call else 1 / 0)
    got = run(sdar, arrivals, True)
    assert next(calls) > call
    assert [(each[-1].status, each[-1].canvas_ids) for each in got] == [
        ("ok", each[-1].canvas_ids) for each in expected
    ]


def test_nan_fails_only_its_own_request(sdar, monkeypatch):
    arrivals = [(0, job_of(sdar, length, FIXED | {"gen_length": 9, "logit_bias": {14: -99}})) for length in (3, 6)]
    expected, embedding = run(sdar, arrivals, False), sdar.models.actor.wte
    monkeypatch.setattr(embedding.weight, "data", embedding.weight.index_fill(0, torch.tensor([14]), torch.nan))
    sound, poisoned = (events[-1] for events in run(sdar, arrivals, True))  # Only the longer prompt has token 14.
    assert (sound.canvas_ids, poisoned.status) == (expected[0][-1].canvas_ids, "failed")


def test_a_large_batch_streams_the_same_text_in_fewer_pieces(family_checkpoint):
    request = {"gen_length": 24, "unmask_policy": "sequential", "logit_bias": {40: 99}}
    with Engine(family_checkpoint("sdar"), device="cpu") as engine:
        alone, crowd = (run(engine, [(0, job_of(engine, 4, request)) for _ in range(n)], False)[0] for n in (1, 32))
    pieces = [[event.text for event in events if isinstance(event, Delta)] for events in (alone, crowd)]
    assert [len(each) for each in pieces] == [24, 7]
    assert isinstance(crowd[-1], Result) and "".join(pieces[1]) == crowd[-1].text == alone[-1].text
