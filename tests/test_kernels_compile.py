"""A layer's kernels at the real shapes, compiled without a GPU: they must fit the shared memory of each card."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from acdir_server.networks.actor import Layout, PackedBatch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.layers.transformer import Transformer
from acdir_server.networks.transformer_actor import TransformerActor

from acdir_server.bench.options import SHAPES
from acdir_server.engine.loading.devices import LINEAR_METHODS

pytestmark = pytest.mark.skipif(not os.environ.get("ACDIR_TEST_COMPILE"), reason="slow: .ci/checks/triton.sh runs it")
# Triton's target, and the bytes of shared memory that a program may have.
CARDS = {
    "H100": (("cuda", 90, 32), 232448),
    "A100": (("cuda", 80, 32), 166912),
    "RTX3090": (("cuda", 86, 32), 101376),
    "RTX5090": (("cuda", 120, 32), 101376),
    "RTX4090": (("cuda", 89, 32), 101376),
    "MI300": (("hip", "gfx942", 64), 65536),
}


def compile_layer(monkeypatch, card, shape, quantization="none", dtype=torch.bfloat16):
    """The compiled kernels of one layer. Nothing runs: the tensors have no memory, and a launch only compiles."""
    import triton
    from acdir_server.networks.kernels import launch
    from acdir_server.networks.kernels.fused import FusedKernels
    from triton.backends.compiler import GPUTarget

    target, shared_bytes = CARDS[card]
    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*target),
    )
    run, compiled = triton.JITFunction.run, []
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "shared_memory_bytes", lambda device: shared_bytes)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *given, warmup, **named: compiled.append(run(*given, warmup=True, **named))
    )
    config = read_family_config(SHAPES / shape)
    config = replace(config, n_layers=1, experts=config.experts and replace(config.experts, dense_layers=0))
    with torch.device("meta"), torch.no_grad():
        model, rows = Transformer(config).to(dtype), torch.zeros(32, dtype=torch.int32)
        for block in filter(lambda block: block.experts, model.blocks):
            block.experts.bias.data = block.experts.bias.float()
        kernels = FusedKernels(None if quantization == "none" else LINEAR_METHODS[quantization])
        kernels.prepare(model.blocks)
        actor, layout = (
            TransformerActor(model, kernels, 32),
            Layout([], rows, rows if config.card.block_causal else None),
        )
        for count in (64, 128, 256, 512, 2048):  # Each tile of the integer products.
            kernels.linear(torch.empty(count, config.d_model, dtype=dtype), model.blocks[0].qkv)
        actor.reserve(32, 32)
        actor.read(actor.encode(PackedBatch(rows, rows, rows, layout)), layout, with_hidden=False)
        critic = torch.nn.Linear(3 * config.card.width, 256)
        actor.kernels.prepare_critic(critic)
        critic(torch.empty(32, critic.in_features))
    return compiled


@pytest.mark.parametrize(
    ("card", "shape"),
    [
        ("H100", "dream-7b"),
        ("RTX3090", "dream-7b"),  # It has the widest rows.
        ("H100", "sdar-8b"),
        *((card, shape) for card in CARDS for shape in ("llada-8b", "llada2-mini")),
    ],
)
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_every_kernel_fits_the_card(monkeypatch, card, shape, quantization):
    needs = {(kernel.name, kernel.metadata.shared) for kernel in compile_layer(monkeypatch, card, shape, quantization)}
    assert "attend_kernel" in dict(needs) and ("product_kernel" in dict(needs)) == (quantization != "none")
    assert ("narrowing_kernel" in dict(needs)) == (quantization == "none" and shape != "llada2-mini")
    assert not [(name, shared) for name, shared in needs if shared > CARDS[card][1]]
