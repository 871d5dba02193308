"""`Critic.forward` for checks in CUDA graphs. Two Triton kernels replace about fifty small ones around the layers."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ..critic.inputs import COUNTS, WINDOWS, Verdict, VisibleSet
from ..critic.network import Critic


def fused_verdict(critic: Critic, seen: VisibleSet, allowed: Tensor) -> Verdict:
    (sequences, tokens), config = allowed.shape, critic.config
    block, size = triton.next_power_of_2, 1 + tokens
    from_hidden = critic.from_hidden(functional.layer_norm(seen.hidden.float(), seen.hidden.shape[-1:]).flatten(2))
    states = from_hidden.new_empty(sequences, size, config.width)
    bias = states.new_empty(sequences, config.heads, size, size + -size % 16)  # Attention needs aligned rows.
    by_token = (seen.present, seen.probability, seen.commit_probability, seen.agrees, seen.age, seen.distance)
    _inputs_kernel[(sequences, size)](
        *(from_hidden, *(each.contiguous() for each in by_token), seen.time),
        *(critic.from_scalars.weight, critic.from_scalars.bias, critic.from_time.weight, critic.from_time.bias),
        *(critic.frequencies, critic.summary, critic.roles, states, bias),
        *(tokens, bias.shape[-1], config.width, config.heads, config.time_embed_dim),
        *(block(size), block(config.width), block(config.time_embed_dim)),
    )
    for layer in critic.layers:
        states = layer(states, bias[..., :size])
    verdict = Verdict(*(states.new_empty(sequences, columns) for columns in (tokens, COUNTS, WINDOWS)))
    outputs = critic.heads(critic.norm(states))
    _verdict_kernel[(sequences,)](outputs, allowed.contiguous(), seen.distance, *verdict, tokens, block(tokens))
    return verdict


@triton.jit
def _log_odds(probability):
    probability = tl.minimum(tl.maximum(probability, 1e-6), 1 - 1e-6)
    return tl.log(probability / (1 - probability))


@triton.jit
def _inputs_kernel(
    from_hidden,
    present,
    probability,
    commit_probability,
    agrees,
    age,
    distance,
    time,
    scalar_weights,
    scalar_bias,
    time_weights,
    time_bias,
    frequencies,
    summary,
    roles,
    states,
    bias,
    TOKENS: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TIMES: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TIME_BLOCK: tl.constexpr,
):
    """Write one row of the first layer's input and of each head's attention bias. Place 0 is the summary token."""
    sequence, place = tl.program_id(0), tl.program_id(1)
    columns, times = tl.arange(0, WIDTH_BLOCK), tl.arange(0, TIME_BLOCK)
    inside, token = columns < WIDTH, sequence * TOKENS + tl.maximum(place - 1, 0)
    now, then, passes = tl.load(probability + token), tl.load(commit_probability + token), tl.load(age + token)
    weights = scalar_weights + columns * 8
    row = tl.load(scalar_bias + columns, mask=inside)
    row += tl.load(weights, mask=inside) * (2 * now - 1) + tl.load(weights + 1, mask=inside) * (2 * then - 1)
    row += tl.load(weights + 2, mask=inside) * _log_odds(now) / 4
    row += tl.load(weights + 3, mask=inside) * _log_odds(then) / 4
    row += tl.load(weights + 4, mask=inside) * (tl.load(agrees + token) != 0).to(tl.float32)
    row += tl.load(weights + 5, mask=inside) / passes + tl.load(weights + 6, mask=inside) * tl.log(passes) / 2
    row += tl.load(weights + 7, mask=inside) * tl.load(distance + token)
    row += tl.load(from_hidden + token * WIDTH + columns, mask=inside)
    row = tl.where(place == 0, tl.load(summary + columns, mask=inside), row)
    waves = tl.cos(tl.load(time + sequence) * tl.load(frequencies + times, mask=times < TIMES, other=0.0))
    in_table = inside[:, None] & (times < TIMES)[None, :]
    table = tl.load(time_weights + columns[:, None] * TIMES + times[None, :], mask=in_table, other=0.0)
    row += tl.sum(table * waves[None, :], axis=1) + tl.load(time_bias + columns, mask=inside)
    tl.store(states + (sequence * (TOKENS + 1) + place) * WIDTH + columns, row, mask=inside)

    keys = tl.arange(0, KEY_BLOCK)
    is_token = (keys > 0) & (keys <= TOKENS)
    visible = tl.load(present + sequence * TOKENS + keys - 1, mask=is_token, other=1) != 0
    for head in tl.static_range(HEADS):
        nearness = tl.abs((keys - place).to(tl.float32) - tl.load(roles + head)) * -tl.load(roles + HEADS + head)
        nearness = tl.where(visible, tl.where(is_token & (place > 0), nearness, 0.0), float("-inf"))
        own = bias + ((sequence * HEADS + head) * (TOKENS + 1) + place) * BIAS_STRIDE
        tl.store(own + keys, nearness, mask=keys < BIAS_STRIDE)


@triton.jit
def _log_sum_exp(values):
    peak = tl.max(values)
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _verdict_kernel(
    outputs, allowed, distance, token_scores, counts, windows, TOKENS: tl.constexpr, BLOCK: tl.constexpr
):
    """Write the logits that the token scores imply, plus the summary's corrections. -100 means impossible."""
    sequence, tokens = tl.program_id(0), tl.arange(0, BLOCK)
    inside, own = tokens < TOKENS, sequence * TOKENS + tokens
    outputs += sequence * (TOKENS + 1) * 7
    scores = tl.load(outputs + (tokens + 1) * 7, mask=inside, other=0.0)
    tl.store(token_scores + own, scores, mask=inside)
    nothing = tl.where(inside, -100.0, float("-inf"))
    doubts = tl.where(tl.load(allowed + own, mask=inside, other=0) != 0, scores, nothing)
    blocks_back = tl.load(distance + own, mask=inside, other=0.0)
    pairs = tl.where(tokens[:, None] < tokens[None, :], doubts[:, None] + doubts[None, :], float("-inf"))
    pairs = tl.where(tokens[:, None] + tokens[None, :] == 0, -100.0, pairs)
    counts, windows = counts + sequence * 3, windows + sequence * 3
    tl.store(counts, tl.load(outputs + 1))
    tl.store(counts + 1, tl.load(outputs + 2) + _log_sum_exp(doubts))
    tl.store(counts + 2, tl.load(outputs + 3) + _log_sum_exp(pairs))
    tl.store(windows, tl.load(outputs + 4))
    tl.store(windows + 1, tl.load(outputs + 5) + _log_sum_exp(tl.where(blocks_back == 1, doubts, nothing)))
    tl.store(windows + 2, tl.load(outputs + 6) + _log_sum_exp(tl.where(blocks_back == 2, doubts, nothing)))
