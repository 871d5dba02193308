"""The blocks' matmuls in int8, from weights stored in 8 or 4 bits.

A trained model's activations have a few outliers, beside which the rest would round to zero. So each group of `GROUP`
inputs and weights first gets a Hadamard transform, which preserves their product. Then every row of activations or
weights gets one scale. The sums are integers, so they are exact in any order and in any batch.

A 4-bit weight is a digit from -8 to 7 times its group's step, from -15 to 15. The result fits int8, so both formats
share one matmul. A byte holds the digits at the same index of two adjacent groups, the first in the low nibble.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .error_feedback import error_feedback, round_with_feedback
from .linear import LinearMethod, Matrix, Scaled, converted, weight_to_quantize

GROUP = 64
_LARGEST_STEP = 15


def expanded(matrix: Matrix) -> Tensor:
    """Return the weights as int8."""
    if matrix.steps is None:
        return matrix.values
    pairs = matrix.values.unflatten(-1, (-1, GROUP))
    digits = torch.stack((pairs << 4 >> 4, pairs >> 4), dim=-2).flatten(-3, -2)
    return digits.mul_(matrix.steps[..., None]).flatten(-2)


def padded_width(width: int) -> int:
    """Return the width rounded up to a multiple of two groups. Rows are zero-padded to this width."""
    return width + -width % (2 * GROUP)


@functools.cache
@torch.inference_mode(False)
def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the orthogonal Hadamard matrix of size `GROUP`, whose entries are exact in any dtype."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)]
    return torch.tensor(signs, device=device, dtype=dtype) / GROUP**0.5


def quantize(rows: Tensor) -> Scaled:
    mixed, scales = _mixed(rows, 127)
    return Scaled(mixed.flatten(1).round_().to(torch.int8), scales)


def quantize_to_digits(rows: Tensor, feedback: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return packed digits, scales and steps. Without `feedback`, each weight is rounded to nearest."""
    groups, scales = _mixed(rows, 8 * _LARGEST_STEP)
    steps = _best_steps(groups)
    if feedback is None:
        digits = _to_digits(groups.div_(steps[..., None])).to(torch.int8).flatten(1)
    else:
        digits = round_with_feedback(groups.flatten(1), steps, feedback, _to_digits)
    low, high = digits.unflatten(1, (-1, 2, GROUP)).unbind(2)
    return (high << 4 | low & 15).flatten(1), scales, steps.to(torch.int8)


def _best_steps(groups: Tensor) -> Tensor:
    """Return each group's step: the best of four that map its peak to about -8."""
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    sign, size = torch.where(largest > 0, -1.0, 1.0), (largest.abs() / 8).round()
    candidates = torch.cat([sign * (size + shift).clamp(1, _LARGEST_STEP) for shift in (-2, -1, 0, 1)], dim=2)
    errors = [_to_digits(groups / each).mul_(each).sub_(groups).norm(dim=2) for each in candidates.split(1, dim=2)]
    return candidates.gather(2, torch.stack(errors, dim=2).argmin(2, keepdim=True)).flatten(1)


def _to_digits(ratios: Tensor) -> Tensor:
    return ratios.round_().clamp_(-8, 7)


def _mixed(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Return Hadamard-transformed [rows, groups, GROUP], scaled to a row maximum of `largest`, and the scales."""
    width = rows.shape[1]
    groups = functional.pad(rows.float(), (0, padded_width(width) - width)).unflatten(1, (-1, GROUP))
    mixed = groups @ hadamard(rows.device, torch.float32)
    scales = mixed.abs().amax((1, 2)).clamp(min=1e-12)[:, None] / largest
    return mixed.mul_(scales.reciprocal()[..., None]), scales


class IntegerLinear(LinearMethod):
    def __init__(self, bits: int) -> None:
        self.bits, self.name, self.calibrates = bits, f"int{bits}", bits == 4

    def prepare(self, layer: nn.Linear) -> None:
        self._convert(layer, "weight", weight_to_quantize(layer))

    def prepare_calibrated(self, layer: nn.Linear, inputs: Tensor) -> None:
        self._convert(layer, "weight", weight_to_quantize(layer), error_feedback(_mixed(inputs, 1)[0].flatten(1)))

    def prepare_experts(self, experts: nn.Module) -> None:
        for name in ("gate_up", "down"):
            self._convert(experts, name, getattr(experts, name))

    def stored_bytes(self, rows: int, width: int, dtype: torch.dtype) -> int:
        width = padded_width(width)
        return rows * (4 + (width if self.bits == 8 else width // 2 + width // GROUP))

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        return _product(inputs, Matrix.of(layer), layer.bias)

    def multiply_expert(self, rows: Tensor, experts: nn.Module, matrix: str, expert: int) -> Tensor:
        return _product(rows, Matrix.of(experts, matrix).of_expert(expert), None)

    def _convert(self, module: nn.Module, name: str, matrix: Tensor, feedback: Tensor | None = None) -> None:
        to_digits = functools.partial(quantize_to_digits, feedback=feedback)
        values, *others = converted(matrix, quantize if self.bits == 8 else to_digits)
        setattr(module, name, nn.Parameter(values, requires_grad=False))
        for kind, tensor in zip(("scales", "steps"), others, strict=False):
            module.register_buffer(f"{name}_{kind}", tensor)


def _product(rows: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    assert matrix.scales is not None
    values, scales = quantize(rows)
    out = _integer_sums(values, expanded(matrix)).mul_(scales).mul_(matrix.scales.T)
    return (out if bias is None else out.add_(bias)).to(rows.dtype)


def _integer_sums(values: Tensor, weights: Tensor) -> Tensor:
    """Return the integer matmul as float32. Torch's is slow on most CPUs, and float32 is exact below 2**24."""
    if values.is_cuda and len(weights) % 8 == 0:
        padded = functional.pad(values, (0, 0, 0, -len(values) % 32))  # cuBLAS needs at least 17 rows.
        return torch._int_mm(padded, weights.T)[: len(values)].float()
    wide = values.float()
    return torch.cat([functional.linear(wide, part.float()) for part in weights.split(1024)], dim=1)
