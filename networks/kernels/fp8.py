"""The blocks' matrix products in FP8 (E4M3). The embedding, attention and the output head keep their dtype.

Weights have a scale for each output and activations one for each row, so a request's values cannot change how its
neighbours are rounded.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .fused import FusedKernels, row_launch
from .triton_norm import quantize_kernel, swiglu_kernel


class Scaled(NamedTuple):
    values: Tensor  # [rows, width] in FP8
    scales: Tensor  # [rows, 1] in float32

    @classmethod
    def empty(cls, like: Tensor, width: int) -> "Scaled":
        rows = len(like)
        return cls(like.new_empty(rows, width, dtype=torch.float8_e4m3fn), like.new_empty(rows, 1, dtype=torch.float32))


def quantize(rows: Tensor) -> Scaled:
    out = Scaled.empty(rows, rows.shape[1])
    quantize_kernel[(len(rows),)](rows, *out, **row_launch(rows.shape[1]))
    return out


class Fp8Kernels(FusedKernels):
    name = "triton fp8"

    def prepare(self, blocks: nn.Module) -> None:
        for layer in blocks.modules():
            if isinstance(layer, nn.Linear):
                values, scales = quantize(layer.weight.detach())
                layer.weight = nn.Parameter(values, requires_grad=False)
                layer.register_buffer("scales", scales)

    def as_input(self, rows: Tensor) -> Any:
        return quantize(rows)

    def linear(self, inputs: Any, layer: Any) -> Tensor:
        scales = (inputs.scales, layer.scales.T)
        return torch._scaled_mm(inputs.values, layer.weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Any]:
        out = Scaled.empty(residual, residual.shape[1])
        return self._add_norm(residual, update, weight, epsilon, *out), out

    def swiglu(self, gate_up: Tensor) -> Any:
        width = gate_up.shape[1] // 2
        out = Scaled.empty(gate_up, width)
        swiglu_kernel[len(gate_up), 1](gate_up, *out, QUANTIZE=True, **row_launch(width))
        return out
