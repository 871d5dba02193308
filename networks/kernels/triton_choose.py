"""Triton kernels that choose tokens. They neither sort the logits nor store a softmax."""

import triton
import triton.language as tl


@triton.jit
def _hash(bits):
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def gumbel_noise(key, columns):
    bits = _hash(_hash(columns.to(tl.uint32)) ^ key)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)))


@triton.jit
def _logit_or_minus_inf(row_logits, token):
    return tl.load(row_logits + token, mask=token >= 0, other=float("-inf")).to(tl.float32)


@triton.jit
def _is_among(tokens, a, b, c, d):
    return (tokens == a) | (tokens == b) | (tokens == c) | (tokens == d)


@triton.jit(do_not_specialize=["mask_id", "end_a", "end_b", "end_c", "end_d"])
def choose_kernel(
    logits,
    temperatures,
    keys,
    floors,
    ends_last,
    current_tokens,
    out,
    mask_id,
    end_a,
    end_b,
    end_c,
    end_d,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Sample and compute confidence in one read. Each lane keeps its own argmax and softmax sum until the row ends.

    An end id of -1 is unused.
    """
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * VOCABULARY
    temperature, floor = tl.load(temperatures + row), tl.load(floors + row)
    key = tl.load(keys + row).to(tl.uint32, bitcast=True)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_token = tl.zeros([BLOCK], tl.int32)
    peak = tl.full([BLOCK], -3e38, tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, num_stages=3):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row_logits + columns, mask=columns < VOCABULARY, other=float("-inf")).to(tl.float32)
        ranked = values
        if temperature > 0:
            ranked = tl.where(values < floor, float("-inf"), values + temperature * gumbel_noise(key, columns))
        better = (ranked > best) & (columns != mask_id)
        best = tl.where(better, ranked, best)
        best_token = tl.where(better, columns, best_token)
        ordinary = tl.where(_is_among(columns, end_a, end_b, end_c, end_d), float("-inf"), values)
        ratio = tl.exp(-tl.abs(ordinary - peak))
        mass = tl.where(ordinary > peak, mass * ratio + 1.0, mass + ratio)
        peak = tl.maximum(peak, ordinary)

    token = tl.min(tl.where(best == tl.max(best, axis=0), best_token, VOCABULARY - 1), axis=0)
    chosen = tl.load(row_logits + token).to(tl.float32)
    current = tl.load(row_logits + tl.load(current_tokens + row)).to(tl.float32)
    ordinary_peak = tl.max(peak, axis=0)
    ordinary_mass = tl.sum(mass * tl.exp(peak - ordinary_peak), axis=0)
    a, b = _logit_or_minus_inf(row_logits, end_a), _logit_or_minus_inf(row_logits, end_b)
    c, d = _logit_or_minus_inf(row_logits, end_c), _logit_or_minus_inf(row_logits, end_d)
    top = tl.maximum(ordinary_peak, tl.maximum(tl.maximum(a, b), tl.maximum(c, d)))
    all_mass = ordinary_mass * tl.exp(ordinary_peak - top) + tl.exp(a - top) + tl.exp(b - top)
    log_mass = tl.log(all_mass + tl.exp(c - top) + tl.exp(d - top))
    logprob = chosen - top - log_mass
    is_end = _is_among(token, end_a, end_b, end_c, end_d)
    among_ordinary = tl.where(is_end, 0.0, tl.exp(chosen - ordinary_peak) / ordinary_mass)
    tl.store(out + 4 * row, token.to(tl.float32))
    tl.store(out + 4 * row + 1, tl.where(tl.load(ends_last + row) != 0, among_ordinary, tl.exp(logprob)))
    tl.store(out + 4 * row + 2, logprob)
    tl.store(out + 4 * row + 3, tl.exp(current - top - log_mass))


@triton.jit
def restrict_kernel(logits, places, allowed, WORDS: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    place = tl.load(places + row)
    if place != 0:
        for start in tl.range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            words = tl.load(allowed + place * WORDS + columns // 32, mask=columns < VOCABULARY, other=-1)
            ruled_out = ((words >> (columns % 32)) & 1) == 0
            tl.store(logits + row * VOCABULARY + columns, float("-inf"), mask=ruled_out & (columns < VOCABULARY))


@triton.jit
def _kept(values, floor):
    values = values.to(tl.float32)
    return tl.where(values < floor, float("-inf"), values)


@triton.jit(do_not_specialize=["mask_id"])
def distribution_kernel(
    logits, temperatures, floors, chosen, current, out, mask_id, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    """The first read finds the two likeliest tokens, and the second sums the softmax and its entropy."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * VOCABULARY
    temperature, floor = tl.load(temperatures + row), tl.load(floors + row)
    sharpness = 1 / tl.where(temperature > 0, tl.maximum(temperature, 1e-6), 1.0)
    best, second = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], float("-inf"), tl.float32)
    best_token, second_token = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=2):
        columns = start + tl.arange(0, BLOCK)
        values = _kept(_samplable(row_logits, start, mask_id, VOCABULARY, BLOCK), floor)
        second_token = tl.where(values > best, best_token, tl.where(values > second, columns, second_token))
        second = tl.maximum(second, tl.minimum(best, values))
        best_token = tl.where(values > best, columns, best_token)
        best = tl.maximum(best, values)
    top = tl.max(best, axis=0)
    in_top_lane = best_token == tl.min(tl.where(best == top, best_token, VOCABULARY), axis=0)
    others, other_tokens = tl.where(in_top_lane, second, best), tl.where(in_top_lane, second_token, best_token)
    runner_up = tl.max(others, axis=0)
    runner_up_token = tl.min(tl.where(others == runner_up, other_tokens, VOCABULARY - 1), axis=0)

    peak = tl.maximum(top, _kept(tl.load(row_logits + mask_id, mask=mask_id >= 0, other=float("-inf")), floor))
    mass, weighted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=2):
        columns = start + tl.arange(0, BLOCK)
        values = _kept(tl.load(row_logits + columns, mask=columns < VOCABULARY, other=float("-inf")), floor)
        scaled = tl.maximum((values - peak) * sharpness, -1e30)
        mass += tl.exp(scaled)
        weighted += tl.exp(scaled) * scaled
    total = tl.sum(mass, axis=0)
    own = _kept(tl.load(row_logits + tl.load(chosen + row)), floor)
    asked = _kept(tl.load(row_logits + tl.load(current + row)), floor)
    out += 6 * row
    tl.store(out, tl.exp((own - peak) * sharpness) / total)
    tl.store(out + 1, tl.log(total) - tl.sum(weighted, axis=0) / total)
    tl.store(out + 2, tl.exp((top - peak) * sharpness) / total)
    tl.store(out + 3, runner_up_token.to(tl.float32))
    tl.store(out + 4, tl.exp((runner_up - peak) * sharpness) / total)
    tl.store(out + 5, (asked - peak) * sharpness - tl.log(total))


