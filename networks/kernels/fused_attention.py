"""Launches the kernels of triton_attention.py."""

import math

import torch
import triton
from torch import Tensor

from ..card import PAGE_SIZE
from ..forward_batch import TILE_ROWS, AttentionLayout, ForwardBatch
from ..kv_cache import KVCache
from ..layers.attention import HeadNorm
from .launch import overlapped, pipeline_stages, shared_memory_bytes
from .triton_attention import attend_kernel, merge_lanes_kernel, rotate_and_store_kernel

LANES = 4
FEW_ROWS = 64  # Up to here, each lane gets programs of its own.
_COLUMNS = 128  # A larger head's outputs are split between two programs, for lack of registers.


def rotate_and_store(
    qkv: Tensor, table: Tensor, batch: ForwardBatch, slots: KVCache, layer: int, norm: HeadNorm | None
) -> Tensor:
    key_heads, slots_per_head, head_size = slots.keys.shape
    heads = qkv.shape[1] // head_size - 2 * key_heads
    queries = qkv.new_empty(len(qkv), heads * head_size)
    at_once = math.gcd(key_heads, 16)
    # With grouped heads, keys and values get programs of their own.
    rotate_and_store_kernel[len(qkv), (heads + key_heads * (heads > key_heads)) // at_once](
        *(qkv, table, batch.positions, batch.slots, queries, slots.keys, slots.values),
        *(slots.scratch, slots.shift(layer), slots_per_head, *(norm or (None, 0.0))),
        HEADS=heads,
        KEY_HEADS=key_heads,
        HEAD_SIZE=head_size,
        ROTARY_SIZE=table.shape[1],
        HEADS_AT_ONCE=at_once,
        **overlapped(qkv.device),
    )
    return queries


def attend(queries: Tensor, layout: AttentionLayout, slots: KVCache, layer: int) -> Tensor:
    key_heads, slots_per_head, head_size = slots.keys.shape
    rows, heads, out = len(queries), queries.shape[1] // head_size, torch.empty_like(queries)
    # A window's keys do not count from the sequence's start, so their lanes would depend on how a prompt is split.
    lanes = LANES if layout.key_starts is None and head_size <= _COLUMNS else 1
    is_split, columns = lanes > 1 and rows <= FEW_ROWS, min(head_size, max(_COLUMNS, head_size // 2))
    by_lane, sums = (
        (out.new_empty(rows, heads, lanes, size, dtype=torch.float32) for size in (head_size, 2))
        if is_split
        else (out, None)
    )
    programs = _programs(layout, rows, heads // key_heads, is_split)
    attend_kernel[programs, key_heads * head_size // columns, lanes if is_split else 1](
        *(queries, slots.keys, slots.values, by_lane, sums, layout.tiles, layout.page_table),
        *(slots.scratch, slots.shift(layer), slots_per_head, math.log2(math.e) / math.sqrt(head_size)),
        *(layout.key_limits, layout.key_starts, heads, key_heads, head_size, columns, TILE_ROWS, PAGE_SIZE),
        LANES=lanes,
        **_tuning(queries, head_size, is_split),
        **overlapped(out.device),
    )
    if is_split:
        at_once = math.gcd(heads, 8)
        merge_lanes_kernel[(rows * heads // at_once,)](
            by_lane, sums, out, at_once, head_size, lanes, **overlapped(out.device)
        )
    return out


def _programs(layout: AttentionLayout, rows: int, group: int, is_split: bool) -> int:
    """Return about as many programs as a key head has work. Blocks have 32 rows or more, or 4 if causal."""
    programs = max(triton.cdiv(rows * group, 32), len(layout.spans))
    if layout.key_limits is None:
        return programs
    return max(programs, min(triton.cdiv(rows, 4), 8 if is_split else 256))


def _tuning(queries: Tensor, head_size: int, is_split: bool) -> dict[str, int]:
    if queries.element_size() == 4:
        return {"KEYS_AT_ONCE": 32, "num_stages": 1}
    stages = pipeline_stages(queries.device, 4 if is_split else 3)  # A split pass has few programs, so more fit.
    if triton.__version__.startswith("3.2."):  # It cannot pipeline a loop with these branches.
        stages = 1
    keys = 64 if head_size <= 256 else 32 if shared_memory_bytes(queries.device) >= 200 * 1024 else 16
    return {"KEYS_AT_ONCE": keys, "num_warps": 4, "num_stages": stages}
