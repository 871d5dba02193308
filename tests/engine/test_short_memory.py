"""With a cache of a few pages, requests that are preempted, evicted, cancelled or retried keep their tokens."""

import random
from dataclasses import replace

import pytest
import torch
from acdir_server.networks.card import PAGE_SIZE

from acdir_server import Engine
from acdir_server.engine import core as core_module
from acdir_server.engine import scheduler
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.second_core import restoring_caches
from tests.engine.test_autoregressive import write_model


@pytest.fixture(scope="module", params=["llama", "sdar", "llada"])
def served(request, family_checkpoint, engine, tmp_path_factory):
    if request.param == "llada":
        with restoring_caches(engine):
            yield request.param, engine
        return
    if request.param == "llama":
        write_model(folder := tmp_path_factory.mktemp("llama"), "llama")
    else:
        folder = family_checkpoint("sdar")
    with Engine(folder, device="cpu") as own:
        yield request.param, own


def random_job(family, engine, draw):
    ids = list(range(10, 10 + draw.choice([30, 50, 52, 56, 60, 64, 115])))
    if draw.random() < 0.4:
        ids[draw.randrange(len(ids))] = 9
    fields = {"gen_length": draw.choice([24, 40, 76]), "ignore_eos": True, "seed": 1}
    fields |= {"cache_salt": draw.choice([None, None, "a"]), "temperature": draw.choice([0, 1])}
    if family != "llama":
        fields |= {"block_length": draw.choice([4, 7]), "block_steps": 3, "speculate": draw.choice([0, 3])}
        fields |= {"remask_method": draw.choice(["actor_only", "random"]), "cfg_scale": draw.choice([0, 0, 0, 1])}
    if family == "llada":
        fields["llada_fast_mode"] = draw.choice(["dual_cache", "block_cache", "full_window"])
    return engine.planner.jobs([Raw(ids)], RequestSettings(**fields))[0]


@pytest.mark.parametrize("seed", [1, 3])
@torch.inference_mode()
@pytest.mark.slow
def test_tokens_are_those_of_a_request_alone_and_no_page_is_lost(served, seed, monkeypatch):
    (family, engine), draw = served, random.Random(seed)
    jobs = [random_job(family, engine, draw) for _ in range(8)]
    sizes = {"cache_slots": draw.choice([3, 4, 6]) * PAGE_SIZE, "batch_size": draw.choice([3, 8, 8])}
    capacity = replace(engine.engine_thread.core.capacity, batch_tokens=draw.choice([24, 256]), **sizes)
    monkeypatch.setattr(core_module, "plan_capacity", lambda *_: capacity)
    monkeypatch.setattr(scheduler, "TURN_PASSES", draw.choice([3, 256]))

    def alone(job):
        core, events = core_module.EngineCore(engine.config, engine.models), []
        core.add(job, events.append)
        while core.busy:
            core.step()
        return events[-1]

    expected = list(map(alone, jobs))
    core, events = core_module.EngineCore(engine.config, engine.models), [[] for _ in jobs]
    core.runner.looks_ahead, launch = True, core.runner.launch

    def unreliable(requests, *rest):
        pending = launch(requests, *rest)
        if len(requests) > 1 and draw.random() < 0.03:
            raise MemoryError
        return pending

    core.runner.launch = unreliable
    arrivals, cancelled_at = [draw.randrange(10) for _ in jobs], draw.randrange(10, 20)
    for step in range(2000):
        for job, at, own in zip(jobs, arrivals, events, strict=True):
            if at == step:
                core.add(job, own.append)
        if step == cancelled_at:
            core.cancel(jobs[0].request_id)
        core.step()
    assert not core.busy and core.cache.used == 0
    assert [(own[-1].status, own[-1].token_ids) for own in events[1:]] == [
        (each.status, each.token_ids) for each in expected[1:]
    ]
