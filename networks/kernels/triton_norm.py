"""Triton kernels for the row-wise work between the matrix products, each optionally ending in FP8 quantisation.

They round at the same points as the PyTorch path. No argument depends on the row count, so none is ever recompiled.
"""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _store_row(values, out, scales, row, columns, WIDTH: tl.constexpr, QUANTIZE: tl.constexpr):
    if QUANTIZE:  # `values` must be the whole row, zero-padded.
        values = values.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(values), axis=0), 1e-12) / FP8_MAX
        tl.store(scales + row, scale)
        values = values * (1.0 / scale)
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), mask=columns < WIDTH)


@triton.jit
def add_norm_kernel(
    residual,
    update,
    weight,
    new_residual,
    out,
    scales,
    epsilon,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    QUANTIZE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, mask=inside, other=0.0)
    values = tl.load(residual + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    if ADD:
        values += tl.load(update + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        tl.store(new_residual + row * WIDTH + columns, values.to(gain.dtype), mask=inside)
        values = values.to(gain.dtype).to(tl.float32)
    normed = (values * tl.rsqrt(tl.sum(values * values, axis=0) / WIDTH + epsilon)).to(gain.dtype)
    _store_row(normed.to(tl.float32) * gain.to(tl.float32), out, scales, row, columns, WIDTH, QUANTIZE)


@triton.jit
def swiglu_kernel(gate_up, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, QUANTIZE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask=columns < WIDTH, other=0.0)
    activated = tl.fdiv(gate, 1.0 + tl.exp(-gate)).to(up.dtype)
    _store_row(activated.to(tl.float32) * up.to(tl.float32), out, scales, row, columns, WIDTH, QUANTIZE)


@triton.jit
def quantize_kernel(inputs, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(inputs + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    _store_row(values, out, scales, row, columns, WIDTH, True)
