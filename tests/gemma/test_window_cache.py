"""The sliding layers' cache: it holds only windows, shares prefixes, and changes no token when memory is short."""

import random
from dataclasses import replace

import pytest
import torch
from acdir_server.networks.card import PAGE_SIZE

from acdir_server.engine import core as core_module
from acdir_server.engine import scheduler
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.second_core import restoring_caches


@pytest.fixture
def small_core(engine, monkeypatch):
    """Call it with the fields of a `Capacity`. The cores borrow the engine's model, and fill its caches with NaN."""
    usual, stage = engine.engine_thread.core.capacity, engine.models.actor.stages[0]

    def build(**sizes):
        monkeypatch.setattr(core_module, "plan_capacity", lambda *_: replace(usual, **{"cache_slots": 2048} | sizes))
        core = core_module.EngineCore(engine.config, engine.models)
        for cache in (stage.kv_cache, stage.window_cache):
            cache.keys.fill_(torch.nan)
        return core

    with torch.inference_mode(), restoring_caches(engine):
        yield build


def job_of(engine, ids, **fields):
    request = RequestSettings(**{"gen_length": 32, "max_denoising_steps": 1, "ignore_eos": True, "seed": 1} | fields)
    return engine.planner.jobs([Raw(ids)], request)[0]


def alone(core, job):
    events = []
    core.add(job, events.append)
    while core.busy:
        core.step()
    return events[-1]


def test_a_sequence_far_longer_than_the_window_pool_runs_and_shares_its_prefix(engine, small_core):
    ids, slots = [20 + position * 7 % 600 for position in range(420)], engine.config.card.window_slots()
    jobs = [job_of(engine, own) for own in (ids, ids[:400] + [5] * 9, ids[:100])]
    expected = [alone(small_core(), job).token_ids for job in jobs]
    assert slots == 2 * PAGE_SIZE
    core = small_core(window_slots=2 * slots)
    results = [alone(core, job) for job in jobs]
    assert [result.token_ids for result in results] == expected
    # The window before token 100 is gone. The third request brings it back for the next.
    assert [result.stats["cached_tokens"] for result in (*results, alone(core, jobs[2]))] == [0, 400, 0, 100]


def test_a_judged_reply_that_the_pool_cannot_hold_is_refused(engine, small_core):
    result = alone(small_core(window_slots=2 * PAGE_SIZE), job_of(engine, [20], gen_length=128, max_tries=2))
    assert result.too_large and "Lower max_tokens" in result.error


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_tokens_are_those_of_a_request_alone_and_no_page_is_lost(engine, small_core, seed, monkeypatch):
    draw, jobs = random.Random(seed), []
    for _ in range(7):
        ids = list(range(20, 20 + draw.choice([3, 60, 64, 90, 128, 150, 210])))
        if draw.random() < 0.4:
            ids[draw.randrange(len(ids))] = 19
        fields = {"gen_length": draw.choice([16, 40]), "max_tries": draw.choice([1, 1, 2]), "max_denoising_steps": 2}
        jobs.append(job_of(engine, ids, **fields))
    expected = [alone(small_core(), job) for job in jobs]
    monkeypatch.setattr(scheduler, "TURN_PASSES", draw.choice([3, 256]))
    pages = {"cache_slots": draw.choice([5, 8, 30]), "window_slots": draw.choice([3, 4, 7])}
    sizes = {name: count * PAGE_SIZE for name, count in pages.items()}
    core, events = small_core(batch_tokens=draw.choice([48, 512]), **sizes), [[] for _ in jobs]
    launch = core.runner.launch

    def unreliable(requests, *rest):
        pending = launch(requests, *rest)
        if len(requests) > 1 and draw.random() < 0.05:
            raise MemoryError
        return pending

    core.runner.launch = unreliable
    arrivals = [draw.randrange(10) for _ in jobs]
    for step in range(1000):
        for job, at, own in zip(jobs, arrivals, events, strict=True):
            if at == step:
                core.add(job, own.append)
        if step == 12:
            core.cancel(jobs[0].request_id)
        core.step()
    assert not core.busy and core.cache.used == core.cache.windows.used == 0
    for own, result in zip(events[1:], expected[1:], strict=True):
        assert (own[-1].status, own[-1].token_ids) == ("ok", result.token_ids)
        assert own[-1].rank_score == pytest.approx(result.rank_score, abs=1e-4)
