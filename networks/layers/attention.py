"""The operations between the QKV projection and attention: splitting heads, QK norm and RoPE."""

from typing import NamedTuple

import torch
from torch import Tensor

from .rotary import rotate


class HeadNorm(NamedTuple):
    """An RMS norm over each query and key head."""

    weights: Tensor  # [2, head_size]: the queries', then the keys'.
    epsilon: float


def rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = rows.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(rows.dtype) * weight


def split_heads(
    qkv: Tensor, key_heads: int, head_size: int, table_rows: Tensor, norm: HeadNorm | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return normed and rotated queries and keys, and values, each [..., heads, head_size]."""
    heads = qkv.unflatten(-1, (-1, head_size))
    queries_keys, values = heads[..., :-key_heads, :], heads[..., -key_heads:, :]
    query_heads = queries_keys.shape[-2] - key_heads
    if norm:
        weights = torch.cat((norm.weights[0].expand(query_heads, -1), norm.weights[1].expand(key_heads, -1)))
        queries_keys = rms_norm(queries_keys, weights, norm.epsilon)
    queries, keys = rotate(queries_keys, table_rows).split([query_heads, key_heads], dim=-2)
    return queries, keys, values
