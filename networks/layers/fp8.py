"""The blocks' matrix products in FP8 (E4M3). The embedding, attention and the output head keep their dtype.

Weights have per-channel scales and activations per-token scales, so one request's values cannot change how another
request's are rounded.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .experts import ExpertMatrices
from .linear import LinearMethod, Scaled, converted, weight_to_quantize

_FP8 = torch.float8_e4m3fn
_EXPERT_MATRICES = ("gate_up", "down")
_STORED_SCALE = "_stored_scale"


def quantize(rows: Tensor) -> Scaled:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(_FP8).max
    return Scaled((rows * scales.reciprocal()).to(_FP8), scales)


def _quantize_weights(rows: Tensor) -> Scaled:
    """Scales are powers of two, so that kernels which apply the two scales in another order still round alike."""
    least = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(_FP8).max
    scales = (least.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    return Scaled((rows / scales).to(_FP8), scales)


class Fp8Weights(LinearMethod):
    """Stores matrices and experts in FP8, and widens each for its product. It saves memory on any device, not time."""

    name = "fp8"

    def prepare(self, layer: Any) -> None:
        layer.keeps_stored_scales = hasattr(layer, "weight" + _STORED_SCALE)
        self._convert(layer, "weight", weight_to_quantize(layer))

    def prepare_experts(self, experts: nn.Module) -> None:
        for name in _EXPERT_MATRICES:
            self._convert(experts, name, getattr(experts, name))

    def stored_bytes(self, rows: int, width: int, dtype: torch.dtype) -> int:
        return rows * (width + 4)

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        return functional.linear(inputs, _widened(layer.weight, layer.weight_scales, inputs.dtype), layer.bias)

    def multiply_expert(self, rows: Tensor, experts: nn.Module, matrix: str, expert: int) -> Tensor:
        values, scales = getattr(experts, matrix)[expert], getattr(experts, f"{matrix}_scales")[expert]
        return functional.linear(rows, _widened(values, scales, rows.dtype))

    def _convert(self, module: nn.Module, name: str, matrix: Tensor) -> None:
        """A matrix that was stored in FP8 keeps its scales, and so gets back exactly its stored values."""
        scales = getattr(module, name + _STORED_SCALE, None)
        if scales is None:
            values, scales = converted(matrix, _quantize_weights)
        else:
            (values,) = converted(matrix, _divided, scales)
            delattr(module, name + _STORED_SCALE)
        setattr(module, name, nn.Parameter(values, requires_grad=False))
        module.register_buffer(f"{name}_scales", scales.detach())


class Fp8Linear(Fp8Weights):
    """Also rounds the inputs to FP8, for a GPU that multiplies it."""

    fp8_inputs = True

    def as_input(self, rows: Tensor) -> Any:
        return quantize(rows)

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        return _product(inputs, layer.weight, layer.weight_scales, layer.bias)

    def multiply_expert(self, rows: Tensor, experts: nn.Module, matrix: str, expert: int) -> Tensor:
        return _product(quantize(rows), getattr(experts, matrix)[expert], getattr(experts, f"{matrix}_scales")[expert])


def _product(inputs: Scaled, values: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    factors = (inputs.values, values.T, inputs.scales, scales.T)
    return torch._scaled_mm(*factors, bias=bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def add_stored_scales(block: nn.Module) -> None:
    """Give each of the block's matrices a parameter for the row scales of an FP8 checkpoint."""
    for module in block.modules():
        is_linear, is_experts = isinstance(module, nn.Linear), isinstance(module, ExpertMatrices)
        for name in ("weight",) if is_linear else _EXPERT_MATRICES if is_experts else ():
            scales = torch.ones(*getattr(module, name).shape[:-1], 1)
            module.register_parameter(name + _STORED_SCALE, nn.Parameter(scales, requires_grad=False))


def stored_scales(block: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return each matrix that `add_stored_scales` gave scales, and those scales."""
    parameters = dict(block.named_parameters())
    named = [name for name in parameters if name.endswith(_STORED_SCALE)]
    return [(parameters[name.removesuffix(_STORED_SCALE)], parameters[name]) for name in named]


def _divided(rows: Tensor, scales: Tensor) -> tuple[Tensor]:
    largest = torch.finfo(_FP8).max
    return ((rows / torch.where(scales == 0, 1, scales)).clamp_(-largest, largest).to(_FP8),)


def _widened(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return values.float().mul_(scales).to(dtype)
