"""The files of an adapter that requests choose by name, checked against the model without torch."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..config_file import ConfigFile
from ..loader.checkpoint import CheckpointError, Shape, check_tensors, first_few, tensor_shapes
from ..transformer_config import TransformerConfig
from .adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, STARTS_THAT_KEEP_WEIGHTS
from .targets import Target, targets

# These options of PEFT's only shape training, or are read below. Any other switch changes what the adapter computes.
_PLAIN_SWITCHES = ("inference_mode", "init_lora_weights", "use_rslora", "ensure_weight_tying")
_REMEDY = "Serve it alone, with --adapter_path."


class LoraMatrix(NamedTuple):
    module: str  # PEFT's name, with its prefix.
    target: Target
    rank: int
    scaling: float

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shapes of A and B, by their names in the file."""
        outputs, inputs = self.target.matrix.shape
        return {
            f"{self.module}.lora_A.weight": (self.rank, inputs),
            f"{self.module}.lora_B.weight": (outputs, self.rank),
        }


@dataclass(frozen=True)
class LoraFiles:
    folder: Path
    matrices: tuple[LoraMatrix, ...]

    @property
    def rank(self) -> int:
        return max(matrix.rank for matrix in self.matrices)

    @classmethod
    def read(cls, folder: Path, model: TransformerConfig, has_weights: bool = True) -> "LoraFiles":
        """Without weights, the adapted matrices are the config's `target_modules`."""
        file, known = ConfigFile(folder, ADAPTER_CONFIG), targets(model)
        options = [name for name, value in file.values.items() if value is True and name not in _PLAIN_SWITCHES]
        if file.get("init_lora_weights", True) not in STARTS_THAT_KEEP_WEIGHTS:
            options.append("init_lora_weights")
        if options:
            raise CheckpointError(
                f"The adapter {folder} sets {first_few(options)}, and a slot holds only a plain LoRA. {_REMEDY}"
            )
        if not has_weights:
            named = [name for name in known if name.split(".")[-1] in file.get("target_modules", [])]
            return cls._of(file, {name: known[name] for name in named})
        skipped = tuple(PEFT_PREFIX + prefix for prefix in model.skipped_tensors)
        shapes = tensor_shapes(folder / ADAPTER_WEIGHTS)
        found = {name: shape for name, shape in shapes.items() if not name.startswith(skipped)}
        modules = dict.fromkeys(name.removeprefix(PEFT_PREFIX).split(".lora_")[0] for name in found)
        adapter = cls._of(file, {name: known[name] for name in modules if name in known})
        if others := [name for name in modules if name not in known]:
            raise CheckpointError(
                f"The adapter {folder} changes {first_few(others)}. An adapter that is chosen by name can change only "
                f"attention, dense MLPs and an untied head. {_REMEDY}"
            )
        expected = {name: shape for matrix in adapter.matrices for name, shape in matrix.shapes.items()}
        check_tensors(found, expected, f"The adapter {folder}", "Give the model that it was trained on.")
        return adapter

    @classmethod
    def _of(cls, file: ConfigFile, adapted: dict[str, Target]) -> "LoraFiles":
        if not adapted:
            raise CheckpointError(
                f"The adapter {file.folder} adapts nothing in this model. Give the model that it was trained on."
            )
        matrices = []
        for name, target in adapted.items():
            rank = int(_value_for(name, file, "rank_pattern") or file.size("r"))
            alpha = _value_for(name, file, "alpha_pattern") or file.number("lora_alpha")
            scaling = alpha / (math.sqrt(rank) if file.get("use_rslora") else rank)
            matrices.append(LoraMatrix(PEFT_PREFIX + name, target, rank, scaling))
        return cls(file.folder, tuple(matrices))


def _value_for(module: str, file: ConfigFile, key: str) -> float | None:
    """Return the value of the first of PEFT's patterns that matches the end of the module's name."""
    patterns = file.get(key, {})
    if not (isinstance(patterns, dict) and all(type(each) in (int, float) and each > 0 for each in patterns.values())):
        raise file.damaged(f"{key} must be an object of positive numbers")
    try:
        return next((each for pattern, each in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)), None)
    except re.error as error:
        raise file.damaged(f"{key} has a key that is no regular expression") from error
