"""Weight updates and sleep on replicas, without Ray: real engines, behind calls that are pickled."""

import asyncio
import contextlib
import random
import shutil
from collections import defaultdict

import pytest

from acdir_server.cluster import link, operation_log
from acdir_server.cluster.options import ClusterOptions
from acdir_server.cluster.replica import Replica
from acdir_server.cluster.service import ClusterService
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.local import LocalService
from acdir_server.engine.sleep import Sleep, Wake
from acdir_server.engine.weight_updates import UpdateFromDisk
from acdir_server.errors import CheckpointError, EngineAsleepError, EngineStoppedError
from acdir_server.options import EngineOptions
from tests.cluster.test_service import Wire, jobs_of, results_of
from tests.weights import weights_of, write_retrained, write_weights


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(link, "_PAUSE_S", 0.005)
    monkeypatch.setattr(operation_log, "_FIRST_RETRY_S", 0.02)


@pytest.fixture(scope="module")
def versions(checkpoint, tmp_path_factory):
    return [write_retrained(checkpoint, tmp_path_factory.mktemp("versions") / "new", seed) for seed in (1, 2)]


class Cluster:
    """Two replicas. As under Ray, each has a config of its own, and so has the front end."""

    def __init__(self, checkpoint):
        self.options = EngineOptions(ckpt_path=checkpoint, device="cpu", max_batch_size=2, max_model_len=64)
        self.config = EngineConfig(self.options)
        self.wires = [Wire(EngineConfig(self.options)) for _ in range(2)]

    async def __aenter__(self):
        replicas = [(wire, await wire("open", "")) for wire in self.wires]
        self.service = ClusterService(self.config, replicas, ClusterOptions(replicas=2))
        await self.service.start(lambda result: None, pytest.fail)
        await self.until(lambda: all(each.is_up for each in self.service._links))
        return self

    async def __aexit__(self, *_):
        await self.service.close()
        for wire in self.wires:
            await wire.service.close()

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.005)

    async def serving(self, count):
        await self.until(lambda: sum(map(self.service._log.serves, self.service._links)) == count)

    async def restart(self, index):
        wire, old = self.wires[index], self.wires[index].service
        wire.fails = lambda method: True
        old.engine_thread.failure = "Killed."
        wire.replica._has_news.set()
        await self.until(lambda: not self.service._links[index].is_up)
        await old.close()
        wire.service = LocalService(EngineConfig(self.options))
        wire.replica, wire.fails = Replica(wire.service), lambda method: False
        await self.until(lambda: self.service._links[index].is_up)

    async def update(self, folder):
        return (await self.service.operate(UpdateFromDisk(str(folder)))).hashes["actor_hash"]

    async def answers(self):
        """The replicas that answered, and their one hash and one answer."""
        results = await results_of(self.service.submit(jobs_of(self.config, n=4)))
        [(digest, ids)] = {(each.stats["actor_hash"], tuple(each.canvas_ids)) for each in results}
        return {each.stats["replica"] for each in results}, digest, ids


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_whatever_calls_are_lost_all_choices_of_a_request_come_from_one_set_of_weights(checkpoint, versions, seed):
    async def main():
        chance, streams, answers = random.Random(seed), [], defaultdict(set)
        async with Cluster(checkpoint) as cluster:

            async def keep_updating():
                for folder in versions * 2:
                    with contextlib.suppress(EngineStoppedError):
                        await cluster.update(folder)

            cluster.wires[1].fails = lambda method: chance.random() < 0.1
            updates = asyncio.create_task(keep_updating())
            while not updates.done():
                if cluster.service.load().waiting < 6:
                    streams.append(cluster.service.submit(jobs_of(cluster.config, n=chance.randint(1, 7))))
                await asyncio.sleep(0.005)
            await updates
            for outputs in streams:
                done = [each for each in await results_of(outputs) if each.status == "ok"]
                assert len({each.stats["actor_hash"] for each in done}) <= 1
                for each in done:
                    answers[each.stats["actor_hash"]].add(tuple(each.canvas_ids))
        assert sorted(map(len, answers.values())) == [1] * len(set().union(*answers.values())) == [1, 1, 1]

    asyncio.run(main())


