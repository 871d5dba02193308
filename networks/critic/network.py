"""The critic: small transformers over committed tokens. One says what to remask, one whether an answer is right."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config import CriticConfig

COUNTS = 3  # Remask 0, 1 or 2 tokens.
WINDOWS = 3  # The current block, and up to two before it.
# Attention heads take these roles in turn: the token before, the token after, those nearby, and all. (Offset, slope.)
_ROLES = ((-1, 1.5), (1, 1.5), (0, 0.25), (0, 0.0))
_IMPOSSIBLE = -100.0  # A finite logit, so that gradients stay free of NaN.


@dataclass(frozen=True)
class VisibleSet:
    """The committed tokens in each sequence's window, in order, padded to [sequences, width]."""

    present: Tensor  # False at padding. Every sequence has at least one token.
    hidden: Tensor  # [sequences, width, states, actor width]; the first state is the token's own embedding.
    probability: Tensor  # The actor's probability of the token in this pass.
    commit_probability: Tensor  # The same, when the token was committed.
    agrees: Tensor  # Whether the token is the actor's first choice in this pass.
    age: Tensor  # Passes since the commit, from 1.
    distance: Tensor  # Blocks before the one being checked: 0, 1 or 2.
    time: Tensor  # [sequences]; the share of the canvas that is still masked.


class Verdict(NamedTuple):
    token_scores: Tensor  # [sequences, width]; logits over the candidates, higher for a token that should go.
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


def _nearness(roles: Tensor, width: int) -> Tensor:
    """[heads, width, width]: each attention head's preference for tokens near its offset."""
    places, (offsets, slopes) = torch.arange(width, device=roles.device), roles
    return (places - places[:, None] - offsets).abs() * -slopes


class AnswerHead(nn.Module):
    """Judges a finished answer. Each token gives odds that it spoils the answer, and they add up: one flaw is enough.

    It shares no weights with the token network, so a check costs the same with it, and either can be trained alone.
    """

    roles: Tensor
    calibration: Tensor  # The slope and the offset that turn its raw logit into calibrated log-odds.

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
        bias = _nearness(self.roles, states.shape[1]) + seen.present.float().log()[:, None, None]
        for layer in self.layers:
            states = layer(states, bias)
        token_scores, flaws = self.heads(self.norm(states)).unbind(-1)
        raw = -flaws.masked_fill(~seen.present, _IMPOSSIBLE).logsumexp(-1)
        return AnswerVerdict(raw * self.calibration[0] + self.calibration[1], token_scores)


class Critic(nn.Module):
    """It stays in float32. A token's score is the log-odds that it is a mistake.

    The count and window logits start from what those odds imply if mistakes are independent. A learned summary token
    joins the set and corrects both: of two tokens that clash, for instance, exactly one should go.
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
        """`allowed` marks the tokens that may be remasked. Doubts about the others do not raise the count."""
        hidden = functional.layer_norm(seen.hidden.float(), seen.hidden.shape[-1:]).flatten(2)
        probabilities = torch.stack((seen.probability, seen.commit_probability), dim=-1)
        history = torch.stack((seen.agrees.float(), 1 / seen.age, seen.age.log() / 2, seen.distance), dim=-1)
        scalars = torch.cat((2 * probabilities - 1, probabilities.logit(1e-6) / 4, history), dim=-1)
        tokens = self.from_hidden(functional.dropout(hidden, dropout) if dropout else hidden) + self.from_scalars(
            scalars
        )
        states = torch.cat((self.summary.expand(len(tokens), 1, -1), tokens), dim=1)
        states = states + self.from_time((seen.time[:, None, None] * self.frequencies).cos())
        bias = self._attention_bias(seen.present)
        for layer in self.layers:
            states = layer(states, bias)
        outputs = self.heads(self.norm(states))
        scores, corrections = outputs[:, 1:, 0], outputs[:, 0, 1:]
        doubts = scores.masked_fill(~(seen.present if allowed is None else allowed), _IMPOSSIBLE)
        counts, windows = (corrections + _implied_logits(doubts, seen.distance)).split((COUNTS, WINDOWS), dim=-1)
        return Verdict(scores, counts, windows)

    def _attention_bias(self, present: Tensor) -> Tensor:
        """[sequences, heads, 1 + width, 1 + width]. The summary is equally near to all, and padding is hidden."""
        nearness, size = _nearness(self.roles, present.shape[1]), 1 + present.shape[1]
        spare = -size % 16  # Attention would copy rows that are not aligned, in every layer.
        hidden_padding = functional.pad(present.float().log(), (1, spare))[:, None, None]
        return (functional.pad(nearness, (1, spare, 1, 0)) + hidden_padding)[..., :size]

    @torch.no_grad()
    def shift_counts(self, offset: float) -> None:
        """Build in what the setting `count_logit_bias` of 0, offset, 2 * offset would do."""
        self.heads.bias[1 : 1 + COUNTS] += offset * torch.arange(COUNTS, device=self.heads.bias.device)


def _implied_logits(doubts: Tensor, distance: Tensor) -> Tensor:
    """[sequences, COUNTS + WINDOWS]: the log-odds of 0, 1 and 2 mistakes, and of one that only a wider window holds."""
    running = doubts.logcumsumexp(-1)
    pairs = functional.pad(running[:, :-1] + doubts[:, 1:], (0, 1), value=_IMPOSSIBLE)
    earlier = [doubts.masked_fill(distance != blocks, _IMPOSSIBLE) for blocks in range(1, WINDOWS)]
    terms = torch.stack((pairs, *earlier))
    sums = terms[..., 0] - terms.log_softmax(-1)[..., 0]  # `logsumexp`, in two kernels instead of nine.
    even = torch.zeros_like(sums[0])
    return torch.stack((even, running[:, -1], sums[0], even, *sums[1:]), dim=-1)