@triton.jit
def _samplable(row_logits, start, mask_id, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    columns = start + tl.arange(0, BLOCK)
    values = tl.load(row_logits + columns, mask=columns < VOCABULARY, other=float("-inf")).to(tl.float32)
    return tl.where(columns == mask_id, float("-inf"), values)


@triton.jit
def _mass_from(floor, row_logits, mask_id, peak, sharpness, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Return the softmax mass of the finite logits from `floor` up, or their count if `sharpness` is 0."""
    mass = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        values = _samplable(row_logits, start, mask_id, VOCABULARY, BLOCK)
        mass += tl.where((values >= floor) & (values > float("-inf")), tl.exp((values - peak) * sharpness), 0.0)
    return tl.sum(mass, axis=0)


@triton.jit
def _highest_floor(
    wanted, row_logits, mask_id, peak, sharpness, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr
):
    """Return the highest floor that keeps `wanted` mass, by binary search over the float's bits."""
    rank, floor = tl.zeros([], tl.uint32), tl.full([], float("-inf"), tl.float32)
    sign = tl.full([], 0x80000000, tl.uint32)
    for bit in range(BITS):
        trial = rank | (sign >> bit)
        # Negative floats are ordered in reverse of their bits.
        as_bits = tl.where(trial >= sign, trial ^ sign, (trial ^ 0xFFFFFFFF) >> (32 - BITS) << (32 - BITS))
        trial_floor = as_bits.to(tl.uint32).to(tl.float32, bitcast=True)
        enough = _mass_from(trial_floor, row_logits, mask_id, peak, sharpness, VOCABULARY, BLOCK) >= wanted
        rank, floor = tl.where(enough, trial, rank).to(tl.uint32), tl.where(enough, trial_floor, floor)
    return floor


@triton.jit(do_not_specialize=["mask_id"])
def sampling_floor_kernel(
    logits,
    temperatures,
    top_ks,
    top_ps,
    floors,
    mask_id,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
):
    """`BITS` is how many of a logit's first bits in float32 can differ from 0."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * VOCABULARY
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
    floor = tl.full([], float("-inf"), tl.float32)
    if (temperature > 0) & (top_k > 0):
        floor = _highest_floor(top_k.to(tl.float32), row_logits, mask_id, 0.0, 0.0, VOCABULARY, BLOCK, BITS)
    if (temperature > 0) & (top_p < 1):
        peaks = tl.full([BLOCK], float("-inf"), tl.float32)
        for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
            peaks = tl.maximum(peaks, _samplable(row_logits, start, mask_id, VOCABULARY, BLOCK))
        peak, sharpness = tl.max(peaks, axis=0), 1 / tl.maximum(temperature, 1e-6)
        # The likeliest token weighs 1, and is always kept.
        wanted = tl.maximum(top_p * _mass_from(floor, row_logits, mask_id, peak, sharpness, VOCABULARY, BLOCK), 0.5)
        floor = _highest_floor(wanted, row_logits, mask_id, peak, sharpness, VOCABULARY, BLOCK, BITS)
    tl.store(floors + row, floor)
