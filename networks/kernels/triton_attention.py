"""Triton kernels that write keys and values to their slots, and attend to them page by page.

Lengths and offsets come from tensors, so one captured graph serves any mix of sequences.
"""

import triton
import triton.language as tl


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
def _first_slot(pages, start, PAGE_SIZE: tl.constexpr):
    """Return the slot of the key at position `start`. The keys of one step never cross a page."""
    return tl.load(pages + start // PAGE_SIZE) + start % PAGE_SIZE


@triton.jit
def _masked_keys(query, keys, values, slot, count, KEYS_AT_ONCE: tl.constexpr):
    """Return the scores and values of the keys from `slot` on. Only `count` slots are read."""
    key_rows = tl.arange(0, KEYS_AT_ONCE)[:, None]
    offsets = key_rows * query.shape[1] + tl.arange(0, query.shape[1])[None, :]
    key = tl.load(keys + slot * query.shape[1] + offsets, mask=key_rows < count, other=0.0)
    value = tl.load(values + slot * query.shape[1] + offsets, mask=key_rows < count, other=0.0)
    return tl.dot(query, tl.trans(key), input_precision="ieee"), value


@triton.jit(
    do_not_specialize=["scratch_slots", "layer_shift", "slots_per_head"], do_not_specialize_on_alignment=["key_limits"]
)
def attend_kernel(
    queries,
    keys,
    values,
    out,
    tiles,
    page_table,
    scratch_slots,
    layer_shift,
    slots_per_head,
    scale,
    key_limits,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS_AT_ONCE: tl.constexpr,
):
    """The query heads that share a key head are rows of one product, so a short block reads its keys only once.

    A tile then has up to `GROUP * TILE_ROWS` such rows, and a program takes one part of `TILE_ROWS`.
    """
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    key_head, part = tl.program_id(1) % KEY_HEADS, tl.program_id(1) // KEY_HEADS
    stacked, columns = part * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.arange(0, HEAD_SIZE)
    rows = stacked // GROUP
    offsets = ((rows * HEADS + key_head * GROUP + stacked % GROUP) * HEAD_SIZE)[:, None] + columns[None, :]
    key_rows = tl.arange(0, KEYS_AT_ONCE)
    key_offsets = key_rows[:, None] * HEAD_SIZE + columns[None, :]
    # The grid is fixed when a graph is captured, and the number of tiles is not.
    for tile in range(tl.program_id(0), tl.load(tiles), tl.num_programs(0)):
        entry = tiles + 4 * (tile + 1)
        first_row, row_count = tl.load(entry).to(tl.int64), tl.load(entry + 1)
        pages, slot_count = page_table + tl.load(entry + 2), tl.load(entry + 3)
        if GROUP == 1 or part * TILE_ROWS < row_count * GROUP:
            place = key_head.to(tl.int64) * slots_per_head + tl.where(tl.load(pages) < scratch_slots, 0, layer_shift)
            own_keys, own_values = keys + place * HEAD_SIZE, values + place * HEAD_SIZE
            first, present = first_row * (HEADS * HEAD_SIZE), rows < row_count
            query = tl.load(queries + first + offsets, mask=present[:, None], other=0.0)
            if key_limits is None:
                seen_by_all = slot_count
            else:
                limits = tl.minimum(tl.load(key_limits + first_row + rows, mask=present, other=slot_count), slot_count)
                seen_by_all, seen_by_any = tl.min(limits, axis=0), tl.max(tl.where(present, limits, 0), axis=0)

            peak = tl.full([TILE_ROWS], float("-inf"), tl.float32)
            total = tl.zeros([TILE_ROWS], tl.float32)
            mixed = tl.zeros([TILE_ROWS, HEAD_SIZE], tl.float32)
            whole = seen_by_all // KEYS_AT_ONCE * KEYS_AT_ONCE
            for start in range(0, whole, KEYS_AT_ONCE):
                source = _first_slot(pages, start, PAGE_SIZE)
                key = tl.load(own_keys + source * HEAD_SIZE + key_offsets)
                value = tl.load(own_values + source * HEAD_SIZE + key_offsets)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee")
                peak, total, mixed = _softmax_step(scores, value, peak, total, mixed, scale)
            if key_limits is not None:
                for start in tl.range(whole, seen_by_any, KEYS_AT_ONCE, num_stages=1):
                    slot = _first_slot(pages, start, PAGE_SIZE)
                    scores, value = _masked_keys(query, own_keys, own_values, slot, seen_by_any - start, KEYS_AT_ONCE)
                    scores = tl.where(start + key_rows[None, :] < limits[:, None], scores, float("-inf"))
                    peak, total, mixed = _softmax_step(scores, value, peak, total, mixed, scale)
            elif whole < slot_count:
                slot = _first_slot(pages, whole, PAGE_SIZE)
                scores, value = _masked_keys(query, own_keys, own_values, slot, slot_count - whole, KEYS_AT_ONCE)
                scores = tl.where(whole + key_rows[None, :] < slot_count, scores, float("-inf"))
                peak, total, mixed = _softmax_step(scores, value, peak, total, mixed, scale)
            tl.store(out + first + offsets, (mixed / total[:, None]).to(out.dtype.element_ty), mask=present[:, None])
