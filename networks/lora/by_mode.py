"""Adapters for DiffusionGemma. They stay unmerged: PEFT adapts its encoder and decoder apart, over shared weights."""

from collections import defaultdict
from pathlib import Path

import torch

from ..families.diffusion_gemma import ENCODER_LAYER
from ..layers.lora import LoraByMode, LoraUpdate
from ..loader.checkpoint import CheckpointError, first_few, read_json, tensor_shapes
from ..models.transformer import Transformer
from ..tensor_names import StoredTensor, stored_tensors
from .adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from .merge import AdapterOnWeights

_STARTS_THAT_KEEP_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")


def adapt_by_mode(model: Transformer, folder: Path, device: torch.device) -> None:
    """Give each adapted layer of a model that is not placed yet its `adapter`."""
    config, places = model.config, _places(model)
    skipped = tuple(PEFT_PREFIX + prefix for prefix in config.skipped_tensors)
    modules = {name.split(".lora_")[0] for name in tensor_shapes(folder / ADAPTER_WEIGHTS)}
    others = sorted(
        name for name in modules if name.removeprefix(PEFT_PREFIX) not in places and not name.startswith(skipped)
    )
    start = read_json(folder / ADAPTER_CONFIG).get("init_lora_weights", True)
    others += [] if start in _STARTS_THAT_KEEP_WEIGHTS else [f"the base weights (init_lora_weights {start})"]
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
    by_layer: dict[str, dict[tuple[int, bool], LoraUpdate]] = defaultdict(dict)
    for name in list(adapter.layers):
        stored, denoising = places[name]
        by_layer[stored.parameter.removesuffix(".weight")][stored.first_row, denoising] = adapter.take_out(name)
    for name, updates in by_layer.items():
        layer = model.get_submodule(name)
        layer.adapter = LoraByMode(layer.get_parameter("weight"), updates)


def _places(model: Transformer) -> dict[str, tuple[StoredTensor, bool]]:
    """Return, by the name of each module that PEFT may adapt, its weight and whether it is the decoder's."""
    decoder, encoder = model.config.tensor_names.layer.format(""), ENCODER_LAYER.format("")
    places = {}
    for stored in stored_tensors(model.config):
        if stored.parameter.endswith(".weight") and stored.parameter != "wte.weight":
            name = stored.name.removesuffix(".weight")
            places[name.replace(decoder, encoder)] = stored, False
            places[name] = stored, True
    return places
