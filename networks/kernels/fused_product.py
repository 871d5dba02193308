"""Launches the matmuls of triton_product.py."""

import math

import torch
import triton
from torch import Tensor

from ..layers.integer import GROUP, hadamard, padded_width
from ..layers.linear import Matrix, Scaled
from . import launch
from .fused_experts import Routing
from .launch import Tile, overlapped
from .product_tiles import EXPERTS, INT4, INT4_EXPERTS, INT8, LARGEST, tile_for
from .triton_integer import expand_kernel, mix_and_quantize_kernel
from .triton_product import add_parts_kernel, product_kernel, quantized_experts_kernel

_EXPANDED_PAIRS, _ADDED_COLUMNS = 64, 1024
_CACHE_LINE = 128
_LONGEST_WHOLE_SUM = 4096  # Up to here, adding the parts costs more than splitting saves.


def multiply(
    inputs: Tensor | Scaled, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, tile: Tile, swiglu: bool = False
) -> Tensor:
    """With `swiglu`, which needs whole tiles and no bias, return the gated product of the outputs' two halves."""
    values, scales = inputs if isinstance(inputs, Scaled) else (inputs.contiguous(), None)
    (rows, width), out_width, options = values.shape, len(matrix.values), _launch(tile, values, matrix)
    out = values.new_empty(rows, out_width // (1 + swiglu), dtype=dtype)
    parts = math.gcd(tile.parts, width // options["DEPTH"]) if width > _LONGEST_WHOLE_SUM and not swiglu else 1
    sums = out if parts == 1 else out.new_empty(parts, rows, out_width, dtype=torch.int32)
    product_kernel[triton.cdiv(rows, tile.rows), triton.cdiv(out_width, tile.columns), parts](
        values, scales, *matrix, bias, sums, rows, width, out_width, SWIGLU=swiglu, **options
    )
    if parts > 1:
        add_parts_kernel[rows, triton.cdiv(out_width, _ADDED_COLUMNS)](
            sums, scales, matrix.scales, bias, out, out_width, parts, _ADDED_COLUMNS, **overlapped(out.device)
        )
    return out


def to_integers(rows: Tensor) -> Scaled:
    width = padded_width(rows.shape[1])
    out, groups = Scaled.empty(rows, width, torch.int8), max(triton.next_power_of_2(width // GROUP), 16)
    mix_and_quantize_kernel[(len(rows),)](
        *(rows, hadamard(rows.device, rows.dtype), *out, rows.shape[1], width, groups),
        num_warps=max(groups // 32, 4),
        **overlapped(rows.device),
    )
    return out


def multiply_integers(rows: Tensor, matrix: Matrix, bias: Tensor | None, swiglu: bool = False) -> Tensor:
    shape = len(rows), len(matrix.values)
    tile = None if matrix.steps is None else tile_for(INT4, *shape)
    if matrix.steps is not None and tile is None:
        matrix = _expand(matrix, matrix.steps)
    return multiply(to_integers(rows), matrix, bias, rows.dtype, tile or tile_for(INT8, *shape) or LARGEST, swiglu)


def multiply_experts(inputs: Scaled, matrices: Matrix, routing: Routing, dtype: torch.dtype) -> Tensor:
    """Return one output row per assignment. `inputs` has one row per token or one per assignment."""
    (experts, out_width, _), (rows, width) = matrices.values.shape, inputs.values.shape
    assignments = routing.weights.numel()
    out = inputs.values.new_empty(assignments, out_width, dtype=dtype)
    tiles = EXPERTS if matrices.steps is None else INT4_EXPERTS
    tile = next(tile for most, tile in tiles.items() if assignments <= most * experts)
    tile = tile._replace(columns=math.gcd(tile.columns, out_width))
    most = min(assignments, experts + assignments // tile.rows) * (out_width // tile.columns)
    quantized_experts_kernel[(most,)](
        *(*inputs, *matrices, out, routing.counts, routing.lists),
        *(len(routing.weights), width, out_width, experts, assignments // rows),
        **_launch(tile, inputs.values, matrices),
    )
    return out


def _launch(tile: Tile, inputs: Tensor, matrix: Matrix) -> dict[str, int]:
    """A depth that divides the width is best, unless its rows would be shorter than a cache line."""
    is_ragged = matrix.steps is None and inputs[0].nbytes % _CACHE_LINE != 0
    return tile.launch(inputs, is_ragged) | {"RAGGED": is_ragged, "PTX": launch.is_nvidia(inputs.device)}


def _expand(matrix: Matrix, steps: Tensor) -> Matrix:
    out, pairs = matrix.values.new_empty(len(steps), steps.shape[1] * GROUP), steps.numel() // 2
    expand_kernel[(triton.cdiv(pairs, _EXPANDED_PAIRS),)](matrix.values, steps, out, pairs, _EXPANDED_PAIRS)
    return Matrix(out, matrix.scales)
