"""Adapters for DiffusionGemma. They stay unmerged: PEFT adapts its encoder and decoder apart, over shared weights."""

from collections import defaultdict
from pathlib import Path

import torch

from ..layers.lora import LoraUpdate
from ..layers.lora_by_mode import Selector
from ..loader.checkpoint import CheckpointError, first_few, read_json, tensor_shapes
from ..models.transformer import Transformer
from .adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, STARTS_THAT_KEEP_WEIGHTS
from .merge import AdapterOnWeights
from .slots import adapter_of
from .targets import layer_shapes, targets


def adapt_by_mode(model: Transformer, folder: Path, device: torch.device) -> None:
    """Give each adapted layer of a model that is not placed yet its `adapter`."""
    config, places = model.config, targets(model.config)
    skipped = tuple(PEFT_PREFIX + prefix for prefix in config.skipped_tensors)
    modules = {name.split(".lora_")[0] for name in tensor_shapes(folder / ADAPTER_WEIGHTS)}
    others = sorted(
        name for name in modules if name.removeprefix(PEFT_PREFIX) not in places and not name.startswith(skipped)
    )
    start = read_json(folder / ADAPTER_CONFIG).get("init_lora_weights", True)
    others += [] if start in STARTS_THAT_KEEP_WEIGHTS else [f"the base weights (init_lora_weights {start})"]
    weights = model.disk_tensors()
    if not others:
        linear = {f"{name}.weight": weights[stored.name] for name, (stored, _) in places.items()}
        adapter = AdapterOnWeights(linear, folder, {}, device, skipped)
        others = [name for name in adapter.layers if not adapter.is_low_rank(name)]
    if others:
        raise CheckpointError(
            f"The adapter {folder} changes {first_few(others)}. {config.family} takes only plain LoRA or DoRA on "
            "its attention, dense MLPs and routers. Train the adapter on those."
        )
    by_layer: dict[tuple[str, int | None], dict[int, LoraUpdate]] = defaultdict(dict)
    for name in list(adapter.layers):
        target = places[name]
        by_layer[target.layer, target.phase][target.matrix.first_row] = adapter.take_out(name)
    shapes = layer_shapes(config)
    for (layer, phase), updates in by_layer.items():
        adapter_of(model, layer, shapes[layer], model.ln_f.device).add(Selector.of(phase=phase), updates)
