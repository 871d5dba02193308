"""The transformer on a padded batch, without a cache or tuned kernels: the reference, and `bench`'s plain loop."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..forward_batch import Reading
from ..kernels.plain import PlainKernels
from ..layers.rotary import rotary_table
from .transformer import Transformer


@dataclass
class _PaddedAttention:
    model: Transformer
    table_rows: Tensor
    mask: Tensor | None

    def store(self, layer: int, qkv: Tensor) -> Tensor:
        queries, self.keys, self.values = self.model.blocks[layer].heads(qkv, self.table_rows)
        return queries

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        query, key, value = (each.transpose(1, 2) for each in (queries, self.keys, self.values))
        grouped = query.shape[1] > key.shape[1]
        mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=self.mask, enable_gqa=grouped)
        return mixed.transpose(1, 2).flatten(2)


def padded_forward(
    model: Transformer,
    ids: Tensor,
    present: Tensor | None = None,
    table: Tensor | None = None,
    block_length: int | None = None,
) -> Reading:
    """Features [batch, length, width] for `model.head`, and a critic's hidden states, from ids [batch, length].

    `present` is False at padding. `table` is a `rotary_table` that is long enough, to save building one.
    `block_length` makes attention block-causal. No logit shift is applied.
    """
    config, kernels, length = model.config, PlainKernels(), ids.shape[1]
    if table is None:
        table = rotary_table(length, config.rotary_size, config.rope_theta, ids.device)
    mask = None if present is None else present[:, None, None, :]
    if block_length:
        blocks = torch.arange(length, device=ids.device) // block_length
        causal = blocks[None, :] <= blocks[:, None]
        mask = causal if mask is None else mask & causal
    attention = _PaddedAttention(model, table[:length], mask)
    residual, queries, middle = model.encode(ids, attention, kernels)
    features = model.finish(residual, queries, attention, kernels)
    return Reading(features, model.hidden(ids, middle, features))
