"""Merging a PEFT LoRA adapter into weights. PEFT does the arithmetic, so its options mean what they do there."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor, nn

from .adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from .checkpoint import CheckpointError, check_tensors, first_few, first_line, read_json
from .families import all_families


@torch.no_grad()
def merge_adapter(
    weights: dict[str, Tensor],
    folder: Path,
    table_rows: Mapping[str, int] | None = None,
    device: torch.device | None = None,
) -> None:
    """Change a family's `weights`, named as in their checkpoint, in place; of `table_rows`, only so many rows."""
    weights = {name: tensor[: (table_rows or {}).get(name)] for name, tensor in weights.items()}
    merged = merge_into_model(_skeleton(weights), folder, device).state_dict()
    for name, tensor in weights.items():
        tensor.copy_(merged[name])


@torch.no_grad()
def merge_into_model(model: nn.Module, folder: Path, device: torch.device | None = None) -> nn.Module:
    """Change `model`, whose modules have the names that the adapter was trained with, and return it.

    With `device`, each matrix goes there for its arithmetic, and so is rounded as if the model lay there.
    """
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise CheckpointError(
            f"The adapter {folder} has NaN or infinite values in {first_few(broken)}. Use an earlier checkpoint."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # They are advice for training.
            adapted = peft.get_peft_model(model, _config(folder, model, tensors))
            _check_fit(adapted, tensors, folder)
            peft.set_peft_model_state_dict(adapted, tensors)
            for layer in adapted.modules():
                if isinstance(layer, LoraLayer):
                    _merge_in_place(layer, device)
            return adapted.merge_and_unload()
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # PEFT checks few of its options, so a wrong one can raise anything.
        raise CheckpointError(
            f"PEFT {peft.__version__} cannot merge the adapter {folder} ({first_line(error)}). "
            f"Check {ADAPTER_CONFIG}, and that this is the model it was trained on."
        ) from error


def _config(folder: Path, model: nn.Module, tensors: dict[str, Tensor]) -> Any:
    # The tensors say what was adapted: target_modules often lists names that the model lacks.
    named = {name.removeprefix(PEFT_PREFIX).split(".lora_")[0] for name in tensors if ".lora_" in name}
    targets = [name for name, _ in model.named_modules() if name in named]
    if not targets:
        raise CheckpointError(
            f"The adapter {folder} adapts nothing in this model: it has {first_few(tensors) or 'no tensors'}. "
            "Give the model that it was trained on."
        )
    # LMDeploy needs an old PEFT, which would drop the switches of newer ones without an error.
    stored, known = read_json(folder / ADAPTER_CONFIG), {field.name for field in fields(peft.LoraConfig)}
    too_new = [key for key, value in stored.items() if key not in known and value and type(value) in (bool, list, dict)]
    if too_new:
        raise CheckpointError(
            f"The adapter {folder} uses {first_few(too_new)}, which PEFT {peft.__version__} does not have. Upgrade "
            "PEFT, or run `acdir merge` where it is newer and serve the result."
        )
    config = peft.LoraConfig.from_pretrained(str(folder))
    config.target_modules = "|".join(map(re.escape, targets))
    config.task_type = config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.rank_pattern = _by_full_name(config.rank_pattern, targets)
    config.alpha_pattern = _by_full_name(config.alpha_pattern, targets)
    return config


def _by_full_name(patterns: dict[str, Any] | None, targets: list[str]) -> dict[str, Any]:
    """Each target's value. An old PEFT would not match a pattern that is anchored at the start of the name."""
    values: dict[str, Any] = {}
    for pattern, value in (patterns or {}).items():
        values = {name: value for name in targets if re.fullmatch(rf"(.*\.)?({pattern})", name)} | values
    return values


def _check_fit(adapted: nn.Module, tensors: dict[str, Tensor], folder: Path) -> None:
    """PEFT's loader skips what it cannot place, and leaves what is missing random."""
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # An adapter may also bring whole tensors of the model, as PEFT's do for embeddings.
    extra = {name: tensor for name, tensor in adapted.state_dict().items() if name in tensors}
    found, expected = ({name: tuple(each.shape) for name, each in group.items()} for group in (tensors, needed | extra))
    check_tensors(found, expected, f"The adapter {folder}", "Give the model that it was trained on.")


def _merge_in_place(layer: Any, device: torch.device | None) -> None:
    """DoRA makes a new tensor for each weight. Kept until the end, they would be a second copy of the model."""
    weight = layer.get_base_layer().weight
    place = weight.data
    layer.to(device).merge()
    weight.data = place.copy_(weight.data)
    layer.to(place.device)


def _skeleton(weights: dict[str, Tensor]) -> nn.Module:
    """Modules with the checkpoint's names, which share its memory and never run."""
    embeddings = {family.tensor_names.embedding for family in all_families()}
    root = nn.Module()
    for name, tensor in weights.items():
        module_name, _, kind = name.rpartition(".")
        if kind == "weight":
            *path, leaf_name = module_name.split(".")
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            parent.add_module(leaf_name, _module_for(tensor, module_name in embeddings))
    for name, tensor in weights.items():  # Weights, and the biases beside them.
        module_name, _, kind = name.rpartition(".")
        setattr(root.get_submodule(module_name), kind, nn.Parameter(tensor, requires_grad=False))
    return root


def _module_for(weight: Tensor, is_embedding: bool) -> nn.Module:
    if weight.dim() == 1:
        return nn.RMSNorm(len(weight), device="meta")
    if is_embedding:
        return nn.Embedding(weight.shape[0], weight.shape[1], device="meta")
    return nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
