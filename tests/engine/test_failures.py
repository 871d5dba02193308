"""Whatever goes wrong with one job, it gets a result, and its neighbours get theirs."""

import queue

import pytest

from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.engine.output_processor import RequestOutput
from acdir_server.errors import GenerationError
from acdir_server.jobs import Result
from acdir_server.planner import Raw
from tests.engine.strategies import job_of

CANVAS = {"gen_length": 8, "block_length": 4, "ignore_eos": True, "seed": 0}


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (RequestOutput, "progress"),
        (RequestOutput, "finish"),
        (MaskedDiffusion, "update"),
        (MaskedDiffusion, "__init__"),
    ],
)
def test_a_job_that_raises_outside_a_pass_fails_alone(engine, monkeypatch, owner, method):
    prompts = [Raw([1]), Raw([2]), Raw([3])]
    expected, working = engine.generate_many(prompts, **CANVAS), getattr(owner, method)

    def faulty(self, *arguments):
        working(self, *arguments) if method == "__init__" else None
        if self.job.item_index == 1:
            raise KeyError("broken")
        return working(self, *arguments)

    monkeypatch.setattr(owner, method, faulty)
    with pytest.raises(GenerationError, match="KeyError") as raised:
        engine.generate_many(prompts, **CANVAS)
    first, failed, last = raised.value.results
    assert (first.text, failed.status, last.text) == (expected[0].text, "failed", expected[2].text)
    assert failed.stats.keys() == first.stats.keys() | {"error"}


def test_a_listener_that_raises_hears_that_its_job_failed(engine):
    results = queue.SimpleQueue()

    def listener(event):
        if not isinstance(event, Result):
            raise OSError("gone")
        results.put(event)

    engine.engine_thread.submit([job_of(engine, [1], CANVAS | {"trace": True})], listener)
    assert "could not be reported (OSError)" in results.get(timeout=60).error
    assert engine.generate("hi", **CANVAS).status == "ok"


def test_a_row_shows_the_passes_that_ran_without_it(engine):
    too_long_to_share = CANVAS | {"block_steps": 4}
    first, second = (each.stats for each in engine.generate_many([Raw([5] * 200)], **too_long_to_share, n=2))
    assert max(first["waited_passes"], second["waited_passes"]) >= 7
    assert first["queue_s"] <= first["wait_s"] < first["elapsed_s"]
    assert engine.generate("hi", **CANVAS).stats["waited_passes"] == 0
