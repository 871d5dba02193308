"""Adapters that were trained with added tokens, and so have a larger embedding or head than their base model."""

from pathlib import Path

from ..loader.checkpoint import tensor_shapes
from ..transformer_config import TransformerConfig
from .adapter_files import ADAPTER_WEIGHTS, PEFT_PREFIX

# PEFT's tensors for an embedding or head, and the vocabulary dimension of each.
_TOKEN_DIMENSION = {"weight": 0, "base_layer.weight": 0, "lora_B.weight": 0, "lora_embedding_A": 1}


def table_rows(config: TransformerConfig, adapter: Path) -> dict[str, int]:
    """Return the number of rows that the adapter expects in the embedding and the head, by checkpoint name."""
    shapes, rows = tensor_shapes(adapter / ADAPTER_WEIGHTS), {}
    for table in (config.tensor_names.embedding, *[config.tensor_names.head] * (not config.tied_head)):
        found = [(shapes.get(f"{PEFT_PREFIX}{table}.{part}", ()), axis) for part, axis in _TOKEN_DIMENSION.items()]
        rows[f"{table}.weight"] = max(
            [config.embedding_size, *(shape[axis] for shape, axis in found if len(shape) == 2)]
        )
    return rows
