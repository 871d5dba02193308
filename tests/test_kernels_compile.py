"""The kernels at the real shapes, compiled without a GPU: they must fit the shared memory of each card."""

import os
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from acdir_server.networks.critic.config import CriticConfig
from acdir_server.networks.critic.inputs import VisibleSet
from acdir_server.networks.critic.network import Critic
from acdir_server.networks.families import read_family_config
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch
from acdir_server.networks.kernels.sampling import Draw
from acdir_server.networks.loader.placement import on_one_device
from acdir_server.networks.models.transformer import Transformer

from acdir_server.bench.options import SHAPES
from acdir_server.decoding.remask import Controls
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


@pytest.fixture
def compiled(monkeypatch, card):
    """It collects each launch's name and shared memory. Nothing runs: a launch only compiles, for `card`."""
    import triton
    from acdir_server.networks.kernels import launch
    from triton.backends.compiler import GPUTarget

    target, shared_bytes = CARDS[card]
    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*target),
    )
    run, needs = triton.JITFunction.run, set()

    def compile_only(*given, warmup, **named):
        kernel = run(*given, warmup=True, **named)
        needs.add((kernel.name, kernel.metadata.shared))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "shared_memory_bytes", lambda device: shared_bytes)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    with torch.device("meta"), torch.no_grad():
        yield needs


def launch_layer(shape, quantization, dtype=torch.bfloat16):
    from acdir_server.networks.kernels.fused import FusedKernels

    config = read_family_config(SHAPES / shape)
    config = replace(config, n_layers=1, experts=config.experts and replace(config.experts, dense_layers=0))
    model, rows = Transformer(config).to(dtype), torch.zeros(32, dtype=torch.int32)
    for block in filter(lambda block: block.experts, model.blocks):
        block.experts.bias.data = block.experts.bias.float()
    kernels = FusedKernels(None if quantization == "none" else LINEAR_METHODS[quantization])
    kernels.prepare(model.blocks)
    actor, layout = (
        on_one_device(model, kernels, 32),
        AttentionLayout([], rows, rows, rows if config.card.block_causal else None),
    )
    for count in (64, 128, 256, 512, 2048):  # Each tile of the integer products.
        kernels.linear(kernels.as_input(torch.empty(count, config.d_model, dtype=dtype)), model.blocks[0].qkv)
    actor.allocate_cache(32, 32)
    actor.finish(actor.forward(ForwardBatch(rows, rows, rows, layout)), layout, with_hidden=False)


def launch_decisions(vocabulary=157184, width=96):
    """Sampling from the largest vocabulary, and the widest check that has a graph."""
    from acdir_server.networks.kernels.fused import FusedKernels
    from acdir_server.networks.kernels.triton_critic import fused_verdict

    from acdir_server.decoding.fused_remask import fused_answer

    kernels, logits = FusedKernels(), torch.empty(32, vocabulary, dtype=torch.bfloat16)
    floats, integers = torch.empty(32), torch.empty(32, dtype=torch.int32)
    draw = Draw(floats, integers, floats, integers, integers, mask_id=7, end_ids=(5, 9), sampled=True)
    kernels.restrict(logits, integers, integers.new_empty(2, vocabulary // 32))
    kernels.sampling_floor(logits, floats, integers, floats, 7)
    kernels.choose(logits, draw)
    kernels.distribution(logits, draw, integers)

    critic = Critic(CriticConfig({"width": 4096, "hidden_layers": [0, 1]}, width=256)).eval()
    kernels.prepare_critic(critic)
    each, present = torch.empty(32, width), torch.empty(32, width, dtype=torch.bool)
    seen = VisibleSet(present, torch.empty(32, width, 2, 4096), each, each, present, each, each, floats)
    controls = Controls(integers.long(), integers.long(), floats, *[torch.empty(32, 3)] * 3, each)
    fused_answer(fused_verdict(critic, seen, present), present, each, controls)


def too_large(needs, card):
    return [(name, shared) for name, shared in needs if shared > CARDS[card][1]]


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
def test_a_layers_kernels_fit_the_card(compiled, card, shape, quantization):
    launch_layer(shape, quantization)
    names = dict(compiled)
    assert "attend_kernel" in names and ("product_kernel" in names) == (quantization != "none")
    assert ("narrowing_kernel" in names) == (quantization == "none" and shape != "llada2-mini")
    assert not too_large(compiled, card)


@pytest.mark.parametrize("card", ["A100", "RTX3090", "RTX4090", "RTX5090"])
def test_every_kernel_of_the_project_compiles_and_fits(compiled, card):
    has_fp8 = CARDS[card][0][1] >= 89
    for quantization in ("none", "int4", *["fp8"] * has_fp8):
        launch_layer("llada-8b", quantization)
    launch_layer("llada2-mini", "none")
    launch_decisions()
    root = Path(__file__).parents[1]
    sources = (path.read_text() for folder in ("acdir_server", "networks") for path in (root / folder).rglob("*.py"))
    written = {name for text in sources for name in re.findall(r"^def (\w+_kernel)\(", text, re.MULTILINE)}
    assert written - dict(compiled).keys() == (set() if has_fp8 else {"quantize_kernel"})
    assert not too_large(compiled, card)
