"""Triton kernels that write keys and values to their slots, and attend to them page by page.

Lengths and offsets come from tensors, so one captured graph serves any mix of sequences.

A span's keys are read in steps, and step i belongs to lane `i % LANES`. Each lane has a softmax of its own, and the
lanes are then merged in order. A small pass gives each lane its own program, to fill the GPU, and a large one runs them
in turn. The arithmetic is the same, so a row's result does not depend on the batch.
"""

import triton
import triton.language as tl

from .triton_overlap import await_inputs

_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that a row without keys in a lane gives no NaN.


@triton.jit
def _normed(values, factor, gain):
    """Apply the RMS norm's factor and weight, rounding at the same points as the PyTorch path."""
    weight = tl.load(gain)
    return ((values * factor).to(weight.dtype).to(tl.float32) * weight.to(tl.float32)).to(weight.dtype).to(tl.float32)


@triton.jit
def _rotate(source, target, cosine, sine, norms, which, epsilon, HEAD_SIZE: tl.constexpr, HALF: tl.constexpr):
    """Apply RoPE to the heads at `source`, [heads, 1] pointers. Row `which` of `norms` is their norm weight."""
    half, whole = tl.arange(0, HALF)[None, :], tl.arange(0, HEAD_SIZE)[None, :]
    first, second = tl.load(source + half).to(tl.float32), tl.load(source + HALF + half).to(tl.float32)
    if norms is not None or 2 * HALF < HEAD_SIZE:
        head = tl.load(source + whole).to(tl.float32)
        if norms is not None:
            gain = norms + which * HEAD_SIZE
            factor = tl.rsqrt(tl.sum(head * head, axis=1) / HEAD_SIZE + epsilon)[:, None]
            first, second = _normed(first, factor, gain + half), _normed(second, factor, gain + HALF + half)
            head = _normed(head, factor, gain + whole)
        if 2 * HALF < HEAD_SIZE:
            tl.store(target + whole, head.to(target.dtype.element_ty), mask=whole >= 2 * HALF)
    tl.store(target + half, (first * cosine - second * sine).to(target.dtype.element_ty))
    tl.store(target + HALF + half, (second * cosine + first * sine).to(target.dtype.element_ty))


@triton.jit(do_not_specialize=["scratch_slots", "layer_shift", "slots_per_head"])
def rotate_and_store_kernel(
    qkv,
    table,
    positions,
    slots,
    queries,
    keys,
    values,
    scratch_slots,
    layer_shift,
    slots_per_head,
    norms,
    epsilon,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    SM90: tl.constexpr,
):
    HALF: tl.constexpr = ROTARY_SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    first_head = tl.program_id(1) * HEADS_AT_ONCE
    heads = (first_head + tl.arange(0, HEADS_AT_ONCE))[:, None]
    whole = tl.arange(0, HEAD_SIZE)[None, :]
    angles = table + tl.load(positions + row) * ROTARY_SIZE + tl.arange(0, HALF)[None, :]
    cosine, sine = tl.load(angles), tl.load(angles + HALF)
    slot = tl.load(slots + row)
    key_heads = heads % HEADS
    place = key_heads.to(tl.int64) * slots_per_head + tl.where(slot < scratch_slots, slot, slot + layer_shift)
    own = qkv + row * (HEADS + 2 * KEY_HEADS) * HEAD_SIZE
    query, query_out = own + heads * HEAD_SIZE, queries + (row * HEADS + heads) * HEAD_SIZE
    key, key_out = own + (HEADS + key_heads) * HEAD_SIZE, keys + place * HEAD_SIZE
    await_inputs(SM90)
    if HEADS == KEY_HEADS:
        value = tl.load(key + KEY_HEADS * HEAD_SIZE + whole)
        _rotate(query, query_out, cosine, sine, norms, 0, epsilon, HEAD_SIZE, HALF)
        _rotate(key, key_out, cosine, sine, norms, 1, epsilon, HEAD_SIZE, HALF)
        tl.store(values + place * HEAD_SIZE + whole, value)
    elif first_head < HEADS:
        _rotate(query, query_out, cosine, sine, norms, 0, epsilon, HEAD_SIZE, HALF)
    else:
        value = tl.load(key + KEY_HEADS * HEAD_SIZE + whole)
        _rotate(key, key_out, cosine, sine, norms, 1, epsilon, HEAD_SIZE, HALF)
        tl.store(values + place * HEAD_SIZE + whole, value)


