"""Triton kernels for the integer matmuls of `layers/integer.py`. Widths are multiples of two groups."""

import triton
import triton.language as tl

from ..layers import integer
from .triton_experts import tile_owner

GROUP = tl.constexpr(integer.GROUP)


@triton.jit
def mix_and_quantize_kernel(
    inputs, hadamard, out, scales, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, GROUPS: tl.constexpr
):
    """Apply the Hadamard transform and quantise to int8, with one program per row of `GROUPS` groups."""
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)
    columns = tl.arange(0, GROUPS)[:, None] * GROUP + inside[None, :]
    groups = tl.load(inputs + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    mixed = tl.dot(groups, tl.load(hadamard + inside[:, None] * GROUP + inside[None, :]), input_precision="ieee")
    scale = tl.maximum(tl.max(tl.abs(mixed)), 1e-12) / 127
    # The maximum skips NaN and int8 cannot hold NaN, so propagate NaN through the scale to fail the request.
    tl.store(scales + row, scale + 0.0 * tl.sum(mixed))
    rounded = tl.floor(mixed * (1.0 / scale) + 0.5).to(tl.int8)
    tl.store(out + row * PADDED_WIDTH + columns, rounded, mask=columns < PADDED_WIDTH)


@triton.jit
def _sums(inputs, weights, steps, rows, columns, width, DEPTH: tl.constexpr):
    """Return [columns, rows] in int32: rows `columns` of `weights` times rows `rows` of `inputs`."""
    total = tl.zeros([columns.shape[0], rows.shape[0]], tl.int32)
    if steps is None:
        depths = tl.arange(0, DEPTH)
        left, right = weights + (columns * width)[:, None] + depths[None, :], inputs + rows * width + depths[:, None]
        for start in range(0, width, DEPTH):
            total = tl.dot(tl.load(left + start), tl.load(right + start), total, out_dtype=tl.int32)
    else:
        depths, own_steps = tl.arange(0, GROUP), steps + (columns * (width // GROUP))[:, None]
        left = weights + (columns * (width // 2))[:, None] + depths[None, :]
        right = inputs + rows * width + depths[:, None]
        for first in range(0, width // GROUP, DEPTH // GROUP):
            for pair in tl.static_range(DEPTH // GROUP // 2):
                group = first + 2 * pair
                digits = tl.load(left + group * (GROUP // 2))
                # A digit in a byte's high nibble is scaled by 16, which is cheaper to undo after the dot product.
                low = tl.dot(digits << 4, tl.load(right + group * GROUP), out_dtype=tl.int32)
                high = tl.dot(digits & -16, tl.load(right + (group + 1) * GROUP), out_dtype=tl.int32)
                total += (low * tl.load(own_steps + group) + high * tl.load(own_steps + group + 1)) >> 4
    return total


@triton.jit(do_not_specialize=["row_count"])
def product_kernel(
    inputs,
    input_scales,
    weights,
    weight_scales,
    steps,
    bias,
    out,
    row_count,
    width,
    out_width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Compute one output tile. Adjacent programs share weights. Out-of-range loads repeat the last row or column."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    read_rows, read_columns = tl.minimum(rows, row_count - 1).to(tl.int64), tl.minimum(columns, out_width - 1)
    total = _sums(inputs, weights, steps, read_rows, read_columns, width, DEPTH).to(tl.float32)
    total = total * tl.load(input_scales + read_rows)[None, :] * tl.load(weight_scales + read_columns)[:, None]
    if bias is not None:
        total += tl.load(bias + read_columns).to(tl.float32)[:, None]
    own = out + rows.to(tl.int64)[None, :] * out_width + columns[:, None]
    tl.store(own, total.to(out.dtype.element_ty), mask=(rows < row_count)[None, :] & (columns < out_width)[:, None])


@triton.jit(do_not_specialize=["tokens"])
def expert_product_kernel(
    inputs,
    input_scales,
    weights,
    weight_scales,
    steps,
    out,
    counts,
    lists,
    tokens,
    width,
    out_width,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Row a of `out` is row `a // SHARING` of `inputs` times the matrix of assignment a's expert."""
    expert, places = tile_owner(counts, tl.program_id(0), EXPERTS, ROWS)
    if expert < EXPERTS:
        present = places < tl.load(counts + expert)
        assignments = tl.load(lists + expert * tokens + places, mask=present, other=0).to(tl.int64)
        rows, columns = assignments // SHARING, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        stacked = expert.to(tl.int64) * out_width + columns
        total = _sums(inputs, weights, steps, rows, stacked, width, DEPTH).to(tl.float32)
        total = total * tl.load(input_scales + rows)[None, :] * tl.load(weight_scales + stacked)[:, None]
        own = out + assignments[None, :] * out_width + columns[:, None]
        tl.store(own, total.to(out.dtype.element_ty), mask=present[None, :])


@triton.jit(do_not_specialize=["pair_count"])
def expand_kernel(digits, steps, out, pair_count, PAIRS: tl.constexpr):
    """Expand `PAIRS` pairs of 4-bit groups into 8-bit weights per program."""
    pairs, inside = (tl.program_id(0) * PAIRS + tl.arange(0, PAIRS))[:, None], tl.arange(0, GROUP)[None, :]
    present = pairs < pair_count
    both, own = tl.load(digits + pairs * GROUP + inside, mask=present), out + pairs * (2 * GROUP) + inside
    tl.store(own, (both << 4 >> 4) * tl.load(steps + 2 * pairs, mask=present), mask=present)
    tl.store(own + GROUP, (both >> 4) * tl.load(steps + 2 * pairs + 1, mask=present), mask=present)
