"""Triton matmuls for weights in 16 bits, FP8, int8 or 4-bit digits.

The weights are the left operand, so that a tile may have as few as 16 rows of inputs. Each sum runs from its first term
to its last, so the tile changes no result.
"""

import triton
import triton.language as tl

from ..layers import integer
from .triton_experts import tile_owner
from .triton_norm import activated
from .triton_overlap import await_inputs, prefetch_once

GROUP = tl.constexpr(integer.GROUP)
# Four digits d at once. The bytes (d + 8) * step + (128 - 8 * step) lie within 8 to 248, so none carries into the next.
_TIMES_STEP = """.reg .b32 digits, offset;
    shr.u32 digits, $1, {shift};
    lop3.b32 digits, digits, 0x0F0F0F0F, 0x08080808, 0x6A;
    mad.lo.s32 offset, $2, 0xF7F7F7F8, 0x80808080;
    mad.lo.s32 digits, digits, $2, offset;
    xor.b32 $0, digits, 0x80808080;"""
_LOW, _HIGH = (tl.constexpr("{" + _TIMES_STEP.format(shift=shift) + "}") for shift in (0, 4))


@triton.jit
def _widened(pairs, steps, HIGH: tl.constexpr, PTX: tl.constexpr):
    """Return the low or high digits of `pairs` times their steps, which are the low or high bytes of `steps`."""
    own = (steps >> 8 * HIGH).to(tl.int8)[:, :, None].broadcast_to(pairs.shape[0], steps.shape[1], GROUP)
    own = own.reshape(pairs.shape)
    if PTX:
        asm: tl.constexpr = _HIGH if HIGH else _LOW
        return tl.inline_asm_elementwise(asm, "=r,r,r,r,r,r", [pairs, own.to(tl.int32)], tl.int8, is_pure=True, pack=4)
    else:
        return ((pairs if HIGH else pairs << 4) >> 4) * own