def test_a_restarted_replica_gets_the_latest_weights_and_sleeps_like_the_others(checkpoint, versions):
    async def main():
        async with Cluster(checkpoint) as cluster:
            for folder in versions:
                digest = await cluster.update(folder)
            usual = await cluster.answers()
            assert usual[:2] == ({0, 1}, digest)
            await cluster.restart(0)
            await cluster.serving(2)
            assert await cluster.answers() == usual
            await cluster.service.operate(Sleep(2))
            with pytest.raises(EngineAsleepError):
                await cluster.answers()
            await cluster.restart(1)
            await cluster.serving(2)
            assert not any(wire.service.engine_thread.core.has_runner for wire in cluster.wires)
            await cluster.service.operate(Wake.of(None))
            assert await cluster.answers() == usual and len(cluster.service._log._entries) == 2

    asyncio.run(main())


def test_an_update_that_waits_behind_waking_is_not_undone_by_it(checkpoint, versions):
    async def main():
        async with Cluster(checkpoint) as cluster:
            await cluster.service.operate(Sleep(2))
            _, digest = await asyncio.gather(cluster.service.operate(Wake.of(None)), cluster.update(versions[-1]))
            assert (await cluster.answers())[:2] == ({0, 1}, digest)

    asyncio.run(main())


def test_a_replica_that_cannot_get_the_current_weights_serves_nothing_until_it_can(checkpoint, versions, tmp_path):
    async def main():
        folder = shutil.copytree(versions[0], tmp_path / "latest")
        async with Cluster(checkpoint) as cluster:
            digest = await cluster.update(folder)
            write_weights(folder, weights_of(versions[1]))
            await cluster.restart(0)
            assert (await cluster.answers())[:2] == ({1}, digest) and "1 of 2" in cluster.service.description
            await cluster.restart(1)
            waiting = cluster.service.submit(jobs_of(cluster.config))
            digest = await cluster.update(folder)
            assert [each.status for each in await results_of(waiting)] == ["failed"]
            await cluster.serving(2)
            assert (await cluster.answers())[:2] == ({0, 1}, digest)

    asyncio.run(main())


def test_an_update_that_a_replica_refuses_changes_none(checkpoint, versions, tmp_path, monkeypatch):
    async def main():
        broken = shutil.copytree(versions[0], tmp_path / "broken")
        write_weights(broken, {name: tensor / 0 for name, tensor in weights_of(broken).items()})
        async with Cluster(checkpoint) as cluster:
            usual, lacking = await cluster.answers(), cluster.wires[1].service.engine_thread.core.config
            with pytest.raises(CheckpointError, match="NaN"):
                await cluster.update(broken)

            def check(self, config):
                if config is lacking:
                    raise CheckpointError("This node lacks the folder.")

            monkeypatch.setattr(UpdateFromDisk, "check", check)
            with pytest.raises(CheckpointError, match="lacks the folder"):
                await cluster.update(versions[0])
            assert await cluster.answers() == usual

    asyncio.run(main())


def test_a_replica_that_ran_an_update_which_was_reported_as_failed_is_retired(checkpoint, versions):
    async def main():
        async with Cluster(checkpoint) as cluster:
            _, *usual = await cluster.answers()
            once = iter([True])
            cluster.wires[0].fails = lambda method: method == "operate" and next(once, False)
            cluster.wires[1].service.engine_thread.operate = lambda *_, **__: 1 / 0
            with pytest.raises(ZeroDivisionError):
                await cluster.update(versions[0])
            await cluster.until(lambda: cluster.wires[0].replica._is_retired)
            assert await cluster.answers() == ({1}, *usual)

    asyncio.run(main())
