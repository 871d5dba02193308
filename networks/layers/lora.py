"""A linear layer whose LoRA update stays unmerged, because rounding to 16 bits would lose it.

Adding `B A x` to the rounded product `W x` would lose a small update just as merging does. So the layer computes
`[W B] [x; A x]` as one product, which sums both in float32 and rounds once. Each column of `B` multiplies one element
of `A x`, so a row of the batch can skip an adapter by zeroing that adapter's elements.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_RANK_STEP = 128  # Ranks are padded with zeros, so that the widened weight keeps the alignment that fast kernels need.


class LoraUpdate(NamedTuple):
    """The adapted weight is `row_scales[:, None] * (weight + up @ down)`. All are float32."""

    down: Tensor  # [rank, inputs]: LoRA's A.
    up: Tensor  # [outputs, rank]: LoRA's B, times its scaling.
    row_scales: Tensor | None = None  # [outputs]: DoRA's magnitudes over the rows' norms.


class LoraDown(nn.Module):
    """A layer's LoRA A matrices. Not an `nn.Linear`, so that quantisation skips them."""

    bias = None

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.out_features = nn.Parameter(weight, requires_grad=False), len(weight)


class LoraLinear(nn.Linear):
    """`weight` has the base weight's `in_features` columns, followed by B's columns."""

    down: LoraDown
    row_scales: Tensor | None
    bias_offsets: Tensor | None  # DoRA does not scale the bias.

    @classmethod
    @torch.no_grad()
    def attach(cls, layer: nn.Linear, updates: Mapping[int, LoraUpdate]) -> None:
        """Convert `layer` to this class in place. `updates` is keyed by the first output row that each changes."""
        base, width = layer.weight.detach(), layer.in_features
        rank = sum(len(update.down) for update in updates.values())
        rank += -rank % _RANK_STEP
        weight, down = functional.pad(base, (0, rank)), base.new_zeros(rank, width)
        scales, first = torch.ones(len(base), device=base.device), 0
        for row, update in updates.items():
            rows, last = slice(row, row + len(update.up)), first + len(update.down)
            down[first:last].copy_(update.down)
            weight[rows, width + first : width + last].copy_(update.up)
            if update.row_scales is not None:
                scales[rows].copy_(update.row_scales)
            first = last
        scaled = any(update.row_scales is not None for update in updates.values())
        layer.__class__ = cls
        layer.weight, layer.down = nn.Parameter(weight, requires_grad=False), LoraDown(down)
        layer.register_buffer("row_scales", scales if scaled else None)
        has_offsets = scaled and layer.bias is not None
        layer.register_buffer("bias_offsets", (1 - scales) * layer.bias.detach() if has_offsets else None)

    def forward(self, input: Tensor) -> Tensor:
        return self.run(input, lambda rows, layer: functional.linear(rows, layer.weight, layer.bias))

    def run(self, inputs: Tensor, multiply: Callable[[Tensor, Any], Tensor]) -> Tensor:
        """Return the layer's outputs, with a linear method's `multiply` for both products."""
        outputs = multiply(torch.cat((inputs, multiply(inputs, self.down)), dim=-1), self)
        if self.row_scales is not None:
            outputs.mul_(self.row_scales)
        return outputs if self.bias_offsets is None else outputs.add_(self.bias_offsets)

    def merge_in_float32(self) -> None:
        """Convert to an `nn.Linear` with the merged float32 weight, so that quantisation rounds the exact sum."""
        weight = self.weight[:, : self.in_features].float().contiguous()
        weight.addmm_(self.weight[:, self.in_features :].float(), self.down.weight.float())
        if self.row_scales is not None:
            weight.mul_(self.row_scales[:, None])
        del self.down, self.row_scales, self.bias_offsets
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.__class__ = nn.Linear  # type: ignore[assignment]
