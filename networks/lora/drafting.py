"""Gives a model its drafting adapter. The adapter acts on draft segments only, so it is never merged or quantised."""

from collections import defaultdict

import torch
from safetensors.torch import load_file

from ..card import DRAFTING
from ..layers.lora import LoraUpdate
from ..layers.lora_by_mode import Selector
from ..loader.checkpoint import CheckpointError, first_few
from ..models.transformer import Transformer
from .adapter_files import ADAPTER_WEIGHTS
from .drafter_files import Drafter, lora_names
from .slots import adapter_of
from .targets import layer_shapes


def attach_drafter(model: Transformer, drafter: Drafter, has_weights: bool = True) -> None:
    """Attach it to a model whose stages are built. It stays on their devices even where the weights are offloaded."""
    dtype = model.ln_f.dtype
    tensors = load_file(drafter.folder / ADAPTER_WEIGHTS) if has_weights else {}
    if broken := [name for name, tensor in tensors.items() if not tensor.to(dtype).isfinite().all()]:
        raise CheckpointError(
            f"The drafter {drafter.folder} has NaN or infinite values in {first_few(broken)}. Use an earlier "
            "checkpoint, or --drafter_path none."
        )
    by_layer: dict[str, dict[int, LoraUpdate]] = defaultdict(dict)
    for target in drafter.targets:
        if has_weights:
            down, up = (tensors[name].float() for name in lora_names(target))
        else:
            down, up = torch.zeros(drafter.rank, target.shape[1]), torch.zeros(target.shape[0], drafter.rank)
        name = target.parameter.removesuffix(".weight")
        by_layer[name][target.first_row] = LoraUpdate(down, up * drafter.scaling)
    shapes = layer_shapes(model.config)
    for name, updates in by_layer.items():
        adapter_of(model, name, shapes[name]).add(Selector.of(phase=DRAFTING), updates)
