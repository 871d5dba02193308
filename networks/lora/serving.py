"""Applying an adapter to a model that is about to serve: merged, or unmerged where rounding would lose the update."""

import gc
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import cast

import torch
from torch import nn

from ..layers.lora import LoraLinear, LoraUpdate
from ..loader.checkpoint import CheckpointError, first_few
from ..models.transformer import Transformer
from ..tensor_names import stored_tensors
from .by_mode import adapt_by_mode
from .merge import MAX_ROUNDING_ERROR, AdapterOnWeights, LoadedAdapter

log = logging.getLogger(__name__)


def adapt_transformer(model: Transformer, folder: Path, table_rows: Mapping[str, int], device: torch.device) -> None:
    """Apply the adapter to a model whose layers are not placed yet. `device` does the arithmetic."""
    if not model.config.merges_adapters:
        adapt_by_mode(model, folder, device)
        gc.collect()
        return
    # The embedding is only looked up, and the kernels of routed experts read their stacked weights directly.
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    places = {
        stored.name.removesuffix(".weight"): stored
        for stored in stored_tensors(model.config)
        if stored.parameter in linear
    }
    updates = _merge_or_take_out(AdapterOnWeights(model.disk_tensors(), folder, table_rows, device), places)
    gc.collect()  # PEFT's modules form reference cycles that hold the weights.
    by_layer: dict[str, dict[int, LoraUpdate]] = defaultdict(dict)
    for name, update in updates.items():
        by_layer[places[name].parameter.removesuffix(".weight")][places[name].first_row] = update
    _attach(model, by_layer)


def adapt_masked_lm(model: nn.Module, folder: Path) -> None:
    linear = {name for name, module in model.named_modules() if type(module) is nn.Linear}
    updates = _merge_or_take_out(LoadedAdapter(model, folder), linear)
    gc.collect()
    _attach(model, {name: {0: update} for name, update in updates.items()})


def _merge_or_take_out(adapter: LoadedAdapter, linear: Collection[str]) -> dict[str, LoraUpdate]:
    """Merge the adapter, but return the `linear` modules' updates unmerged if the rounding error is too large."""
    updates = {}
    if (error := adapter.rounding_error()) > MAX_ROUNDING_ERROR:
        separable = [name for name in adapter.layers if name in linear and adapter.is_low_rank(name)]
        others = [name for name in adapter.layers if name not in separable]
        if (remaining := adapter.rounding_error(others)) > MAX_ROUNDING_ERROR:
            raise CheckpointError(
                f"Rounding to 16 bits would change the adapter's update of {first_few(others)} by {remaining:.0%}, and "
                "only plain LoRA or DoRA on a dense linear layer can stay unmerged. Use --actor_forward_dtype float32. "
                "To accept the loss, serve the result of `acdir merge --dtype bfloat16`."
            )
        log.info("The adapter stays unmerged: rounding to 16 bits would change its update by %.0f%%.", 100 * error)
        updates = {name: adapter.take_out(name) for name in separable}
    adapter.merge()
    return updates


def _attach(model: nn.Module, updates: Mapping[str, Mapping[int, LoraUpdate]]) -> None:
    for name, layer_updates in updates.items():
        layer = cast(nn.Linear, model.get_submodule(name))
        LoraLinear.attach(layer, layer_updates)
        if layer.weight.is_cuda:  # The allocator cannot reuse a freed weight's block for a wider weight.
            torch.cuda.empty_cache()
