"""The blocks' matrix products in FP8 (E4M3). The embedding, attention and the output head keep their dtype.

Weights have per-channel scales and activations per-token scales, so one request's values cannot change how another
request's are rounded.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .linear import LinearMethod, Scaled, converted, weight_to_quantize

_FP8 = torch.float8_e4m3fn


def quantize(rows: Tensor) -> Scaled:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(_FP8).max
    return Scaled((rows * scales.reciprocal()).to(_FP8), scales)


class Fp8Linear(LinearMethod):
    name = "fp8"
    fp8_inputs = True

    def prepare(self, layer: nn.Linear) -> None:
        values, scales = converted(weight_to_quantize(layer), quantize)
        layer.weight = nn.Parameter(values, requires_grad=False)
        layer.register_buffer("scales", scales)

    def stored_bytes(self, rows: int, width: int, dtype: torch.dtype) -> int:
        return rows * (width + 4)

    def as_input(self, rows: Tensor) -> Any:
        return quantize(rows)

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        factors = (inputs.values, layer.weight.T, inputs.scales, layer.scales.T)
        return torch._scaled_mm(*factors, bias=layer.bias, out_dtype=torch.bfloat16, use_fast_accum=True)
