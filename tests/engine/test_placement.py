"""Splitting the layers, offloading, and computing a pass in pieces: in float32, none changes an answer."""

from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from acdir_server import Engine
from acdir_server.engine.loading.devices import device_of_rank
from acdir_server.errors import UsageError
from acdir_server.planner import Raw
from tests.backends.adapters import OfficialLLaDA, write_adapter
from tests.engine.strategies import job_of, requests

BOTH = ["weights", "cache"]
PLACES = [
    pytest.param({"devices": "cpu,cpu"}, id="cpu,cpu"),
    pytest.param({"device": "cpu", "offload": BOTH}, id="offload"),
    pytest.param({"devices": "cpu,cpu,cpu", "offload": "cache"}, id="three", marks=pytest.mark.slow),
    pytest.param({"devices": "cpu,cuda:0"}, id="gpu,cpu", marks=pytest.mark.gpu),
    pytest.param({"devices": "cuda:0,cuda:0", "offload": BOTH}, id="gpu,gpu", marks=pytest.mark.gpu),
    pytest.param({"device": "cuda", "offload": BOTH}, id="gpu-offload", marks=pytest.mark.gpu),
]


def start(folder, **options):
    sizes = {"actor_forward_dtype": "float32", "max_batch_tokens": 96, "max_batch_size": 8}
    return Engine(folder, critic_ckpt_path=folder / "critic", remask_method="actor_only", **sizes | options)


def outcomes(results):
    return [(result.canvas_ids, result.stats["remask_count"]) for result in results]


@pytest.fixture(scope="module", params=PLACES)
def placed(request, checkpoint):
    with start(checkpoint, **request.param) as engine:
        yield engine


@settings(max_examples=10)
@given(batch=st.lists(requests, min_size=1, max_size=4), speculate=st.sampled_from([0, 2]))
def test_answers_equal_one_devices(engine, placed, batch, speculate):
    batch = [(prompt, request | {"speculate": speculate}) for prompt, request in batch]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("acdir_server.networks.models.pipeline_stage.PIECE_ROWS", 16)
        got = placed.run([job_of(placed, *request) for request in batch])
    assert outcomes(got) == outcomes(engine.run([job_of(engine, *request) for request in batch]))


@pytest.mark.parametrize("family", ["dream", "sdar", "llada2"])
@pytest.mark.parametrize("place", [PLACES[0], PLACES[1], PLACES[3]])
@pytest.mark.slow
def test_each_family_remasks_shares_prefixes_and_scores_as_on_one_device(
    family_engine, family_checkpoint, family, place
):
    prompt, items = list(range(10, 90)), [(list(range(10, 50)), [1, 2, 3, 4, 5])]
    request = {"gen_length": 14, "block_length": 4, "block_steps": 2, "force_remask_window": 3, "ignore_eos": True}
    request |= {"remask_method": "count_set", "count_logit_bias": "0,4,4", "max_total_remask_per_sample": 6}
    request |= {"temperature": 0.7, "seed": 2, "n": 3} | ({"fast_mode": "dual_cache"} if family == "dream" else {})
    with start(family_checkpoint(family), **place) as engine:
        engines = (engine, family_engine(family))
        got, expected = (each.generate_many([Raw(prompt)], **request) for each in engines)
        assert outcomes(got) == outcomes(expected)
        assert family == "dream" or got[-1].stats["cached_tokens"]
        got, expected = (each.loglikelihood(items)[0].loglikelihood for each in engines)
        assert got == pytest.approx(expected, abs=1e-2)


def test_the_device_holds_two_layers_and_the_row_says_where_it_ran(checkpoint):
    with start(checkpoint, device="cpu", offload="cache,weights,cache") as engine:
        actor, capacity = engine.models.actor, engine.engine_thread.core.capacity
        first, second, third = (block.qkv.weight.data_ptr() for block in actor.blocks)
        assert first == third != second
        assert actor.stages[0].kv_cache.keys.shape[1] == capacity.scratch_slots + 2 * capacity.cache_slots
        row = engine.generate("hello", gen_length=2).stats
    assert (row["device"], row["devices"], row["offload"]) == ("cpu", ["cpu"], BOTH)


@pytest.mark.parametrize("guidance", [0, 1])
def test_prompt_and_canvas_may_fill_the_context_exactly(engine, placed, guidance):
    request = {"gen_length": 8, "fast_mode": "dual_cache", "cfg_scale": guidance, "ignore_eos": True}
    prompt = Raw([token % 250 for token in range(engine.config.context - 8)])
    assert placed.generate(prompt, **request).canvas_ids == engine.generate(prompt, **request).canvas_ids


def test_a_pass_that_fails_between_layers_harms_no_later_one(engine, placed, monkeypatch):
    block, calls = placed.models.actor.blocks[1], iter(range(10**6))
    end = block.end

    def failing_once(*arguments):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return end(*arguments)

    monkeypatch.setattr(block, "end", failing_once)
    request = {"gen_length": 16, "block_length": 8, "fast_mode": "dual_cache", "ignore_eos": True}
    got, expected = (each.generate_many(["hello", "there"], **request) for each in (placed, engine))
    assert outcomes(got) == outcomes(expected) and next(calls) > 3


@pytest.mark.parametrize("quantization", ["none", "int4"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_adapter_is_merged_before_the_layers_are_converted_and_moved(checkpoint, tmp_path, quantization, device):
    from acdir_server.commands import main

    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    write_adapter(OfficialLLaDA(checkpoint), adapter)
    assert main(["merge", f"--ckpt_path={checkpoint}", f"--adapter_path={adapter}", f"--output={merged}"]) == 0
    options = {"quantization": quantization, "actor_forward_dtype": "float32", "offload": BOTH, "device": device}
    with ExitStack() as stack:
        sources = ({"ckpt_path": checkpoint, "adapter_path": adapter}, {"ckpt_path": merged}, {"ckpt_path": checkpoint})
        engines = [stack.enter_context(Engine(**source, **options)) for source in sources]
        got, expected, base = (each.loglikelihood([("hello", " you")])[0].loglikelihood for each in engines)
    assert got == pytest.approx(expected, abs=0.05) and got != pytest.approx(base, abs=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "cpu,abacus"}, "--devices abacus is no device"),
        ({"devices": "cpu,cuda:99"}, "--devices cuda:99 is not there"),
        ({"devices": "cpu,cpu,cpu,cpu"}, "names 4, and the model has 3 layers"),
        ({"devices": "cpu,cpu", "device": "cpu"}, "Leave one out"),
        ({"offload": "head"}, "takes weights, cache or both"),
        ({"devices": "auto,cpu"}, "Name each device"),
        ({"offload": "cache", "actor_forward_backend": "lmdeploy"}, "it has no --offload"),
        ({"devices": "cpu,cpu", "actor_forward_backend": "lmdeploy"}, "it has no --devices"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(checkpoint, options, message):
    with pytest.raises((UsageError, ValidationError), match=message):
        Engine(checkpoint, **options)


def test_ranks_of_one_machine_do_not_share_a_pipelines_gpus():
    assert device_of_rank(None, 0, ["cuda:0", "cuda:1"]) is device_of_rank(None, 1, ["cpu", "cpu"]) is None
    with pytest.raises(UsageError, match="one rank on each machine"):
        device_of_rank(None, 1, ["cuda:0", "cuda:1"])