@triton.jit
def _sums(
    inputs,
    weights,
    steps,
    rows,
    present,
    columns,
    width,
    first,
    count,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    PTX: tl.constexpr,
):
    """Return [columns, rows]: rows `columns` of `weights` times rows `rows` of `inputs`, over `count` depths.

    If `RAGGED`, the last depth is cut short. Absent rows are masked, not replaced: programs that all read one row would
    queue for its cache lines.
    """
    dtype: tl.constexpr = tl.int32 if inputs.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros([columns.shape[0], rows.shape[0]], dtype)
    if steps is None:
        depths = tl.arange(0, DEPTH)
        left, right = weights + (columns * width)[:, None] + depths[None, :], inputs + rows * width + depths[:, None]
        for index in range(first, first + count):
            if RAGGED:
                inside = depths < width - index * DEPTH
                own_weights = tl.load(left + index * DEPTH, mask=inside[None, :], other=0.0)
                own = tl.load(right + index * DEPTH, mask=present[None, :] & inside[:, None], other=0.0)
            else:
                own_weights = tl.load(left + index * DEPTH)
                own = tl.load(right + index * DEPTH, mask=present[None, :], other=0.0)
            total = tl.dot(own_weights, own, total, out_dtype=dtype)
    else:
        PAIRS: tl.constexpr = DEPTH // (2 * GROUP)
        depths, depths_in_row = tl.arange(0, DEPTH // 2), (columns * (width // DEPTH))[:, None]
        low_depths = tl.max_contiguous(tl.multiple_of(depths + depths // GROUP * GROUP, GROUP), GROUP)
        left, right = (
            weights + depths_in_row * (DEPTH // 2) + depths[None, :],
            inputs + rows * width + low_depths[:, None],
        )
        both_steps = steps.to(tl.pointer_type(tl.int16)) + depths_in_row * PAIRS + tl.arange(0, PAIRS)[None, :]
        for index in range(first, first + count):
            pairs, own_steps = tl.load(left + index * (DEPTH // 2)), tl.load(both_steps + index * PAIRS)
            low = tl.load(right + index * DEPTH, mask=present[None, :], other=0)
            high = tl.load(right + index * DEPTH + GROUP, mask=present[None, :], other=0)
            total = tl.dot(_widened(pairs, own_steps, False, PTX), low, total, out_dtype=dtype)
            total = tl.dot(_widened(pairs, own_steps, True, PTX), high, total, out_dtype=dtype)
    return total


@triton.jit
def _scales(input_scales, weight_scales, rows, present, columns):
    """Kernels load these before their sums, so that they do not end by waiting for memory."""
    if input_scales is None:
        return 1.0, 1.0
    else:
        return tl.load(input_scales + rows, mask=present)[None, :], tl.load(weight_scales + columns)[:, None]


@triton.jit
def _store(total, bias, out, rows, present, columns, out_width):
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < out_width).to(tl.float32)[:, None]
    own, inside = out + rows[None, :] * out_width + columns[:, None], present[None, :] & (columns < out_width)[:, None]
    tl.store(own, total.to(out.dtype.element_ty), mask=inside)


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
    SM90: tl.constexpr,
    PTX: tl.constexpr,
    RAGGED: tl.constexpr,
    SWIGLU: tl.constexpr,
):
    """Compute one output tile. Adjacent programs share weights, and the last repeats the last column.

    If `out` is int32, the grid's third axis splits each sum into parts, for `add_parts_kernel`. With `SWIGLU`, the
    weights stack a gate and an up projection, and `out` gets their gated product, which is half as wide.
    """
    rows, inside = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    columns, count = tl.program_id(1) * COLUMNS + inside, tl.cdiv(width, DEPTH) // tl.num_programs(2)
    if SWIGLU:  # A thread holds rows 8 apart, so each gate lies 8 rows before its up.
        columns = tl.program_id(1) * (COLUMNS // 2) + inside // 16 * 8 + inside % 8 + inside // 8 % 2 * (out_width // 2)
    present, read, first = rows < row_count, tl.minimum(columns, out_width - 1).to(tl.int64), tl.program_id(2) * count
    PACKING: tl.constexpr = 1 if steps is None else 2
    prefetch_once(
        weights + (read[:, None] * width + first * DEPTH) // PACKING, (width - first * DEPTH) // PACKING, 4, SM90
    )
    await_inputs(SM90)
    by_row, by_column = _scales(input_scales, weight_scales, rows, present, read)
    total = _sums(inputs, weights, steps, rows, present, read, width, first, count, DEPTH, RAGGED, PTX)
    if out.dtype.element_ty == tl.int32:
        _store(total, None, out, rows + tl.program_id(2) * row_count, present, columns, out_width)
    elif SWIGLU:  # Round at the same points as `gated_kernel` after a plain product.
        both = (total.to(tl.float32) * by_row * by_column).to(out.dtype.element_ty).to(tl.float32)
        gate, up = both.reshape(COLUMNS // 16, 2, 8, ROWS).permute(0, 2, 3, 1).reshape(COLUMNS // 2, ROWS, 2).split()
        gated = activated(gate, False).to(out.dtype.element_ty).to(tl.float32) * up
        _store(
            gated,
            None,
            out,
            rows,
            present,
            tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2),
            out_width // 2,
        )
    else:
        _store(total.to(tl.float32) * by_row * by_column, bias, out, rows, present, columns, out_width)


@triton.jit
def add_parts_kernel(
    parts,
    input_scales,
    weight_scales,
    bias,
    out,
    out_width,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SM90: tl.constexpr,
):
    rows, columns = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    read, total = tl.minimum(columns, out_width - 1), tl.zeros([COLUMNS, 1], tl.int32)
    await_inputs(SM90)
    by_row, by_column = _scales(input_scales, weight_scales, rows, rows >= 0, read)
    for part in tl.static_range(PARTS):
        total += tl.load(
            parts + (rows[None, :] + part * tl.num_programs(0)) * out_width + columns[:, None],
            mask=(columns < out_width)[:, None],
        )
    _store(total.to(tl.float32) * by_row * by_column, bias, out, rows, rows >= 0, columns, out_width)


@triton.jit(do_not_specialize=["tokens"])
def quantized_experts_kernel(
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
    SM90: tl.constexpr,
    PTX: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """Row a of `out` is row `a // SHARING` of `inputs` times the matrix of assignment a's expert."""
    await_inputs(SM90)
    tile, column_block = tl.program_id(0) // (out_width // COLUMNS), tl.program_id(0) % (out_width // COLUMNS)
    expert, places = tile_owner(counts, tile, EXPERTS, ROWS)
    if expert < EXPERTS:
        present = places < tl.load(counts + expert)
        assignments = tl.load(lists + expert * tokens + places, mask=present, other=0).to(tl.int64)
        rows, columns = assignments // SHARING, column_block * COLUMNS + tl.arange(0, COLUMNS)
        stacked, count = expert.to(tl.int64) * out_width + columns, tl.cdiv(width, DEPTH)
        by_row, by_column = _scales(input_scales, weight_scales, rows, present, stacked)
        total = _sums(inputs, weights, steps, rows, present, stacked, width, 0, count, DEPTH, RAGGED, PTX)
        _store(total.to(tl.float32) * by_row * by_column, None, out, assignments, present, columns, out_width)