@triton.jit
def _softmax_step(scores, value, peak, total, mixed, scale):
    """One step of the online softmax, in base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    rescale = tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * rescale[:, None], input_precision="ieee")
    return new_peak, total * rescale + tl.sum(weights, axis=1), mixed


@triton.jit
def _merge(peak, total, mixed, lane_peak, lane_total, lane_mixed):
    """Merge one more lane into the softmax of the lanes before it."""
    new_peak = tl.maximum(peak, lane_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(lane_peak - new_peak)
    return new_peak, tl.fma(total, old, lane_total * new), tl.fma(mixed, old[:, None], lane_mixed * new[:, None])


@triton.jit
def _no_keys(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.full([ROWS], _NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _first_slot(pages, start, keys, PAGE_SIZE: tl.constexpr):
    """Return the slot of the key at position `start`. The keys of one step never cross a page."""
    return tl.load(pages + start // PAGE_SIZE, mask=start < keys, other=0) + start % PAGE_SIZE


@triton.jit(
    do_not_specialize=["scratch_slots", "layer_shift", "slots_per_head"],
    do_not_specialize_on_alignment=["key_limits", "key_starts"],
)
def attend_kernel(
    queries,
    keys,
    values,
    out,
    lane_sums,
    tiles,
    page_table,
    scratch_slots,
    layer_shift,
    slots_per_head,
    scale,
    key_limits,
    key_starts,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS_AT_ONCE: tl.constexpr,
    LANES: tl.constexpr,
    SM90: tl.constexpr,
):
    """The query heads that share a key head are rows of one product, so a short block reads its keys only once.

    A tile then has up to `GROUP * TILE_ROWS` such rows, and a program takes one part of `TILE_ROWS`. It computes
    `COLUMNS` of a head's outputs. With `lane_sums` it runs one lane, and leaves the rest to `merge_lanes_kernel`.
    """
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    IN_TURN: tl.constexpr = lane_sums is None and LANES > 1
    key_head, lane = tl.program_id(1) % KEY_HEADS, tl.program_id(2)
    whole, key_rows = tl.arange(0, HEAD_SIZE)[None, :], tl.arange(0, KEYS_AT_ONCE)
    columns = tl.arange(0, COLUMNS)[None, :]
    if COLUMNS < HEAD_SIZE:
        columns += tl.program_id(1) // KEY_HEADS * COLUMNS
    tile_count = tl.load(tiles)
    # The grid is fixed when a graph is captured, and the number of tiles is not.
    for item in range(tl.program_id(0), tile_count * GROUP, tl.num_programs(0)):
        entry, part = tiles + 4 * (item % tile_count + 1), item // tile_count
        first_row, row_count = tl.load(entry).to(tl.int64), tl.load(entry + 1)
        pages, seen_by_any = page_table + tl.load(entry + 2), tl.load(entry + 3)
        if GROUP == 1 or part * TILE_ROWS < row_count * GROUP:
            place = key_head.to(tl.int64) * slots_per_head + tl.where(tl.load(pages) < scratch_slots, 0, layer_shift)
            own_keys, own_values = keys + place * HEAD_SIZE, values + place * HEAD_SIZE
            await_inputs(SM90)
            stacked = part * TILE_ROWS + tl.arange(0, TILE_ROWS)
            rows, present = first_row + stacked // GROUP, stacked // GROUP < row_count
            heads = rows * HEADS + key_head * GROUP + stacked % GROUP
            query = tl.load(queries + heads[:, None] * HEAD_SIZE + whole, mask=present[:, None], other=0.0)
            seen_by_all, limits = seen_by_any, tl.full([TILE_ROWS], 0, tl.int32) + seen_by_any
            if key_limits is not None:
                limits = tl.minimum(tl.load(key_limits + rows, mask=present, other=seen_by_any), seen_by_any)
                seen_by_all, seen_by_any = tl.min(limits, axis=0), tl.max(tl.where(present, limits, 0), axis=0)
            step, steps = lane, tl.cdiv(seen_by_any, KEYS_AT_ONCE)
            if key_starts is not None:  # Only with one lane.
                starts = tl.load(key_starts + rows, mask=present, other=0)
                step = tl.min(tl.where(present, starts, seen_by_any), axis=0) // KEYS_AT_ONCE
                latest_start = tl.max(starts, axis=0)

            peak, total, mixed = _no_keys(TILE_ROWS, COLUMNS)
            merged_peak, merged_total, merged = _no_keys(TILE_ROWS, COLUMNS)
            slot = _first_slot(pages, step * KEYS_AT_ONCE, seen_by_any, PAGE_SIZE)
            for _step in range(steps if IN_TURN else tl.cdiv(steps - step, LANES)):
                start, source, ends_lane = step * KEYS_AT_ONCE, slot.to(tl.int64) * HEAD_SIZE, step + LANES >= steps
                step = tl.where(ends_lane, step % LANES + 1, step + LANES) if IN_TURN else step + LANES
                slot = _first_slot(pages, step * KEYS_AT_ONCE, seen_by_any, PAGE_SIZE)  # Read a step before its keys.
                offsets, is_written = key_rows[:, None] * HEAD_SIZE, key_rows[:, None] < seen_by_any - start
                key = tl.load(own_keys + source + (offsets + whole), mask=is_written, other=0.0)
                value = tl.load(own_values + source + (offsets + columns), mask=is_written, other=0.0)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee")
                if start + KEYS_AT_ONCE > seen_by_all:
                    scores = tl.where(key_rows[None, :] < (limits - start)[:, None], scores, float("-inf"))
                if key_starts is not None:  # noqa: SIM102  # An old Triton evaluates both sides of an `and`.
                    if start < latest_start:
                        scores = tl.where(key_rows[None, :] >= (starts - start)[:, None], scores, float("-inf"))
                # A lane is merged when the next begins. By then its last product has finished, so none has to wait.
                if IN_TURN and (start > 0) & (start < LANES * KEYS_AT_ONCE):
                    merged_peak, merged_total, merged = _merge(merged_peak, merged_total, merged, peak, total, mixed)
                    peak = tl.full([TILE_ROWS], _NO_PEAK, tl.float32)  # This scales the old sums to nothing.
                peak, total, mixed = _softmax_step(scores, value, peak, total, mixed, scale)
            if IN_TURN:
                peak, total, mixed = _merge(merged_peak, merged_total, merged, peak, total, mixed)
            if lane_sums is None:
                result = (mixed * (1 / total)[:, None]).to(out.dtype.element_ty)
                tl.store(out + heads[:, None] * HEAD_SIZE + columns, result, mask=present[:, None])
            else:
                own = heads * LANES + lane
                tl.store(out + own[:, None] * HEAD_SIZE + columns, mixed, mask=present[:, None])
                tl.store(lane_sums + 2 * own, peak, mask=present)
                tl.store(lane_sums + 2 * own + 1, total, mask=present)
    await_inputs(SM90)


@triton.jit
def merge_lanes_kernel(
    lanes, lane_sums, out, HEADS_AT_ONCE: tl.constexpr, HEAD_SIZE: tl.constexpr, LANES: tl.constexpr, SM90: tl.constexpr
):
    heads, columns = tl.program_id(0) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE), tl.arange(0, HEAD_SIZE)[None, :]
    peak, total, mixed = _no_keys(HEADS_AT_ONCE, HEAD_SIZE)
    await_inputs(SM90)
    for lane in tl.static_range(LANES):
        own = heads * LANES + lane
        lane_peak, lane_total = tl.load(lane_sums + 2 * own), tl.load(lane_sums + 2 * own + 1)
        lane_mixed = tl.load(lanes + own[:, None] * HEAD_SIZE + columns)
        peak, total, mixed = _merge(peak, total, mixed, lane_peak, lane_total, lane_mixed)
    tl.store(out + heads[:, None] * HEAD_SIZE + columns, (mixed * (1 / total)[:, None]).to(out.dtype.element_ty))
