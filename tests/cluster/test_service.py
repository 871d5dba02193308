"""Routing and recovery without Ray: real engines, behind calls that are pickled and can be made to fail."""

import asyncio
import contextlib
import pickle
import random
from dataclasses import replace
from unittest import mock

import pytest
from pydantic import ValidationError

from acdir_server.cluster import link
from acdir_server.cluster.options import ClusterOptions
from acdir_server.cluster.replica import Replica
from acdir_server.cluster.service import MAX_RETRIES, ClusterService
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.local import LocalService
from acdir_server.errors import EngineStoppedError
from acdir_server.jobs import Delta, Result
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import RequestSettings
from tests.api.harness import tiny_flags

ENDLESS = {"gen_length": 2048, "block_steps": 32, "llada_fast_mode": "dual_cache"}


class Wire:
    def __init__(self, config):
        self.service = LocalService(config)
        self.replica = Replica(self.service)
        self.fails = lambda method: False

    async def __call__(self, method, *arguments):
        # The replica has acted on the call, and only its answer is lost: the harder case.
        answer = await getattr(self.replica, method)(*pickle.loads(pickle.dumps(arguments)))
        if self.fails(method):
            raise ConnectionError
        return pickle.loads(pickle.dumps(answer))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    *_, actor, _, critic = tiny_flags(tmp_path_factory.mktemp("tiny"), answer_layers=1)
    options = {"ckpt_path": actor, "critic_ckpt_path": critic, "random_weights": True, "max_batch_size": 2}
    return EngineConfig(EngineOptions(device="cpu", **options))


@pytest.fixture(autouse=True)
def quick_reconnects(monkeypatch):
    monkeypatch.setattr(link, "_PAUSE_S", 0.005)


@contextlib.asynccontextmanager
async def cluster_of(config, count, **options):
    wires = [Wire(config) for _ in range(count)]
    replicas = [(wire, await wire("open", "")) for wire in wires]
    service = ClusterService(config, replicas, ClusterOptions(replicas=count, **options))
    service.recorded, service.failures = [], []
    await service.start(service.recorded.append, service.failures.append)
    await asyncio.sleep(0.01)
    try:
        async with asyncio.timeout(60):
            yield service, wires
    finally:
        await service.close()
        for wire in wires:
            await wire.service.close()


def jobs_of(config, streamed=False, **settings):
    request = RequestSettings(**{"gen_length": 8, "block_length": 4, "ignore_eos": True, "seed": 1, **settings})
    return [replace(job, streamed=streamed) for job in Planner(config).jobs(["Tom has"], request)]


async def results_of(outputs):
    return [event async for event in outputs if isinstance(event, Result)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_whatever_calls_are_lost_each_job_ends_once_and_a_good_answer_is_the_usual_one(config, seed):
    async def main():
        chance = random.Random(seed)
        async with cluster_of(config, 2) as (service, wires):
            [usual] = await results_of(service.submit(jobs_of(config)))
            for wire in wires:
                wire.fails = lambda method: chance.random() < 0.12
            requests = [jobs_of(config, chance.random() < 0.5, n=chance.randint(1, 3)) for _ in range(16)]
            streams = [service.submit(jobs) for jobs in requests]
            for outputs in (cancelled := chance.sample(streams, 3)):
                outputs.cancel()
            for jobs, outputs in zip(requests, streams, strict=True):
                events = [event async for event in outputs]
                for job in jobs:
                    *deltas, result = [event for event in events if event.job is job]
                    assert all(isinstance(each, Delta) for each in deltas) and (job.streamed or not deltas)
                    if result.status == "ok":
                        assert result.canvas_ids == usual.canvas_ids
                        assert not job.streamed or "".join(each.text for each in deltas) == usual.text
                    else:
                        assert outputs in cancelled or deltas or result.stats["replica_retries"] == MAX_RETRIES
                    assert result.stats.keys() - {"error"} == usual.stats.keys()
            assert len(service.recorded) == 1 + sum(map(len, requests))
            assert (service.load().running, service.load().waiting) == (0, 0)

    asyncio.run(main())


def test_replicas_judge_answers(config):
    async def main():
        async with cluster_of(config, 2) as (service, _):
            jobs = Planner(config).judging_jobs("Tom has", ["42"] * 2, RequestSettings(gen_length=8))
            return await results_of(service.submit(jobs))

    first, second = asyncio.run(main())
    assert (first.stats["work"], first.stats["answer_score"]) == ("judge", first.judged.answer_score)
    assert first.judged == second.judged and "".join(each.token for each in first.judged.tokens) == "42"


@pytest.mark.parametrize("method", ["open", "receive"])
@pytest.mark.parametrize("turns", range(6))
def test_a_link_that_is_cancelled_just_as_a_call_fails_ends(method, turns):
    async def main():
        called, lost = asyncio.Event(), asyncio.Event()

        async def remote(name, *arguments):
            if name == method:
                called.set()
                try:
                    await lost.wait()
                finally:
                    raise ConnectionError

        attending = asyncio.create_task(link.Link(0, remote, None, 60).attend(mock.Mock()))
        await called.wait()
        lost.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        attending.cancel()
        await asyncio.wait([attending], timeout=2)
        assert attending.cancelled()

    asyncio.run(main())


def test_a_job_that_takes_every_replica_down_is_given_up(config):
    async def main():
        async with cluster_of(config, 1) as (service, [wire]):
            wire.fails = lambda method: method == "send"
            [result] = await results_of(service.submit(jobs_of(config, **ENDLESS)))
            assert (result.status, result.stats["replica_retries"]) == ("failed", MAX_RETRIES)
            wire.fails = lambda method: False
            assert (await results_of(service.submit(jobs_of(config))))[0].status == "ok"

    asyncio.run(main())


def test_a_small_request_does_not_wait_for_all_of_a_large_one(config):
    async def main():
        async with cluster_of(config, 1) as (service, _):
            large = service.submit(jobs_of(config, n=64))
            await results_of(service.submit(jobs_of(config)))
            assert len(service.recorded) < 16
        assert {result.status for result in await results_of(large)} == {"ok", "cancelled"}
        assert len(service.recorded) == 65

    asyncio.run(main())


def test_a_long_outage_fails_what_waits_and_the_server(config):
    async def main():
        async with cluster_of(config, 1, outage_timeout_s=0.1) as (service, [wire]):
            wire.fails = lambda method: True
            [result] = await results_of(service.submit(jobs_of(config, **ENDLESS)))
            assert result.status == "failed" and service.failures == [result.error]
            with pytest.raises(EngineStoppedError, match="--outage_timeout_s"):
                service.submit(jobs_of(config))

    asyncio.run(main())


def test_a_fault_in_the_front_end_fails_the_server_instead_of_hanging(config):
    async def main():
        async with cluster_of(config, 2) as (service, [wire, _]):
            wire.fails, service.on_down = lambda method: True, None
            service.submit(jobs_of(config))
            while not service.failures:
                await asyncio.sleep(0.005)
            del service.on_down
            assert "front end has failed" in service.failure

    asyncio.run(main())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray_address": "auto"}, "needs --replicas"),
        ({"replicas": 1, "ray_address": "local"}, "auto or HOST:PORT"),
        ({"replicas": 1, "ray_address": "ray://127.0.0.1:10001"}, "auto or HOST:PORT"),
    ],
)
def test_flags_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        ClusterOptions(**options)
