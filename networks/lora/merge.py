"""Loads a PEFT LoRA adapter onto weights. PEFT does the arithmetic, so every option keeps its PEFT meaning."""

import copy
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from statistics import fmean
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor, nn

from ..families import all_families
from ..layers.lora import LoraUpdate
from ..loader.checkpoint import CheckpointError, check_tensors, first_few, first_line, read_json
from .adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX

MAX_ROUNDING_ERROR = 0.05  # Relative to the update. In bfloat16, an update of some 3% of the weights' size meets it.
_MEASURED_ROWS = 64  # Evenly spaced rows sampled from each matrix.
_LARGEST_ON_DEVICE = 2**27  # Elements. A GPU may lack the memory for two float32 copies of an LM head.
_NAME = "default"  # PEFT's name for the only adapter.


class LoadedAdapter:
    """An adapter loaded onto `model` in place. The model's module names must match the names used in training.

    With `device`, each matrix is moved there for merging, and so rounds as if the whole model were on that device.
    The adapter's tensors whose names start with one of `skipped` are left out.
    """

    def __init__(
        self, model: nn.Module, folder: Path, device: torch.device | None = None, skipped: tuple[str, ...] = ()
    ) -> None:
        self._model, self._folder, self._device = model, folder, device
        tensors = {
            name: each for name, each in load_file(folder / ADAPTER_WEIGHTS).items() if not name.startswith(skipped)
        }
        if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise CheckpointError(
                f"The adapter {folder} has NaN or infinite values in {first_few(broken)}. Use an earlier checkpoint."
            )
        with self._using_peft():
            config = _config(folder, model, tensors)
            # PiSSA and OLoRA change the weights as they load, and that is part of their update.
            self._before = {
                name: _sample(module.weight).to("cpu", copy=True)
                for name, module in model.named_modules()
                if re.fullmatch(config.target_modules, name)
            }
            self._adapted = peft.get_peft_model(model, config)
            _check_fit(self._adapted, tensors, folder)
            peft.set_peft_model_state_dict(self._adapted, tensors)
            self.layers: dict[str, Any] = {
                name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)
            }
        self._exact: dict[str, Tensor] = {}

    def rounding_error(self, names: Iterable[str] | None = None, dtype: torch.dtype | None = None) -> float:
        """Return the error of rounding a merged matrix to `dtype` (default: its own), relative to the update's norm.

        The result is the root mean square over `names`, or over all modules. Modules with a zero update are skipped.
        """
        squares = []
        for name in self.layers if names is None else names:
            before = self._before[name]
            if (rounded_to := dtype or before.dtype) != torch.float32:
                exact = self._exact_rows(name)
                if update := (exact - before).norm().item():
                    squares.append(((exact.to(rounded_to) - exact).norm().item() / update) ** 2)
        return fmean(squares) ** 0.5 if squares else 0.0

    def is_low_rank(self, name: str) -> bool:
        """Return whether a `LoraUpdate` can express what the adapter does to this linear module."""
        layer = self.layers[name]
        variants = {type(variant).__name__ for variant in getattr(layer, "lora_variant", {}).values()}
        return variants <= {"DoraLinearVariant"} and not layer.lora_bias[_NAME]

    @torch.no_grad()
    def take_out(self, name: str) -> LoraUpdate:
        """Return a linear module's update, which `merge` then leaves out."""
        layer, (parent, _, child) = self.layers.pop(name), name.rpartition(".")
        setattr(self._model.get_submodule(parent), child, layer.get_base_layer())
        down, up = layer.lora_A[_NAME].weight.float(), layer.lora_B[_NAME].weight.float() * layer.scaling[_NAME]
        if _NAME not in layer.lora_magnitude_vector:
            return LoraUpdate(down, up)
        weight = layer.get_base_layer().weight.to(self._device, torch.float32, copy=True)
        norms = weight.addmm_(up.to(weight.device), down.to(weight.device)).norm(dim=1)
        return LoraUpdate(down, up, layer.lora_magnitude_vector[_NAME].weight.float() / norms.to(up.device))

    def merge(self) -> None:
        with self._using_peft():
            for layer in self.layers.values():
                _merge_in_place(layer, self._device)
            self._adapted.merge_and_unload()

    def _exact_rows(self, name: str) -> Tensor:
        """Return the measured rows of a module's weight, merged in float32."""
        if name not in self._exact:
            layer = self.layers[name]
            device = "cpu" if layer.get_base_layer().weight.numel() > _LARGEST_ON_DEVICE else self._device
            with self._using_peft():
                wide = copy.deepcopy(layer).to(device, torch.float32)
                wide.merge()
            self._exact[name] = _sample(wide.get_base_layer().weight).to("cpu", copy=True)
        return self._exact[name]

    @contextmanager
    def _using_peft(self) -> Iterator[None]:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # PEFT's warnings concern training.
                yield
        except (CheckpointError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # PEFT checks few of its options, so a wrong one can raise anything.
            raise CheckpointError(
                f"PEFT {peft.__version__} cannot merge the adapter {self._folder} ({first_line(error)}). "
                f"Check {ADAPTER_CONFIG}, and that this is the model it was trained on."
            ) from error


class AdapterOnWeights(LoadedAdapter):
    """An adapter on a family's `weights`, keyed by checkpoint name. `table_rows` limits the embedding and head."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        folder: Path,
        table_rows: Mapping[str, int],
        device: torch.device | None = None,
        skipped: tuple[str, ...] = (),
    ) -> None:
        self._weights = {name: tensor[: table_rows.get(name)] for name, tensor in weights.items()}
        super().__init__(_skeleton(self._weights), folder, device, skipped)

    @torch.no_grad()
    def merge(self) -> None:
        super().merge()
        merged = self._model.state_dict()
        for name, tensor in self._weights.items():
            tensor.copy_(merged[name])


def _sample(matrix: Any) -> Tensor:
    return matrix.detach()[:: max(len(matrix) // _MEASURED_ROWS, 1)]


def _config(folder: Path, model: nn.Module, tensors: dict[str, Tensor]) -> Any:
    # Take the targets from the tensors, because target_modules often lists names that the model lacks.
    named = {name.removeprefix(PEFT_PREFIX).split(".lora_")[0] for name in tensors if ".lora_" in name}
    targets = [name for name, _ in model.named_modules() if name in named]
    if not targets:
        raise CheckpointError(
            f"The adapter {folder} adapts nothing in this model: it has {first_few(tensors) or 'no tensors'}. "
            "Give the model that it was trained on."
        )
    # LMDeploy needs an old PEFT, which would silently ignore the options of newer versions.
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
    """Return the patterns' values by full target name. An old PEFT would not match a pattern anchored at the start."""
    values: dict[str, Any] = {}
    for pattern, value in (patterns or {}).items():
        values = {name: value for name in targets if re.fullmatch(rf"(.*\.)?({pattern})", name)} | values
    return values


def _check_fit(adapted: nn.Module, tensors: dict[str, Tensor], folder: Path) -> None:
    """Check the adapter's tensors, since PEFT's loader skips unknown tensors and leaves missing ones random."""
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # An adapter may also contain full model tensors, as PEFT saves for embeddings.
    extra = {name: tensor for name, tensor in adapted.state_dict().items() if name in tensors}
    found, expected = ({name: tuple(each.shape) for name, each in group.items()} for group in (tensors, needed | extra))
    check_tensors(found, expected, f"The adapter {folder}", "Give the model that it was trained on.")


def _merge_in_place(layer: Any, device: torch.device | None) -> None:
    """Merge into the weight's existing storage. DoRA's new tensors would otherwise add up to a second model."""
    weight = layer.get_base_layer().weight
    storage = weight.data
    layer.to(device).merge()
    weight.data = storage.copy_(weight.data)
    layer.to(storage.device)


def _skeleton(weights: dict[str, Tensor]) -> nn.Module:
    """Return a module tree with the checkpoint's names, which shares the weights' memory and is never run."""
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
