"""Triton kernels for the row-wise work between the matrix products, each optionally ending in FP8 quantisation.

They round at the same points as the PyTorch path. No argument depends on the row count, so none is ever recompiled.
"""

import triton
import triton.language as tl

from .triton_overlap import await_inputs, prefetch_once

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
    SM90: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    prefetch_once(weight, WIDTH, (BLOCK + 63) // 64, SM90)
    await_inputs(SM90)
    gain = tl.load(weight + columns, mask=inside, other=0.0)
    values = tl.load(residual + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    if ADD:
        values += tl.load(update + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
        tl.store(new_residual + row * WIDTH + columns, values.to(gain.dtype), mask=inside)
        values = values.to(gain.dtype).to(tl.float32)
    normed = (values * tl.rsqrt(tl.sum(values * values, axis=0) / WIDTH + epsilon)).to(gain.dtype)
    _store_row(normed.to(tl.float32) * gain.to(tl.float32), out, scales, row, columns, WIDTH, QUANTIZE)


@triton.jit
def wide_norm_kernel(
    inputs,
    weight,
    addend,
    factors,
    modes,
    out,
    scales,
    epsilon,
    gain,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SM90: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    dtype: tl.constexpr = inputs.dtype.element_ty
    if weight is not None:
        prefetch_once(weight, WIDTH, (BLOCK + 63) // 64, SM90)
    await_inputs(SM90)
    values = tl.load(inputs + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    if weight is not None:
        weights = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    if addend is not None:
        added = tl.load(addend + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, axis=0) / WIDTH + epsilon)
    if weight is not None:
        values *= weights
    values = (values * gain).to(dtype)
    if addend is not None:
        values = (values.to(tl.float32) + added).to(dtype)
    if factors is not None:
        values = values.to(tl.float32) * tl.load(factors + (tl.load(modes + row) & 1)).to(tl.float32)
    _store_row(values, out, scales, row, columns, WIDTH, scales is not None)


@triton.jit
def norm_heads_kernel(
    projected,
    weights,
    out,
    epsilon,
    query_gain,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PROJECTED_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    SM90: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_SIZE)[None, :]
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    sources = tl.where(heads < PROJECTED_HEADS, heads, heads - KEY_HEADS)
    await_inputs(SM90)
    own = tl.load(weights + (heads >= HEADS) * HEAD_SIZE + columns, mask=heads < HEADS + KEY_HEADS, other=1.0)
    values = tl.load(projected + (row * PROJECTED_HEADS + sources) * HEAD_SIZE + columns).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, axis=1) / HEAD_SIZE + epsilon)[:, None]
    values = values * own.to(tl.float32) * tl.where(heads < HEADS, query_gain, 1.0)
    tl.store(out + (row * (HEADS + 2 * KEY_HEADS) + heads) * HEAD_SIZE + columns, values.to(out.dtype.element_ty))


@triton.jit
def activated(gate, GELU: tl.constexpr):
    """Return SiLU of float32 values, or GELU's tanh approximation, which is also x times a sigmoid."""
    slope = 1.5957691216057308 * (1.0 + 0.044715 * gate * gate) if GELU else 1.0
    return tl.fdiv(gate, 1.0 + tl.exp(-gate * slope))


@triton.jit
def gated_kernel(
    gate_up, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, SM90: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(SM90)
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask=columns < WIDTH, other=0.0)
    values = (activated(gate, GELU).to(up.dtype).to(tl.float32) * up.to(tl.float32)).to(up.dtype)
    _store_row(values, out, scales, row, columns, WIDTH, scales is not None)


@triton.jit
def quantize_kernel(inputs, out, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SM90: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    await_inputs(SM90)
    values = tl.load(inputs + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    _store_row(values, out, scales, row, columns, WIDTH, True)
