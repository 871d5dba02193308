"""Sleep and wake. `test_weight_updates.py` checks the answers after them, for every kind of model."""

import gc
import json
import shutil
import weakref

import pytest
import torch
from acdir_server.networks.parking import Parking
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.engine import core as core_module
from acdir_server.errors import CheckpointError, EngineAsleepError, RequestError, UsageError
from tests.engine.test_weight_updates import HEAD, SMALL, answer, row_of
from tests.weights import weights_of, write_retrained

MIB = 2**20


@pytest.fixture(scope="module")
def sleeper(checkpoint):
    with Engine(checkpoint, device="cpu", **SMALL) as engine:
        yield engine


def test_parked_tensors_keep_their_values_and_views_even_if_restoring_fails():
    whole, dropped, parking = torch.arange(12.0), torch.ones(5), Parking()
    view = whole.view(3, 4).T
    assert parking.bytes_to_keep([whole, view, dropped], [dropped]) == 48
    parking.copy_to_host([whole, view, dropped], [dropped])
    parking.free([whole, view, dropped], [dropped])
    with pytest.raises(MemoryError), parking.restoring():
        raise MemoryError
    sizes = [each.untyped_storage().nbytes() for each in (view, dropped)]
    with parking.restoring():
        whole[1] = -1
    assert sizes == [0, 0] and view[1].tolist() == [-1, 5, 9] and dropped.fill_(2).sum() == 10


def test_sleep_frees_the_runner_the_cache_and_at_level_2_the_weights(sleeper):
    core, before = sleeper.engine_thread.core, answer(sleeper)
    actor, passes = core.models.actor, core.passes
    freed = [weakref.ref(each) for each in (core.runner, core.runner.forward_graphs, actor.stages[0].kv_cache.keys)]
    gc.disable()  # A server freezes these objects, so no collection would free them.
    try:
        sleeper.sleep(2)
        alive = [each() is not None for each in freed]
    finally:
        gc.enable()
    held = sum(each.untyped_storage().nbytes() for each in actor.parameters())
    sleeper.wake_up()
    assert not any(alive) and held == 0 and core.passes == passes and answer(sleeper) == before


_CALLS = st.sampled_from([1, 2, "update", (), ("weights",), ("kv_cache",), ("kv_cache", "weights")])


@settings(max_examples=15)
@given(calls=st.lists(_CALLS, max_size=6))
def test_after_any_calls_the_engine_gives_its_usual_answer_or_says_that_it_sleeps(sleeper, checkpoint, calls):
    sleeper.wake_up()
    usual, asleep = answer(sleeper), set()
    for call in calls:
        if call == "update" and "weights" in asleep:
            with pytest.raises(RequestError, match="weights are asleep"):
                sleeper.update_weights(checkpoint)
        elif call == "update":
            sleeper.update_weights(checkpoint)
        elif call in (1, 2):
            sleeper.sleep(call)
            asleep = {"weights", "kv_cache"}
        else:
            sleeper.wake_up(call)
            asleep -= set(call or asleep)
        assert sleeper.is_sleeping() == bool(asleep)
    if asleep:
        with pytest.raises(EngineAsleepError, match="wake_up"):
            answer(sleeper)
    sleeper.wake_up()
    assert answer(sleeper) == usual


def test_dropped_weights_are_read_again_or_must_be_given_whole(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "served")
    with Engine(folder, device="cpu", **SMALL) as engine:
        usual, first_hash = answer(engine), row_of(engine)["actor_hash"]
        engine.sleep(2)
        shutil.rmtree(folder)
        with pytest.raises(CheckpointError, match="Give all weights"):
            engine.wake_up()
        write_retrained(checkpoint, folder)
        engine.wake_up()
        assert row_of(engine)["actor_hash"] != first_hash
        engine.update_weights(weights_of(checkpoint))
        engine.sleep(2)
        with pytest.raises(RequestError, match="came from no folder"):
            engine.wake_up()
        with pytest.raises(CheckpointError, match="give all of them"):
            engine.update_weights({HEAD: weights_of(checkpoint)[HEAD]})
        assert engine.is_sleeping()
        engine.update_weights(weights_of(checkpoint))
        engine.wake_up()
        assert answer(engine) == usual
        engine.sleep()  # A sleeping engine closes too.
    assert engine.engine_thread.failure is None


def test_an_engine_without_room_to_wake_sleeps_on(sleeper, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("out of memory")

    usual = answer(sleeper)
    sleeper.sleep()
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="could not wake"):
        patch.setattr(core_module, "ModelRunner", no_room)
        sleeper.wake_up()
    assert sleeper.is_sleeping()
    sleeper.wake_up()
    assert answer(sleeper) == usual


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}, {"offload": ["weights"]}])
def test_sleep_gives_the_gpu_back_and_waking_restores_the_graphs(checkpoint, tmp_path, options):
    folder = shutil.copytree(checkpoint, tmp_path / "large")
    sizes = {"d_model": 2048, "n_heads": 16, "n_kv_heads": 16, "n_layers": 12, "mlp_hidden_size": 8192}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | sizes))
    gc.collect()
    torch.cuda.empty_cache()
    before, asleep = torch.cuda.memory_reserved(), []
    with Engine(folder, random_weights=True, device="cuda", max_batch_tokens=256, **options) as engine:
        usual, awake = answer(engine), torch.cuda.memory_reserved() - before
        for _ in range(3):
            engine.sleep()
            asleep.append(torch.cuda.memory_reserved() - before)
            engine.wake_up()
            graph_passes = engine.engine_thread.load().graph_passes
            assert answer(engine) == usual
            assert (engine.engine_thread.load().graph_passes > graph_passes) == engine.models.uses_graphs
    print(f"{options}: {awake // MIB} MiB awake, {[each // MIB for each in asleep]} asleep")
    assert awake > 1024 * MIB and max(asleep) < awake / 8 and asleep[2] <= asleep[1] + 2 * MIB
