"""The jobs of one call reach the engine together, however slowly the caller's thread runs."""

import time

from acdir_server import Engine
from acdir_server.settings import RequestSettings


class Preempted(list):
    def __iter__(self):
        for job in super().__iter__():
            yield job
            time.sleep(0.03)


def test_a_slow_caller_gets_the_same_passes(checkpoint):
    """Other batches would round differently, and a resumed training would then end with other weights."""
    with Engine(checkpoint, device="cpu") as engine:
        passes = []
        for kind in (list, Preempted):
            jobs = engine.planner.jobs(["one", "two", "three"], RequestSettings(gen_length=4, seed=0))
            before = engine.engine_thread.core.passes
            engine.run(kind(jobs))
            passes.append(engine.engine_thread.core.passes - before)
    assert passes[0] == passes[1]
