"""A transformer's bytes and operations, from its config alone."""

import math

import torch

from acdir_server.metrics.physical_limit import ModelCosts
from acdir_server.networks.layers.linear import LinearMethod
from acdir_server.networks.loader.footprint import is_matrix
from acdir_server.networks.transformer_config import TransformerConfig


def model_costs(config: TransformerConfig, method: LinearMethod, dtype: torch.dtype) -> ModelCosts:
    """Count the layers' matrices, attention and the output head. Norms and routers are too small to matter."""
    matrices = [each for layer in range(config.n_layers) for each in config.layer_tensors(layer) if is_matrix(each)]
    routed = [each.shape for each in matrices if ".experts." in each.parameter]
    dense = [each.shape for each in matrices if ".experts." not in each.parameter]
    dense_bytes, expert_bytes = (
        sum(method.stored_bytes(math.prod(shape[:-1]), shape[-1], dtype) for shape in own) for own in (dense, routed)
    )
    share = config.experts.per_token / config.experts.count if config.experts else 0.0
    in_use = config.random_experts_in_use / config.experts.count if config.experts else 1.0
    head = config.embedding_size * config.d_model * (1 + bool(config.card.canvas_length))  # Self-conditioning too.
    widths = [config.of_layer(layer).qkv_widths for layer in range(config.n_layers)]
    return ModelCosts(
        dense_bytes=dense_bytes + head * dtype.itemsize,
        expert_bytes=round(expert_bytes * in_use),
        expert_share=share / in_use,
        bytes_per_key=sum(keys + values for _, keys, values in widths) * dtype.itemsize,
        operations_per_token=round(2 * (sum(map(math.prod, dense)) + share * sum(map(math.prod, routed)))),
        operations_per_pair=4 * sum(queries for queries, _, _ in widths),
        operations_per_row=2 * head,
        is_quantized=bool(method.name),
    )
