"""Triton kernels that prepare the operands of `layers/integer.py`'s matmuls. Widths are multiples of two groups."""

import triton
import triton.language as tl

from ..layers import integer
from .triton_overlap import await_inputs, prefetch_once

GROUP = tl.constexpr(integer.GROUP)


@triton.jit
def mix_and_quantize_kernel(
    inputs,
    hadamard,
    out,
    scales,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SM90: tl.constexpr,
):
    """Apply the Hadamard transform and quantise to int8, with one program per row of `GROUPS` groups."""
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)
    columns = tl.arange(0, GROUPS)[:, None] * GROUP + inside[None, :]
    prefetch_once(hadamard, GROUP * GROUP, GROUP, SM90)
    await_inputs(SM90)
    groups = tl.load(inputs + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    mixed = tl.dot(groups, tl.load(hadamard + inside[:, None] * GROUP + inside[None, :]), input_precision="ieee")
    scale = tl.maximum(tl.max(tl.abs(mixed)), 1e-12) / 127
    # The maximum skips NaN and int8 cannot hold NaN, so propagate NaN through the scale to fail the request.
    tl.store(scales + row, scale + 0.0 * tl.sum(mixed))
    rounded = tl.floor(mixed * (1.0 / scale) + 0.5).to(tl.int8)
    tl.store(out + row * PADDED_WIDTH + columns, rounded, mask=columns < PADDED_WIDTH)


@triton.jit(do_not_specialize=["pair_count"])
def expand_kernel(digits, steps, out, pair_count, PAIRS: tl.constexpr):
    """Expand `PAIRS` pairs of 4-bit groups into 8-bit weights per program."""
    pairs, inside = (tl.program_id(0) * PAIRS + tl.arange(0, PAIRS))[:, None], tl.arange(0, GROUP)[None, :]
    present = pairs < pair_count
    both, own = tl.load(digits + pairs * GROUP + inside, mask=present), out + pairs * (2 * GROUP) + inside
    tl.store(own, (both << 4 >> 4) * tl.load(steps + 2 * pairs, mask=present), mask=present)
    tl.store(own + GROUP, (both >> 4) * tl.load(steps + 2 * pairs + 1, mask=present), mask=present)
