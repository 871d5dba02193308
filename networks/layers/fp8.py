"""The blocks' matrix products in FP8 (E4M3). The embedding, attention and the output head keep their dtype.

Weights have a scale for each output and activations one for each row, so a request's values cannot change how its
neighbours are rounded.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .linear import LinearMethod

_FP8 = torch.float8_e4m3fn


class Scaled(NamedTuple):
    values: Tensor  # [rows, width] in FP8
    scales: Tensor  # [rows, 1] in float32

    @classmethod
    def empty(cls, like: Tensor, width: int) -> "Scaled":
        rows = len(like)
        return cls(like.new_empty(rows, width, dtype=_FP8), like.new_empty(rows, 1, dtype=torch.float32))


def quantize(rows: Tensor) -> Scaled:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(_FP8).max
    return Scaled((rows * scales.reciprocal()).to(_FP8), scales)


class Fp8Linear(LinearMethod):
    name = "fp8"
    fp8_inputs = True

    def prepare(self, layer: nn.Linear) -> None:
        values, scales = quantize(layer.weight.detach())
        layer.weight = nn.Parameter(values, requires_grad=False)
        layer.register_buffer("scales", scales)

    def as_input(self, rows: Tensor) -> Any:
        return quantize(rows)

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        factors = (inputs.values, layer.weight.T, inputs.scales, layer.scales.T)
        return torch._scaled_mm(*factors, bias=layer.bias, out_dtype=torch.bfloat16, use_fast_accum=True)
