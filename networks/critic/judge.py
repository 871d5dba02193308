"""The judge, which scores a finished answer and blames one of its commits, and the gate, which scores candidates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .config import CriticConfig
from .inputs import AnswerVerdict, VisibleSet
from .layers import IMPOSSIBLE, Layer, head_roles, position_bias

# A few thousand problems are soon memorised, so training drops much of the actor's states.
_STATE_DROPOUT = 0.5
_LAYER_DROPOUT = 0.1


@dataclass(frozen=True)
class BlockView:
    """Each sequence's open block, as [sequences, width]. A column is a position in the block."""

    present: Tensor  # False at padding, and at masks that this step cannot commit.
    is_open: Tensor  # True at a mask, whose token is the actor's candidate.
    embedding: Tensor  # [sequences, width, actor width]; of the token or the candidate.
    hidden: Tensor  # [sequences, width, states, actor width]
    probability: Tensor  # The actor's probability of the token or the candidate, in this pass.


class _Encoder(nn.Module):
    """A transformer over each token's embedding, the actor's later states at its position, and some scalars."""

    roles: Tensor

    def __init__(self, config: CriticConfig, layers: int, scalars: int, outputs: int) -> None:
        super().__init__()
        width = config.width
        self.register_buffer("roles", head_roles(config.heads), persistent=False)
        self.from_hidden = nn.Linear(len(config.actor["hidden_layers"]) * config.actor["width"], width)
        self.from_scalars = nn.Linear(scalars, width)
        self.layers: Any = nn.ModuleList(Layer(width, config.heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.heads = nn.Linear(width, outputs)

    def _encode(self, present: Tensor, embedding: Tensor, hidden: Tensor, scalars: list[Tensor]) -> Tensor:
        # The actor's first state is left out: with shifted logits it embeds the previous token, and at a mask the mask.
        inputs = torch.cat((embedding[:, :, None], hidden[:, :, 1:]), dim=2).float()
        inputs = functional.layer_norm(inputs, inputs.shape[-1:]).flatten(2)
        states = self.from_hidden(functional.dropout(inputs, _STATE_DROPOUT, self.training))
        states = states + self.from_scalars(torch.stack([each.float() for each in scalars], dim=-1))
        bias = position_bias(self.roles, states.shape[1]) + present.float().log()[:, None, None]
        for layer in self.layers:
            states = layer(states, bias, _LAYER_DROPOUT * self.training)
        return self.heads(self.norm(states))


class Judge(_Encoder):
    """The tokens' odds of making the answer wrong are summed, so one mistake is enough."""

    calibration: Tensor  # The slope and offset that turn the raw logit into calibrated log-odds.

    def __init__(self, config: CriticConfig) -> None:
        super().__init__(config, config.judge_layers, scalars=9, outputs=3)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        # Each output is a correction to the actor's own doubt, at the commit and now. So an untrained judge blames
        # the least confident commit, and a token far less likely than any in training still counts against the answer.
        self.trust = nn.Parameter(torch.tensor([[0.5] * 3, [0.25] * 3]))
        with torch.no_grad():
            self.heads.bias.copy_(torch.tensor([-2.0, -2.0, 2.0]))

    def forward(self, seen: VisibleSet) -> AnswerVerdict:
        assert seen.embedding is not None
        assert seen.gate_score is not None
        now, at_commit, is_gated = _log_odds(seen.probability), _log_odds(seen.commit_probability), seen.gate_score > 0
        others, age = seen.present[:, None], seen.age[:, :, None]
        earlier, same_pass = ((each & others).sum(-1) for each in (seen.age[:, None] > age, seen.age[:, None] == age))
        scalars = [
            *(2 * seen.probability - 1, now / 4, seen.agrees, 2 * seen.commit_probability - 1, at_commit / 4),
            *(earlier / others.sum(-1).clamp(min=1), same_pass.clamp(min=1).log() / 2),
            *(is_gated, is_gated * _log_odds(seen.gate_score) / 4),
        ]
        outputs = self._encode(seen.present, seen.embedding, seen.hidden, scalars)
        outputs = outputs - self.trust[0] * at_commit[..., None] - self.trust[1] * now[..., None]
        token_scores, flaws, blame = outputs.masked_fill(~seen.present[..., None], IMPOSSIBLE).unbind(-1)
        logit = -flaws.logsumexp(-1) * self.calibration[0] + self.calibration[1]
        # The blame that is left over says that no ban in this answer helps, because an earlier ban was the mistake.
        return AnswerVerdict(logit, token_scores, blame - functional.softplus(blame.logsumexp(-1, keepdim=True)))


class Gate(_Encoder):
    """Returns [sequences, width]: the log-odds that a candidate is right, as a correction to the actor's own."""

    def __init__(self, config: CriticConfig) -> None:
        super().__init__(config, config.gate_layers, scalars=3, outputs=1)
        self.trust = nn.Parameter(torch.tensor(0.8))

    def forward(self, block: BlockView) -> Tensor:
        log_odds = _log_odds(block.probability)
        scalars = [2 * block.probability - 1, log_odds / 4, block.is_open]
        return self._encode(block.present, block.embedding, block.hidden, scalars)[..., 0] + self.trust * log_odds


def _log_odds(probability: Tensor) -> Tensor:
    return probability.logit(1e-6)
