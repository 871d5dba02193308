"""Triton kernels for the logits of a denoising step, of which every row is sampled and feeds the next step."""

import triton
import triton.language as tl

from .triton_choose import gumbel_noise


@triton.jit
def cap_kernel(logits, out, cap, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own = tl.program_id(1).to(tl.int64) * VOCABULARY + columns
    ratio = tl.load(logits + own, mask=columns < VOCABULARY).to(tl.float32) / cap
    square = ratio * ratio
    near_zero = ratio * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))  # The other form cancels here.
    tanh = tl.where(square < 0.04, near_zero, 1 - 2 / (tl.exp(2 * ratio) + 1))
    tl.store(out + own, cap * tanh, mask=columns < VOCABULARY)


@triton.jit
def draw_tempered_kernel(logits, temperatures, keys, out, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    row_logits, sharpness = logits + row * VOCABULARY, 1 / tl.load(temperatures + row)
    key, peaks = tl.load(keys + row).to(tl.uint32, bitcast=True), tl.full([BLOCK], float("-inf"), tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        columns = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(row_logits + columns, mask=columns < VOCABULARY, other=float("-inf")))
    peak = tl.max(peaks, axis=0)

    best, best_token = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    plain, mass, weighted = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCABULARY, BLOCK, num_stages=3):
        columns = start + tl.arange(0, BLOCK)
        below = tl.load(row_logits + columns, mask=columns < VOCABULARY, other=float("-inf")) - peak
        tempered = tl.maximum(below * sharpness, -1e30)
        ranked = tempered + gumbel_noise(key, columns)
        best, best_token = tl.maximum(best, ranked), tl.where(ranked > best, columns, best_token)
        plain, mass = plain + tl.exp(below), mass + tl.exp(tempered)
        weighted += tl.exp(tempered) * tempered
    token = tl.min(tl.where(best == tl.max(best, axis=0), best_token, VOCABULARY), axis=0)
    token, total = tl.minimum(token, VOCABULARY - 1), tl.sum(mass, axis=0)
    out += 5 * row
    tl.store(out, token.to(tl.float32))
    tl.store(out + 1, tl.load(row_logits + token) - peak - tl.log(tl.sum(plain, axis=0)))
    tl.store(out + 2, tl.log(total) - tl.sum(weighted, axis=0) / total)
    tl.store(out + 3, peak)
    tl.store(out + 4, total)


@triton.jit
def tempered_softmax_kernel(logits, temperatures, drawn, out, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    below = tl.load(logits + row * VOCABULARY + columns, mask=columns < VOCABULARY) - tl.load(drawn + 5 * row + 3)
    probabilities = tl.exp(below * (1 / tl.load(temperatures + row))) * (1 / tl.load(drawn + 5 * row + 4))
    tl.store(out + row * VOCABULARY + columns, probabilities.to(out.dtype.element_ty), mask=columns < VOCABULARY)
