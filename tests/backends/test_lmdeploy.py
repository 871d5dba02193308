"""LLaDA through LMDeploy's real model code. .ci/checks/lmdeploy.sh runs this where LMDeploy is installed."""

import logging
import weakref
from importlib.util import find_spec

import pytest
import torch
from acdir_server.networks.families.llada import LLaDAConfig
from acdir_server.networks.forward_batch import single_sequence
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.loader.placement import on_one_device
from acdir_server.networks.loader.transformer_store import random_transformer
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.bench.options import SHAPES
from acdir_server.errors import UsageError
from tests.api.harness import Server, wait_for
from tests.engine.strategies import job_of, requests
from tests.test_golden import golden_engines, test_every_case_matches  # noqa: F401  # The test runs on `engines` below.

pytestmark = pytest.mark.skipif(not find_spec("lmdeploy"), reason="needs the extra [lmdeploy]")
ON_LMDEPLOY = {"actor_forward_backend": "lmdeploy", "actor_forward_dtype": "float32"}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def engines(device, tmp_path_factory):
    with golden_engines(tmp_path_factory, **ON_LMDEPLOY, device=device) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def pair(device, checkpoint):
    """LMDeploy on the device, and our backend on the CPU, with the same critic."""
    options = {"critic_ckpt_path": checkpoint / "critic", "max_batch_tokens": 96, "max_batch_size": 8}
    with (
        Engine(checkpoint, device=device, **ON_LMDEPLOY, **options) as theirs,
        Engine(checkpoint, device="cpu", **options) as ours,
    ):
        yield theirs, ours


@torch.inference_mode()
def one_pass(actor, ids):
    """The logits and hidden states of one sequence, in float32."""
    batch = single_sequence(ids)
    reading = actor.finish(actor.forward(batch), batch.layout, with_hidden=True)
    return actor.compute_logits(reading.features).float(), reading.hidden.float()


def test_reference_logits(engines, golden, device):
    for entry in golden["logits"]:
        actor = engines[entry["adapter"]].models.actor
        assert {type(layer).__module__ for layer in actor.llama.model.layers} == {"lmdeploy.pytorch.models.llama"}
        logits = one_pass(actor, torch.tensor(entry["input_ids"], device=device))[0][entry["positions"]]
        torch.testing.assert_close(logits.cpu(), torch.tensor(entry["logits"]), atol=2e-3, rtol=0)


@settings(max_examples=25)
@given(batch=st.lists(requests, min_size=1, max_size=6))
def test_any_batch_decodes_and_remasks_as_on_our_backend(pair, batch):
    got, expected = (each.run([job_of(each, *request) for request in batch]) for each in pair)
    assert [result.canvas_ids for result in got] == [result.canvas_ids for result in expected]
    assert [result.stats["remask_count"] for result in got] == [result.stats["remask_count"] for result in expected]


@pytest.mark.parametrize("mode", ["full_window", "block_cache", "dual_cache", "truncate_future"])
def test_each_fast_mode_works_with_the_critic_and_under_graphs(pair, device, mode):
    request = {"gen_length": 24, "block_length": 8, "count_logit_bias": "0,9,9", "ignore_eos": True}
    before = pair[0].engine_thread.load()
    got, expected = (each.generate("hello", llada_fast_mode=mode, **request) for each in pair)
    after = pair[0].engine_thread.load()
    assert got.canvas_ids == expected.canvas_ids
    assert got.stats["remask_count"] == expected.stats["remask_count"] > 0
    assert (got.stats["backend"], expected.stats["backend"]) == ("lmdeploy", "hf")
    assert after.graph_passes - before.graph_passes == (got.stats["forward_passes"] if device == "cuda" else 0)


@pytest.mark.parametrize(("layers", "extra"), [(1, ()), (2, ()), (5, ()), (5, (1, 3, 4))])
def test_the_critic_sees_the_same_hidden_states(layers, extra):
    from acdir_server.networks.models.lmdeploy_llama import LMDeployActor

    config = LLaDAConfig(d_model=32, n_layers=layers, n_heads=2, mlp_hidden_size=48, embedding_size=50)
    ours = on_one_device(random_transformer(config, torch.device("cpu"), torch.float32), PlainKernels(), 64)
    ours.extra_layers = extra
    theirs = LMDeployActor(ours)
    theirs.allocate_cache(50, 0)
    torch.testing.assert_close(one_pass(theirs, torch.arange(50)), one_pass(ours, torch.arange(50)))
    assert {each.data_ptr() for each in theirs.llama.parameters()} == {each.data_ptr() for each in ours.parameters()}


def test_a_server_on_auto_takes_lmdeploy_and_keeps_its_request_log(checkpoint, tmp_path):
    with Server(tmp_path, "--ckpt_path", checkpoint, "--actor_forward_backend", "auto") as server:
        stats = server.choice("hello", max_tokens=2)["acdir"]
        assert stats["backend"] == "lmdeploy"
        wait_for(lambda: stats["request_id"] in server.log(), 10, "the request's line in the log")


def test_a_failed_trial_is_an_error_or_with_auto_a_fallback_that_keeps_nothing(checkpoint, monkeypatch, caplog):
    from lmdeploy.pytorch.models.llama import LlamaMLP

    left = []

    def fail(module, states):
        left.extend(map(weakref.ref, (module, states)))
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(LlamaMLP, "forward", fail)
    # At the debug level, pytest's own handler would keep the traceback.
    caplog.set_level(logging.INFO, "acdir_server")
    with Engine(checkpoint, actor_forward_backend="auto", max_batch_size=2) as engine:
        assert left and not any(each() is not None for each in left)
        assert engine.generate("hello", gen_length=2).stats["backend"] == "hf"
    assert "instead of LMDeploy: its trial pass failed (no kernel image)" in caplog.text
    with pytest.raises(UsageError, match=r"no kernel image.*--actor_forward_backend hf"):
        Engine(checkpoint, actor_forward_backend="lmdeploy", device="cpu")


def logit_errors(config, kernels, device, tokens):
    """By pair of backends in bfloat16, or plain PyTorch in float32: relative L2 error, and share of the same argmax."""
    from acdir_server.networks.models.lmdeploy_llama import LMDeployActor

    model = random_transformer(config, device, torch.bfloat16).requires_grad_(False)
    ids = torch.randint(config.embedding_size, (tokens,), generator=torch.Generator().manual_seed(0)).to(device)

    def logits(actor):
        actor.allocate_cache(tokens, 0)
        return one_pass(actor, ids)[0]

    ours = logits(on_one_device(model, kernels, tokens))
    theirs = logits(LMDeployActor(on_one_device(model, kernels, tokens)))
    exact = logits(on_one_device(model.float(), PlainKernels(), tokens))
    pairs = {"lmdeploy, hf": (theirs, ours), "lmdeploy, float32": (theirs, exact), "hf, float32": (ours, exact)}
    return {
        name: (((a - b).norm() / b.norm()).item(), (a.argmax(1) == b.argmax(1)).float().mean().item())
        for name, (a, b) in pairs.items()
    }


@pytest.mark.gpu
def test_at_the_8b_shape_it_is_as_near_to_float32_as_our_backend():
    from acdir_server.networks.kernels.fused import FusedKernels

    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    errors = logit_errors(LLaDAConfig.read(SHAPES / "llada-8b"), FusedKernels(), torch.device("cuda", 0), 768)
    print(errors)
    assert errors["lmdeploy, float32"][0] < min(1.25 * errors["hf, float32"][0], 0.2)
