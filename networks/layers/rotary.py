"""Rotary position embedding. Tables and rotation are float32 whatever the model's dtype."""

import torch
from torch import Tensor

from ..transformer_config import TransformerConfig


def rotary_table(config: TransformerConfig, length: int, device: torch.device, rope_scaling: float = 1.0) -> Tensor:
    """Return [length, rotary_size]: each position's cosines, then its sines. `rope_scaling` multiplies the base."""
    size, theta = config.rotary_size, config.rope_theta * rope_scaling
    frequencies = config.scale_frequencies(1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size))
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat((angles.cos(), angles.sin()), dim=-1).to(device)


def query_scales(config: TransformerConfig, length: int, device: torch.device) -> Tensor | None:
    """Return [length, 1]: the factor of each position's queries. It is None if all are 1."""
    if config.query_scale(0) == config.query_scale(length - 1) == 1:
        return None
    return torch.tensor([config.query_scale(position) for position in range(length)], device=device)[:, None]


def rotate(heads: Tensor, table_rows: Tensor) -> Tensor:
    """Rotate the first R elements of [..., heads, head_size] by [..., R]. Element j pairs with element j + R / 2."""
    cosine, sine = table_rows.unsqueeze(-2).chunk(2, dim=-1)
    half = cosine.shape[-1]
    first, second, rest = heads.float().split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat((first * cosine - second * sine, second * cosine + first * sine, rest), dim=-1).to(heads.dtype)
