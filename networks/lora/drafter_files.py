"""A drafting adapter's files, checked against the model without torch."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ..card import ActorCard
from ..config_file import ConfigFile
from ..loader.checkpoint import CheckpointError, check_tensors, first_few, tensor_shapes
from ..tensor_names import StoredTensor
from ..transformer_config import TransformerConfig
from .adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, STARTS_THAT_KEEP_WEIGHTS

DRAFTER_CONFIG = "drafter_config.json"
_USUAL_BLOCK_LENGTH = 8
_NOT_PLAIN = ("use_dora", "lora_bias", "rank_pattern", "alpha_pattern", "modules_to_save", "fan_in_fan_out")


@dataclass(frozen=True)
class Drafter:
    folder: Path
    rank: int
    scaling: float
    targets: tuple[StoredTensor, ...]  # The matrices that it adapts.

    @classmethod
    def read(cls, folder: Path, model: TransformerConfig, has_weights: bool = True) -> "Drafter":
        """Without weights, the targets are the config's `target_modules`."""
        file = ConfigFile(folder, ADAPTER_CONFIG)
        options = [name for name in _NOT_PLAIN if file.get(name)]
        if file.get("init_lora_weights", True) not in STARTS_THAT_KEEP_WEIGHTS:
            options.append("init_lora_weights")
        if options:
            raise CheckpointError(f"The drafter {folder} sets {first_few(options)}. Train a plain LoRA of one rank.")
        rank = file.size("r")
        scaling = file.number("lora_alpha") / (math.sqrt(rank) if file.get("use_rslora") else rank)
        matrices = [
            each for layer in range(model.n_layers) for each in model.layer_tensors(layer) if len(each.shape) == 2
        ]
        matrices = [each for each in matrices if each.parameter.endswith(".weight")]
        if not has_weights:
            named = file.get("target_modules", [])
            return cls(folder, rank, scaling, tuple(each for each in matrices if each.name.split(".")[-2] in named))
        found = tensor_shapes(folder / ADAPTER_WEIGHTS)
        targets = tuple(each for each in matrices if found.keys() & lora_names(each))
        expected = {
            name: shape
            for each in targets
            for name, shape in zip(lora_names(each), ((rank, each.shape[1]), (each.shape[0], rank)), strict=True)
        }
        remedy = "A drafter adapts only the layers' matrices. Give the model that it was trained on."
        check_tensors(found, expected, f"The drafter {folder}", remedy)
        if not targets:
            raise CheckpointError(f"The drafter {folder} has no tensors. Copy or download it again.")
        return cls(folder, rank, scaling, targets)

    def drafting_card(self, card: ActorCard) -> ActorCard:
        """Return the card of a model with this drafter. An ordinary model gains `self_speculation` by it."""
        if card.seeded_blocks:
            return card
        mask_id, block_length = card.eos_id or 0 if card.mask_id is None else card.mask_id, _USUAL_BLOCK_LENGTH
        if (self.folder / DRAFTER_CONFIG).exists():
            file = ConfigFile(self.folder, DRAFTER_CONFIG)
            mask_id, block_length = file.size("mask_token_id", mask_id, least=0), file.size("block_size", block_length)
            if mask_id >= card.vocab_size:
                raise file.damaged(f"mask_token_id is not among the model's {card.vocab_size} tokens")
        defaults = {"algorithm": "self_speculation", "block_length": block_length}
        return replace(card, algorithms=("self_speculation", *card.algorithms), mask_id=mask_id, defaults=defaults)


def lora_names(matrix: StoredTensor) -> tuple[str, str]:
    """Return PEFT's names of the matrix's A and B."""
    module = PEFT_PREFIX + matrix.name.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"
