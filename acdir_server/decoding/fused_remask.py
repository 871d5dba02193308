"""`remask.answer` as one Triton kernel instead of about sixty, for checks captured in CUDA graphs."""

import triton
import triton.language as tl
from torch import Tensor

from acdir_server.decoding.remask import ANSWER_SIZE, RULED_OUT, Controls
from acdir_server.networks.critic.inputs import Verdict

_RULED_OUT, _ANSWER_SIZE = tl.constexpr(RULED_OUT), tl.constexpr(ANSWER_SIZE)


def fused_answer(verdict: Verdict, allowed: Tensor, distance: Tensor, controls: Controls) -> Tensor:
    sequences, width = allowed.shape
    out = distance.new_empty(sequences, ANSWER_SIZE)
    tensors = (
        *(verdict.token_scores, verdict.count_logits, verdict.window_logits, allowed, distance),
        *(controls.window, controls.room, controls.joint),
        *(controls.count_bias, controls.count_noise, controls.window_noise, controls.token_noise),
    )
    _answer_kernel[(sequences,)](*(each.contiguous() for each in tensors), out, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _log_sum_exp(values):
    peak = tl.max(values, axis=0)
    return peak + tl.log(tl.sum(tl.exp(values - peak), axis=0))


@triton.jit
def _log_softmax(values):
    values -= tl.max(values, axis=0)
    return values - tl.log(tl.sum(tl.exp(values), axis=0))


@triton.jit
def _at(values, places, place):
    return tl.sum(tl.where(places == place, values, 0.0), axis=0)


@triton.jit
def _load(rows, places, SIZE: tl.constexpr, beyond):
    """Load this program's row."""
    return tl.load(rows + tl.program_id(0) * SIZE + places, mask=places < SIZE, other=beyond)


@triton.jit
def _best(values):
    """Return the argmax with NaN treated as -inf, because threads would disagree on the argmax of NaN."""
    return tl.argmax(tl.where(values == values, values, float("-inf")), axis=0)


@triton.jit
def _answer_kernel(
    token_scores,
    count_logits,
    window_logits,
    allowed,
    distance,
    windows,
    room,
    joint,
    count_bias,
    count_noise,
    window_noise,
    token_noise,
    out,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sequence, tokens, heads = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 4)  # Three counts, three windows.
    forced, by_window = tl.load(windows + sequence), _load(window_logits, heads, 3, float("-inf"))
    chosen_window = _best(by_window + _load(window_noise, heads, 3, 0.0))
    window_logprob = _at(_log_softmax(by_window), heads, chosen_window) * (forced == 0).to(tl.float32)
    window = tl.where(forced == 0, chosen_window + 1, forced).to(tl.float32)
    is_candidate = (_load(allowed, tokens, WIDTH, 0) != 0) & (_load(distance, tokens, WIDTH, 0.0) < window)
    candidates = tl.sum(is_candidate.to(tl.int32), axis=0)

    scores = _load(token_scores, tokens, WIDTH, 0.0)
    logprobs = _log_softmax(tl.where(is_candidate, scores, _RULED_OUT))
    ranked = logprobs + _load(token_noise, tokens, WIDTH, float("-inf"))
    first = _best(ranked)
    second = _best(tl.where(tokens == first, float("-inf"), ranked))
    single = _at(logprobs, tokens, first)
    not_first = _log_sum_exp(tl.where(tokens == first, _RULED_OUT, logprobs))
    not_second = _log_sum_exp(tl.where(tokens == second, _RULED_OUT, logprobs))
    either_order = tl.log(1 + tl.exp(-tl.abs(not_first - not_second))) - tl.minimum(not_first, not_second)
    pair = single + _at(logprobs, tokens, second) + either_order
    set_logprobs = tl.where(heads == 1, single, tl.where(heads == 2, pair, 0.0))

    by_count = _load(count_logits, heads, 3, 0.0) + _load(count_bias, heads, 3, 0.0)
    possible = heads <= tl.minimum(candidates, tl.load(room + sequence))
    count_logprobs = _log_softmax(tl.where(possible, by_count, float("-inf")))
    count = _best(count_logprobs + _load(count_noise, heads, 3, 0.0) + tl.load(joint + sequence) * set_logprobs)

    out += sequence * _ANSWER_SIZE
    tl.store(out, count.to(tl.float32))
    tl.store(out + 1, candidates.to(tl.float32))
    tl.store(out + 2, _at(count_logprobs + set_logprobs, heads, count) + window_logprob)
    tl.store(out + 3, first.to(tl.float32))
    tl.store(out + 4, second.to(tl.float32))
    tl.store(out + 5, _at(scores, tokens, first))
    tl.store(out + 6, _at(scores, tokens, second))
