"""The kernels at the real shapes, compiled without a GPU: they must fit the shared memory of each card."""

import os
import re
import sys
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
from acdir_server.networks.layers.experts import Experts
from acdir_server.networks.loader.placement import on_one_device
from acdir_server.networks.lora.slots import reserve_slots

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
GEMMA = "diffusiongemma-26b"


@pytest.fixture
def compiled(monkeypatch, card):
    """It collects each launch's name and shared memory. Nothing runs: a launch only compiles, for `card`."""
    import triton
    from triton.backends.compiler import GPUTarget

    target, _ = CARDS[card]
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
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    launch_as_on(card, monkeypatch)
    with torch.device("meta"), torch.no_grad():
        yield needs


def launch_as_on(card, monkeypatch):
    """Give meta tensors the card's launch options. On Hopper, the Triton matmuls then also replace the library's."""
    from acdir_server.networks.kernels import fused, fused_linear, launch

    (backend, architecture, _), shared_bytes = CARDS[card]
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "12.8" if backend == "cuda" else None)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(architecture, 10))
        options = launch.overlapped.__wrapped__(torch.device("cuda"))
    assert options["SM90"] == (card == "H100")
    for module in (module for name, module in sys.modules.items() if name.startswith(fused.__package__)):
        for name, answer in (
            ("overlapped", options),
            ("shared_memory_bytes", shared_bytes),
            ("is_nvidia", backend == "cuda"),
        ):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, lambda device, answer=answer: answer)
    monkeypatch.setattr(fused_linear, "_matches_library", lambda *_: options["SM90"])


def launch_layer(shape, quantization, dtype=torch.bfloat16, slots=(0, 16)):
    from acdir_server.networks.kernels.fused import FusedKernels

    config = read_family_config(SHAPES / shape)
    if config.card.canvas_length:
        config = config.one_layer_of_each_kind()
    else:
        config = replace(config, n_layers=1, experts=config.experts and replace(config.experts, dense_layers=0))
    model = config.model_class()(config).to(dtype)
    for experts in (block.experts for block in model.blocks if isinstance(block.experts, Experts)):
        experts.bias.data = experts.bias.float()
    kernels = FusedKernels(None if quantization == "none" else LINEAR_METHODS[quantization])
    kernels.prepare(model.blocks)
    actor = on_one_device(model, kernels, 32)
    actor.allocate_cache(32, 32)
    if config.card.canvas_length:
        actor.allocate_window_cache(32, 32)
    reserve_slots(actor, *slots)
    # Attention splits the keys of a few rows only. The experts' tiles for many rows are slow to compile.
    for count in (32, 2048 if shape == GEMMA else 128):
        rows = torch.zeros(count, dtype=torch.int32)
        layout = AttentionLayout([], rows, rows, rows if config.card.block_causal else None)
        batch = ForwardBatch(rows, rows, rows, layout, modes=rows)
        if config.card.canvas_length:
            windowed = replace(batch, layout=replace(layout, key_starts=rows))
            batch = replace(batch, windowed=windowed, conditioning=actor.embed(rows))
        actor.compute_logits(actor.finish(actor.forward(batch), layout, with_hidden=False).features)
    for count in (16, 128, 256, 2048):  # The products' other tiles.
        kernels.linear(kernels.as_input(torch.empty(count, config.d_model, dtype=dtype)), model.blocks[0].qkv)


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
    capped = kernels.cap_logits(logits, 30)
    kernels.tempered_softmax(capped, floats, kernels.draw_tempered(capped, floats, integers), logits.dtype)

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
        ("H100", GEMMA),
        ("RTX4090", GEMMA),
        *((card, shape) for card in CARDS for shape in ("llada-8b", "llada2-mini")),
    ],
)
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_layers_kernels_fit_the_card(compiled, card, shape, quantization):
    launch_layer(shape, quantization)
    names = dict(compiled)
    assert "attend_kernel" in names and ("merge_lanes_kernel" in names) == (shape != GEMMA)
    has_long_sums = shape != "llada2-mini"
    assert ("product_kernel" in names) == (quantization != "none" or has_long_sums or card == "H100")
    assert not too_large(compiled, card)


@pytest.mark.parametrize("card", ["H100", "A100", "RTX3090", "RTX4090", "RTX5090"])
def test_every_kernel_of_the_project_compiles_and_fits(compiled, card):
    has_fp8 = CARDS[card][0][1] >= 89
    for quantization in ("none", "int4", *["fp8"] * has_fp8):
        launch_layer("llada-8b", quantization, slots=(1, 16))
    launch_layer("llada2-mini", "int4", slots=(2, 64))
    launch_layer(GEMMA, "none")
    launch_decisions()
    root = Path(__file__).parents[1]
    sources = (path.read_text() for folder in ("acdir_server", "networks") for path in (root / folder).rglob("*.py"))
    written = {name for text in sources for name in re.findall(r"^def (\w+_kernel)\(", text, re.MULTILINE)}
    assert written - dict(compiled).keys() == (set() if has_fp8 else {"quantize_kernel"})
    assert not too_large(compiled, card)
