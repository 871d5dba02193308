"""The critic: the token network, which chooses remasks, and beside it a judge and a gate."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config import CriticConfig
from .inputs import COUNTS, WINDOWS, AnswerVerdict, Verdict, VisibleSet
from .judge import Gate, Judge
from .layers import IMPOSSIBLE, Layer, head_roles, position_bias


class AnswerHead(nn.Module):
    """The judge of critics in format version 2. It blames no commit, and is no longer trained."""

    roles: Tensor
    calibration: Tensor  # The slope and offset that turn the raw logit into calibrated log-odds.

    def __init__(self, config: CriticConfig) -> None:
        super().__init__()
        width = config.width
        self.register_buffer("roles", head_roles(config.heads), persistent=False)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.from_hidden = nn.Linear(len(config.actor["hidden_layers"]) * config.actor["width"], width)
        self.from_scalars = nn.Linear(5, width)
        self.layers: Any = nn.ModuleList(Layer(width, config.heads) for _ in range(config.answer_layers))
        self.norm = nn.LayerNorm(width)
        self.heads = nn.Linear(width, 2)
        with torch.no_grad():
            self.heads.bias.fill_(-4)

    def forward(self, seen: VisibleSet) -> AnswerVerdict:
        hidden = functional.layer_norm(seen.hidden.float(), seen.hidden.shape[-1:]).flatten(2)
        probabilities = torch.stack((seen.probability, seen.commit_probability), dim=-1)
        scalars = torch.cat((2 * probabilities - 1, probabilities.logit(1e-6) / 4, seen.agrees[..., None]), dim=-1)
        states = self.from_hidden(hidden) + self.from_scalars(scalars)
        bias = position_bias(self.roles, states.shape[1]) + seen.present.float().log()[:, None, None]
        for layer in self.layers:
            states = layer(states, bias)
        token_scores, flaws = self.heads(self.norm(states)).unbind(-1)
        raw = -flaws.masked_fill(~seen.present, IMPOSSIBLE).logsumexp(-1)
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
        self.register_buffer("roles", head_roles(config.heads), persistent=False)
        self.from_hidden = nn.Linear(len(config.actor["hidden_layers"]) * config.actor["width"], width)
        self.from_scalars = nn.Linear(8, width)
        self.from_time = nn.Linear(config.time_embed_dim, width)
        self.summary = nn.Parameter(torch.zeros(width))
        self.layers: Any = nn.ModuleList(Layer(width, config.heads) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        self.heads = nn.Linear(width, 1 + COUNTS + WINDOWS)
        with torch.no_grad():
            self.from_time.weight.mul_(0.1)
            self.heads.bias[0] = -4  # Nearly all tokens are right.
        self.answer_head = AnswerHead(config) if config.answer_layers else None
        self.judge = Judge(config) if config.judge_layers else None
        self.gate = Gate(config) if config.gate_layers else None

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
        log_odds = scores.masked_fill(~(seen.present if allowed is None else allowed), IMPOSSIBLE)
        counts, windows = (corrections + _implied_logits(log_odds, seen.distance)).split((COUNTS, WINDOWS), dim=-1)
        return Verdict(scores, counts, windows)

    def _attention_bias(self, present: Tensor) -> Tensor:
        """Return [sequences, heads, 1 + width, 1 + width]. The summary has no position bias, and padding is masked."""
        by_position, size = position_bias(self.roles, present.shape[1]), 1 + present.shape[1]
        spare = -size % 16  # Attention would copy unaligned rows in every layer.
        hidden_padding = functional.pad(present.float().log(), (1, spare))[:, None, None]
        return (functional.pad(by_position, (1, spare, 1, 0)) + hidden_padding)[..., :size]

    @torch.no_grad()
    def shift_counts(self, offset: float) -> None:
        """Add 0, offset and 2 * offset to the count head's bias, as that `count_logit_bias` would."""
        self.heads.bias[1 : 1 + COUNTS] += offset * torch.arange(COUNTS, device=self.heads.bias.device)


def _implied_logits(log_odds: Tensor, distance: Tensor) -> Tensor:
    """Return [sequences, COUNTS + WINDOWS]: log-odds of 0, 1 and 2 mistakes, and of one in each earlier block."""
    running = log_odds.logcumsumexp(-1)
    pairs = functional.pad(running[:, :-1] + log_odds[:, 1:], (0, 1), value=IMPOSSIBLE)
    earlier = [log_odds.masked_fill(distance != blocks, IMPOSSIBLE) for blocks in range(1, WINDOWS)]
    terms = torch.stack((pairs, *earlier))
    sums = terms[..., 0] - terms.log_softmax(-1)[..., 0]  # `logsumexp`, in two kernels instead of nine.
    even = torch.zeros_like(sums[0])
    return torch.stack((even, running[:, -1], sums[0], even, *sums[1:]), dim=-1)
