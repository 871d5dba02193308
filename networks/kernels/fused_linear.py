"""Chooses between the library's matmul and the Triton one, which reads the weights faster for a few rows.

Both must give a row the same bits, or an answer would depend on the size of its pass.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.fp8 import Fp8Linear
from ..layers.integer import IntegerLinear
from ..layers.invariant import InvariantLinear
from ..layers.linear import LinearMethod, Matrix
from ..layers.lora import LoraDown
from . import fused_product
from .launch import Tile, overlapped
from .product_tiles import FP8, LARGEST, LORA_DOWN, SIXTEEN_BITS, tile_for

_LONG_SUM, _FEW_ROWS = 4096, 32
_TRIAL_ROWS = 1024


def multiply(method: LinearMethod, inputs: Any, layer: Any) -> Tensor:
    matrix = Matrix.of(layer)
    if isinstance(method, IntegerLinear):
        return fused_product.multiply_integers(inputs, matrix, layer.bias)
    tile, dtype = _float_tile(method, inputs, layer)
    return fused_product.multiply(inputs, matrix, layer.bias, dtype, tile) if tile else method.multiply(inputs, layer)


def multiply_with_swiglu(method: LinearMethod, inputs: Any, layer: nn.Linear) -> Tensor | None:
    """Return the gated product of a stacked gate and up layer, or None if no one kernel computes it."""
    rows = len(inputs.values if method.fp8_inputs else inputs)
    if rows > _FEW_ROWS or layer.bias is not None or layer.out_features % LARGEST.columns:
        return None
    if isinstance(method, IntegerLinear):
        return fused_product.multiply_integers(inputs, Matrix.of(layer), None, swiglu=True)
    tile, dtype = _float_tile(method, inputs, layer)
    return fused_product.multiply(inputs, Matrix.of(layer), None, dtype, tile, swiglu=True) if tile else None


def _float_tile(method: LinearMethod, inputs: Any, layer: Any) -> tuple[Tile | None, torch.dtype]:
    """Return the tile, which is None for the library's matmul, and the outputs' dtype."""
    if isinstance(method, Fp8Linear):
        return _fp8_tile(len(inputs.values), layer), torch.bfloat16
    return _sixteen_bit_tile(inputs, layer), inputs.dtype


def _sixteen_bit_tile(inputs: Tensor, layer: Any) -> Tile | None:
    (rows, width), outputs = inputs.shape, len(layer.weight)
    if inputs.dtype == torch.float32 or width % LORA_DOWN.depth or layer.bias is not None:
        return None
    if isinstance(layer, LoraDown):
        return LORA_DOWN
    # cuBLAS would split such sums. With that disabled, its kernels for a few rows are up to eleven times slower.
    is_slow_in_cublas = width > outputs and width >= _LONG_SUM
    if is_slow_in_cublas or _matches_library(InvariantLinear, inputs.device, inputs.dtype):
        return tile_for(SIXTEEN_BITS, rows, outputs)
    return None


def _fp8_tile(rows: int, layer: Any) -> Tile | None:
    outputs, width = layer.weight.shape
    if width % 32 or layer.bias is not None:
        return None
    if layer.keeps_stored_scales:  # The library would round these otherwise.
        return tile_for(FP8, rows, outputs) or LARGEST
    return tile_for(FP8, rows, outputs) if _matches_library(Fp8Linear, layer.weight.device, torch.bfloat16) else None


@functools.cache
@torch.no_grad()
def _matches_library(method_class: type[LinearMethod], device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the tiles give the library's bits on this card. Only the generation that they suit is tried."""
    if not overlapped(device)["SM90"]:
        return False
    method, generator = method_class(), torch.Generator(device).manual_seed(0)
    layer = nn.Linear(_TRIAL_ROWS, _TRIAL_ROWS, bias=False, device="meta", dtype=dtype).to_empty(device=device)
    rows = layer.weight.normal_(generator=generator).detach().flip(0)
    method.prepare(layer)
    inputs, table = method.as_input(rows), FP8 if method.fp8_inputs else SIXTEEN_BITS
    tile = tile_for(table, 32, _TRIAL_ROWS) or LARGEST
    own = fused_product.multiply(inputs, Matrix.of(layer), None, dtype, tile)
    return torch.equal(own, method.multiply(inputs, layer))
