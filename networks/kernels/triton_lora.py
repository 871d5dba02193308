"""A `LoraByMode` in two launches: `A x` in pieces side by side, then their sum times B, added to the outputs in place.

The pieces depend only on the layer, and a row adds exact zeros for the adapters of other rows. So a row's result does
not depend on the batch. A tile of rows skips the adapters that none of its rows uses.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layers.linear import Scaled
from ..layers.lora_by_mode import RANK_STEP, SPLIT_WIDTH, LoraByMode
from .launch import Tile, overlapped
from .triton_overlap import await_inputs, prefetch_once

_ROWS, _MOST_COLUMNS, _MOST_RANKS = 32, 256, 64


def suits(adapter: LoraByMode) -> bool:
    """Return whether the kernels can run this adapter: it is no DoRA, and its sizes fill whole tiles."""
    return adapter.row_scales is None and math.gcd(adapter.down.shape[2], _columns(adapter)) % RANK_STEP == 0


def add_update(inputs: Any, outputs: Tensor, adapter: LoraByMode, modes: Tensor) -> Tensor:
    rows, scales = inputs if isinstance(inputs, Scaled) else (inputs.contiguous(), None)
    (parts, ranks, width), at_once = adapter.down.shape, math.gcd(adapter.rank_step, _MOST_RANKS)
    splits, row_tiles, columns = triton.cdiv(width, SPLIT_WIDTH), triton.cdiv(len(rows), _ROWS), _columns(adapter)
    pieces, outputs = outputs.new_empty(len(rows), splits, parts, ranks, dtype=torch.float32), outputs.contiguous()
    shared = {"RANKS": ranks, "PARTS": parts, "SPLITS": splits}
    lora_down_kernel[row_tiles, splits, parts * ranks // at_once](
        *(rows, scales, adapter.down, modes, adapter.selectors, pieces, len(rows)),
        WIDTH=width,
        SPLIT_WIDTH=SPLIT_WIDTH,
        **shared,
        **Tile(_ROWS, at_once, 128, 4, 5).launch(adapter.down[0]),
    )
    lora_up_kernel[row_tiles, len(adapter.up) // columns](
        *(pieces, adapter.up, modes, adapter.selectors, outputs, len(rows)),
        ENDS=tuple(each.stop for each in adapter.part_rows),
        ROWS=_ROWS,
        COLUMNS=columns,
        DEPTH=at_once,
        **shared,
        num_warps=8,
        num_stages=1,
        **overlapped(outputs.device),
    )
    return outputs


def _columns(adapter: LoraByMode) -> int:
    """Return the width of an output tile, which never spans two parts."""
    return math.gcd(_MOST_COLUMNS, *(each.stop for each in adapter.part_rows))


@triton.jit
def _selected(own_modes, selectors, rank):
    return (own_modes & tl.load(selectors + 2 * rank)) == tl.load(selectors + 2 * rank + 1)


@triton.jit(do_not_specialize=["row_count"])
def lora_down_kernel(
    inputs,
    scales,
    down,
    modes,
    selectors,
    pieces,
    row_count,
    WIDTH: tl.constexpr,
    SPLIT_WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SM90: tl.constexpr,
):
    """Write one piece of `A x` for `COLUMNS` ranks of one part. `pieces` is [rows, splits, parts, ranks]."""
    rows, split, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2) * COLUMNS
    read_rows = tl.minimum(rows, row_count - 1).to(tl.int64)
    if RANKS == COLUMNS:
        own_down = down + (first + tl.arange(0, COLUMNS)).to(tl.int64)[:, None] * WIDTH + split * SPLIT_WIDTH
        prefetch_once(own_down, tl.minimum(WIDTH - split * SPLIT_WIDTH, SPLIT_WIDTH), 8, SM90)
    await_inputs(SM90)
    is_used = True  # With one adapter, waiting for the modes would cost more than skipping saves.
    if RANKS > COLUMNS:
        is_used = tl.max(_selected(tl.load(modes + read_rows), selectors, first % RANKS).to(tl.int32)) > 0
    if is_used:
        columns, depths = first + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        left = inputs + read_rows[:, None] * WIDTH + depths[None, :]
        right = down + columns.to(tl.int64)[None, :] * WIDTH + depths[:, None]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(split * SPLIT_WIDTH, tl.minimum((split + 1) * SPLIT_WIDTH, WIDTH), DEPTH):
            values, weights = tl.load(left + start), tl.load(right + start)
            if scales is not None:  # Before Hopper, no instruction turns FP8 into bfloat16 directly.
                values = values.to(tl.float32)
            total = tl.dot(values.to(weights.dtype), weights, total, input_precision="ieee")
        if scales is not None:
            total *= tl.load(scales + read_rows)[:, None]
        own = pieces + ((read_rows * SPLITS + split) * PARTS * RANKS)[:, None] + columns[None, :]
        tl.store(own, total, mask=(rows < row_count)[:, None])


@triton.jit(do_not_specialize=["row_count"])
def lora_up_kernel(
    pieces,
    up,
    modes,
    selectors,
    outputs,
    row_count,
    ENDS: tl.constexpr,
    RANKS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SM90: tl.constexpr,
):
    """Add the update to one output tile. `ENDS` has the last output of each part, plus one."""
    rows, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    read_rows, columns = tl.minimum(rows, row_count - 1).to(tl.int64), first + tl.arange(0, COLUMNS)
    part = 0
    for index in tl.static_range(PARTS):
        part += (first >= ENDS[index]).to(tl.int32)
    own = outputs + read_rows[:, None] * ENDS[PARTS - 1] + columns[None, :]
    if RANKS == DEPTH:
        prefetch_once(up + first.to(tl.int64) * RANKS, COLUMNS * RANKS, (COLUMNS * RANKS + 63) // 64, SM90)
    await_inputs(SM90)
    base, own_modes = tl.load(own), tl.load(modes + read_rows)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, RANKS, DEPTH):
        selected, is_used = _selected(own_modes, selectors, start), True
        if RANKS > DEPTH:
            is_used = tl.max(selected.to(tl.int32)) > 0
        if is_used:
            ranks = start + tl.arange(0, DEPTH)
            weights = tl.load(up + columns.to(tl.int64)[None, :] * RANKS + ranks[:, None])
            first_piece = pieces + ((read_rows * SPLITS * PARTS + part) * RANKS)[:, None] + ranks[None, :]
            narrow = tl.zeros([ROWS, DEPTH], tl.float32)
            for split in tl.static_range(SPLITS):
                narrow += tl.load(first_piece + split * PARTS * RANKS)
            narrow = tl.where(selected[:, None], narrow, 0.0)
            total = tl.dot(narrow.to(weights.dtype), weights, total, input_precision="ieee")
    tl.store(own, (base.to(tl.float32) + total).to(base.dtype), mask=(rows < row_count)[:, None])
