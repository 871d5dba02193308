"""The matrices on which an adapter can be switched for each token, from a model's config alone."""

from collections import defaultdict
from typing import NamedTuple

from ..families.diffusion_gemma import ENCODER_LAYER
from ..tensor_names import StoredTensor, stored_tensors
from ..transformer_config import TransformerConfig


class Target(NamedTuple):
    matrix: StoredTensor
    phase: int | None = None  # DiffusionGemma's encoder and decoder share their weights, and are adapted apart.

    @property
    def layer(self) -> str:
        """The name of the transformer's module."""
        return self.matrix.parameter.removesuffix(".weight")


class LayerShape(NamedTuple):
    part_rows: list[range]
    inputs: int


def targets(config: TransformerConfig) -> dict[str, Target]:
    """Return the targets by PEFT's module name. The embedding and routed experts are not among them."""
    decoder, encoder = config.tensor_names.layer.format(""), ENCODER_LAYER.format("")
    found = {}
    for stored in stored_tensors(config):
        if stored.parameter.endswith(".weight") and stored.parameter != "wte.weight":
            name = stored.name.removesuffix(".weight")
            if not config.merges_adapters:
                found[name.replace(decoder, encoder)] = Target(stored, 0)
            found[name] = Target(stored, None if config.merges_adapters else 1)
    return found


def layer_shapes(config: TransformerConfig) -> dict[str, LayerShape]:
    """Return the shape of each module that has targets, by its name in the transformer."""
    matrices: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for target in targets(config).values():
        matrices[target.layer][target.matrix.first_row] = target.matrix
    return {
        layer: LayerShape([range(row, row + parts[row].shape[0]) for row in sorted(parts)], parts[0].shape[1])
        for layer, parts in matrices.items()
    }
