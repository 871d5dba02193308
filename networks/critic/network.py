"""The critic: two small transformers over committed tokens. One chooses remasks, and one scores whole answers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config import CriticConfig

COUNTS = 3  # Remask 0, 1 or 2 tokens.
WINDOWS = 3  # The current block, and up to two before it.
# Each head role is a position bias (offset, slope), cycled: previous token, next token, nearby tokens, all tokens.
_ROLES = ((-1, 1.5), (1, 1.5), (0, 0.25), (0, 0.0))
_IMPOSSIBLE = -100.0  # A finite logit, so that gradients stay free of NaN.


@dataclass(frozen=True)
class VisibleSet:
    """The committed tokens in each sequence's window, in order, padded to [sequences, width]."""

    present: Tensor  # False at padding. Every sequence has at least one token.
    hidden: Tensor  # [sequences, width, states, actor width]; the first state is the token's own embedding.
    probability: Tensor  # The actor's probability of the token in this pass.
    commit_probability: Tensor  # The token's probability when it was committed.
    agrees: Tensor  # Whether the token is the actor's first choice in this pass.
    age: Tensor  # Passes since the commit, from 1.
    distance: Tensor  # Blocks before the one being checked: 0, 1 or 2.
    time: Tensor  # [sequences]; the share of the canvas that is still masked.


class Verdict(NamedTuple):
    token_scores: Tensor  # [sequences, width]; logits over the candidates, higher for a token to remask.
    count_logits: Tensor  # [sequences, COUNTS]
    window_logits: Tensor  # [sequences, WINDOWS]


