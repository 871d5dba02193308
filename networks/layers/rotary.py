"""Rotary position embedding. Tables and rotation are float32 whatever the model's dtype."""

import torch
from torch import Tensor


def rotary_table(length: int, head_size: int, theta: float, device: torch.device) -> Tensor:
    """[length, head_size]: each position's cosines, then its sines. `head_size` counts the rotated elements only."""
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat((angles.cos(), angles.sin()), dim=-1).to(device)


def rotate(heads: Tensor, table_rows: Tensor) -> Tensor:
    """Rotate the first R elements of [..., heads, head_size] by [..., R]. Element j pairs with element j + R / 2."""
    cosine, sine = table_rows.unsqueeze(-2).chunk(2, dim=-1)
    half = cosine.shape[-1]
    first, second, rest = heads.float().split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat((first * cosine - second * sine, second * cosine + first * sine, rest), dim=-1).to(heads.dtype)
