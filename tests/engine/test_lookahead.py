"""Encoding the next pass ahead, as on a GPU, changes no answer. Large batches stream in fewer pieces."""

from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.decoding.outputs import PendingOutputs
from acdir_server.engine.core import EngineCore
from acdir_server.jobs import Delta, Result
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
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
def engine(family_checkpoint):
    with Engine(family_checkpoint("sdar"), device="cpu", max_batch_size=3, max_batch_tokens=24) as engine:
        yield engine


def job_of(engine, length, request):
    return engine.planner.jobs([Raw(list(range(9, 9 + length)))], RequestSettings(**request, seed=1))[0]


@torch.inference_mode()
def run(engine, arrivals, looks_ahead, cancelled_at=None):
    """`arrivals` are pairs of a step and a job. Returns the events by request."""
    core, events, step = EngineCore(engine.config, engine.models), {job.request_id: [] for _, job in arrivals}, 0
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
def test_answers_are_the_same_whoever_comes_ends_or_is_cancelled(engine, batch, cancelled_at):
    arrivals = [(at, job_of(engine, length, request)) for at, length, request in batch]
    ahead, plain = run(engine, arrivals, True, cancelled_at), run(engine, arrivals, False)
    for (*_, got), (*_, expected) in zip(ahead, plain, strict=True):
        assert got.status == "cancelled" or (got.canvas_ids, got.text) == (expected.canvas_ids, expected.text)


def test_each_pass_runs_once_and_before_the_last_ones_update(engine, monkeypatch):
    encode, update, order = engine.models.actor.forward, EngineCore._update, []
    monkeypatch.setattr(engine.models.actor, "forward", lambda batch: order.append("E") or encode(batch))
    monkeypatch.setattr(EngineCore, "_update", lambda *given: order.append("u") or update(*given))
    run(engine, [(0, job_of(engine, 6, FIXED | {"gen_length": 6, "ignore_eos": True}))], looks_ahead=True)
    assert "".join(order) == "E" + "Eu" * 5 + "u"


@pytest.mark.parametrize(
    "extra", [{"min_tokens": 2}, {"speculate": 1}, {"cfg_scale": 1}, {"unmask_policy": "threshold"}]
)
def test_what_can_change_more_than_ids_is_not_encoded_ahead(engine, monkeypatch, extra):
    monkeypatch.setattr("acdir_server.engine.model_runner.runner.Lookahead", None)
    assert run(engine, [(0, job_of(engine, 6, FIXED | {"gen_length": 6} | extra))], True)[0][-1].status == "ok"


@pytest.mark.parametrize("failing", ["forward", "wait"])
@pytest.mark.parametrize("call", [2, 3, 6])
def test_a_pass_that_fails_once_changes_no_answer(engine, monkeypatch, failing, call):
    arrivals = [(0, job_of(engine, length, FIXED | {"gen_length": 9, "ignore_eos": True})) for length in (3, 6)]
    expected, calls = run(engine, arrivals, False), count(1)
    owner = engine.models.actor if failing == "forward" else PendingOutputs
    works = getattr(owner, failing)
    monkeypatch.setattr(owner, failing, lambda given: works(given) if next(calls) != call else 1 / 0)
    got = run(engine, arrivals, True)
    assert next(calls) > call
    assert [(each[-1].status, each[-1].canvas_ids) for each in got] == [
        ("ok", each[-1].canvas_ids) for each in expected
    ]


def test_nan_fails_only_its_own_request(engine, monkeypatch):
    arrivals = [(0, job_of(engine, length, FIXED | {"gen_length": 9, "logit_bias": {14: -99}})) for length in (3, 6)]
    expected, embedding = run(engine, arrivals, False), engine.models.actor.wte
    monkeypatch.setattr(embedding.weight, "data", embedding.weight.index_fill(0, torch.tensor([14]), torch.nan))
    sound, poisoned = (events[-1] for events in run(engine, arrivals, True))  # Only the longer prompt has token 14.
    assert (sound.canvas_ids, poisoned.status) == (expected[0][-1].canvas_ids, "failed")


def test_a_large_batch_streams_the_same_text_in_fewer_pieces(family_checkpoint):
    request = {"gen_length": 24, "unmask_policy": "sequential", "logit_bias": {40: 99}}
    with Engine(family_checkpoint("sdar"), device="cpu") as engine:
        alone, crowd = (run(engine, [(0, job_of(engine, 4, request)) for _ in range(n)], False)[0] for n in (1, 32))
    pieces = [[event.text for event in events if isinstance(event, Delta)] for events in (alone, crowd)]
    assert [len(each) for each in pieces] == [24, 7]
    assert isinstance(crowd[-1], Result) and "".join(pieces[1]) == crowd[-1].text == alone[-1].text