class AnswerVerdict(NamedTuple):
    logit: Tensor  # [sequences]; the log-odds that the answer is right.
    token_scores: Tensor  # [sequences, width]; the log-odds that a token is wrong.


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        queries, keys, values = self.qkv(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
        states = states + self.out(mixed.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


def _head_roles(heads: int) -> Tensor:
    return torch.tensor([_ROLES[head % len(_ROLES)] for head in range(heads)]).T[..., None, None].contiguous()


def _position_bias(roles: Tensor, width: int) -> Tensor:
    """Return [heads, width, width]: each head's attention bias, falling linearly with distance from its offset."""
    places, (offsets, slopes) = torch.arange(width, device=roles.device), roles
    return (places - places[:, None] - offsets).abs() * -slopes


class AnswerHead(nn.Module):
    """Scores a finished answer. The tokens' odds of making the answer wrong are summed, so one mistake is enough.

    The head shares no weights with the token network, so checks cost the same, and each can be trained alone.
    """

    roles: Tensor
    calibration: Tensor  # The slope and offset that turn the raw logit into calibrated log-odds.

    def __init__(self, config: CriticConfig) -> None:
        super().__init__()
        width = config.width
        self.register_buffer("roles", _head_roles(config.heads), persistent=False)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.from_hidden = nn.Linear(len(config.actor["hidden_layers"]) * config.actor["width"], width)
        self.from_scalars = nn.Linear(5, width)
        self.layers: Any = nn.ModuleList(_Layer(width, config.heads) for _ in range(config.answer_layers))
        self.norm = nn.LayerNorm(width)
        self.heads = nn.Linear(width, 2)
        with torch.no_grad():
            self.heads.bias.fill_(-4)

    def forward(self, seen: VisibleSet) -> AnswerVerdict:
        hidden = functional.layer_norm(seen.hidden.float(), seen.hidden.shape[-1:]).flatten(2)
        probabilities = torch.stack((seen.probability, seen.commit_probability), dim=-1)
        scalars = torch.cat((2 * probabilities - 1, probabilities.logit(1e-6) / 4, seen.agrees[..., None]), dim=-1)
        states = self.from_hidden(hidden) + self.from_scalars(scalars)
        bias = _position_bias(self.roles, states.shape[1]) + seen.present.float().log()[:, None, None]
        for layer in self.layers:
            states = layer(states, bias)
        token_scores, flaws = self.heads(self.norm(states)).unbind(-1)
        raw = -flaws.masked_fill(~seen.present, _IMPOSSIBLE).logsumexp(-1)
        return AnswerVerdict(raw * self.calibration[0] + self.calibration[1], token_scores)


class Critic(nn.Module):
    """The token network, always in float32. A token's score is the log-odds that the token is a mistake.

    The count and window logits start from the values that independent mistakes would imply. A learned summary token
    adds a correction to both: of two conflicting tokens, for instance, exactly one should be remasked.
    """

    frequencies: Tensor
    roles: Tensor

    def __init__(self, config: CriticConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.register_buffer("frequencies", torch.linspace(1, 32, config.time_embed_dim) * math.pi / 2)
        self.register_buffer("roles", _head_roles(config.heads), persistent=False)
        self.from_hidden = nn.Linear(len(config.actor["hidden_layers"]) * config.actor["width"], width)
        self.from_scalars = nn.Linear(8, width)
        self.from_time = nn.Linear(config.time_embed_dim, width)
        self.summary = nn.Parameter(torch.zeros(width))
        self.layers: Any = nn.ModuleList(_Layer(width, config.heads) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        self.heads = nn.Linear(width, 1 + COUNTS + WINDOWS)
        with torch.no_grad():
            self.from_time.weight.mul_(0.1)
            self.heads.bias[0] = -4  # Nearly all tokens are right.
        self.answer_head = AnswerHead(config) if config.judges_answers else None

    def forward(self, seen: VisibleSet, allowed: Tensor | None = None, dropout: float = 0.0) -> Verdict:
        """Return the verdict. Only `allowed` tokens may be remasked, so only their scores raise the count."""
        hidden = functional.layer_norm(seen.hidden.float(), seen.hidden.shape[-1:]).flatten(2)
        probabilities = torch.stack((seen.probability, seen.commit_probability), dim=-1)
        history = torch.stack((seen.agrees.float(), 1 / seen.age, seen.age.log() / 2, seen.distance), dim=-1)
        scalars = torch.cat((2 * probabilities - 1, probabilities.logit(1e-6) / 4, history), dim=-1)
        hidden = functional.dropout(hidden, dropout) if dropout else hidden
        tokens = self.from_hidden(hidden) + self.from_scalars(scalars)
        states = torch.cat((self.summary.expand(len(tokens), 1, -1), tokens), dim=1)
        states = states + self.from_time((seen.time[:, None, None] * self.frequencies).cos())
        bias = self._attention_bias(seen.present)
        for layer in self.layers:
            states = layer(states, bias)
        outputs = self.heads(self.norm(states))
        scores, corrections = outputs[:, 1:, 0], outputs[:, 0, 1:]
        log_odds = scores.masked_fill(~(seen.present if allowed is None else allowed), _IMPOSSIBLE)
        counts, windows = (corrections + _implied_logits(log_odds, seen.distance)).split((COUNTS, WINDOWS), dim=-1)
        return Verdict(scores, counts, windows)

    def _attention_bias(self, present: Tensor) -> Tensor:
        """Return [sequences, heads, 1 + width, 1 + width]. The summary has no position bias, and padding is masked."""
        position_bias, size = _position_bias(self.roles, present.shape[1]), 1 + present.shape[1]
        spare = -size % 16  # Attention would copy unaligned rows in every layer.
        hidden_padding = functional.pad(present.float().log(), (1, spare))[:, None, None]
        return (functional.pad(position_bias, (1, spare, 1, 0)) + hidden_padding)[..., :size]

    @torch.no_grad()
    def shift_counts(self, offset: float) -> None:
        """Add 0, offset and 2 * offset to the count head's bias, as that `count_logit_bias` would."""
        self.heads.bias[1 : 1 + COUNTS] += offset * torch.arange(COUNTS, device=self.heads.bias.device)


def _implied_logits(log_odds: Tensor, distance: Tensor) -> Tensor:
    """Return [sequences, COUNTS + WINDOWS]: log-odds of 0, 1 and 2 mistakes, and of one in each earlier block."""
    running = log_odds.logcumsumexp(-1)
    pairs = functional.pad(running[:, :-1] + log_odds[:, 1:], (0, 1), value=_IMPOSSIBLE)
    earlier = [log_odds.masked_fill(distance != blocks, _IMPOSSIBLE) for blocks in range(1, WINDOWS)]
    terms = torch.stack((pairs, *earlier))
    sums = terms[..., 0] - terms.log_softmax(-1)[..., 0]  # `logsumexp`, in two kernels instead of nine.
    even = torch.zeros_like(sums[0])
    return torch.stack((even, running[:, -1], sums[0], even, *sums[1:]), dim=-1)
