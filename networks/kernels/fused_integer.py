"""Launches the Triton integer matmul kernels. Integer sums are exact, so the choice of tile changes no result."""

import math

import torch
import triton
from torch import Tensor

from ..layers.integer import GROUP, IntegerMatrix, hadamard, padded_width
from ..layers.linear import Scaled
from .fused_experts import Routing
from .launch import Tile
from .triton_integer import expand_kernel, expert_product_kernel, mix_and_quantize_kernel, product_kernel

# The fastest tiles on an H200, keyed by maximum rows. Beyond `DIGIT_TILES`, 4-bit weights are expanded to 8 bits first.
TILES = {64: Tile(32, 64, 128, 4, 8), 256: Tile(64, 64, 128, 4, 6), math.inf: Tile(128, 128, 128, 8, 3)}
DIGIT_TILES = {32: Tile(32, 64, 256, 4, 4), 128: Tile(64, 64, 128, 4, 4)}
NARROW_DIGIT_TILES = DIGIT_TILES | {32: Tile(32, 32, 512, 4, 3)}  # Narrower tiles, or half of the GPU would be idle.
EXPERT_TILE = Tile(32, 64, 256, 4, 3)
_NARROW_OUTPUTS = 6144
_EXPANDED_PAIRS = 64


def quantize(rows: Tensor) -> Scaled:
    width = padded_width(rows.shape[1])
    out, groups = Scaled.empty(rows, width, torch.int8), max(triton.next_power_of_2(width // GROUP), 16)
    mix_and_quantize_kernel[(len(rows),)](
        rows, hadamard(rows.device, rows.dtype), *out, rows.shape[1], width, groups, num_warps=max(groups // 32, 4)
    )
    return out


def multiply(rows: Tensor, matrix: IntegerMatrix, bias: Tensor | None) -> Tensor:
    inputs, out = quantize(rows), rows.new_empty(len(rows), len(matrix.values))
    if matrix.steps is not None and len(rows) > max(DIGIT_TILES):
        matrix = _expand(matrix, matrix.steps)
    digit_tiles = NARROW_DIGIT_TILES if out.shape[1] <= _NARROW_OUTPUTS else DIGIT_TILES
    tile = next(tile for most, tile in (TILES if matrix.steps is None else digit_tiles).items() if len(rows) <= most)
    product_kernel[triton.cdiv(len(rows), tile.rows), triton.cdiv(out.shape[1], tile.columns)](
        *inputs, *matrix, bias, out, *inputs.values.shape, out.shape[1], **tile.launch(inputs.values)
    )
    return out


def multiply_experts(rows: Tensor, matrices: IntegerMatrix, routing: Routing) -> Tensor:
    """Return one output row per assignment. `rows` has one row per token or one per assignment."""
    (experts, out_width, _), assignments = matrices.values.shape, routing.weights.numel()
    inputs, out = quantize(rows), rows.new_empty(assignments, out_width)
    tile = EXPERT_TILE._replace(columns=math.gcd(EXPERT_TILE.columns, out_width))
    expert_product_kernel[min(assignments, experts + assignments // tile.rows), out_width // tile.columns](
        *(*inputs, *matrices, out, routing.counts, routing.lists),
        *(len(routing.weights), inputs.values.shape[1], out_width, experts, assignments // len(rows)),
        **tile.launch(inputs.values),
    )
    return out


def _expand(matrix: IntegerMatrix, steps: Tensor) -> IntegerMatrix:
    out, pairs = matrix.values.new_empty(len(steps), steps.shape[1] * GROUP), steps.numel() // 2
    expand_kernel[(triton.cdiv(pairs, _EXPANDED_PAIRS),)](matrix.values, steps, out, pairs, _EXPANDED_PAIRS)
    return IntegerMatrix(out, matrix.scales)
