"""What a critic reads, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

COUNTS = 3  # Remask 0, 1 or 2 tokens.
WINDOWS = 3  # The current block, and up to two before it.


@dataclass(frozen=True)
class VisibleSet:
    """The committed tokens in each sequence's window, in order, padded to [sequences, width]."""

    present: Tensor  # False at padding. Every sequence has at least one token.
    hidden: Tensor  # [sequences, width, states, actor width]; the first state is an embedding.
    probability: Tensor  # The actor's probability of the token in this pass.
    commit_probability: Tensor  # The token's probability when it was committed.
    agrees: Tensor  # Whether the token is the actor's first choice in this pass.
    age: Tensor  # Passes since the commit, from 1.
    distance: Tensor  # Blocks before the one being checked: 0, 1 or 2.
    time: Tensor  # [sequences]; the share of the canvas that is still masked.
    # Only a finished answer has these two.
    embedding: Tensor | None = None  # [sequences, width, actor width]; the token's own, also where logits are shifted.
    gate_score: Tensor | None = None  # The gate's score at the commit, or 0.


class Verdict(NamedTuple):
    token_scores: Tensor  # [sequences, width]; logits over the candidates, higher for a token to remask.
    count_logits: Tensor  # [sequences, COUNTS]
    window_logits: Tensor  # [sequences, WINDOWS]


class AnswerVerdict(NamedTuple):
    logit: Tensor  # [sequences]; the log-odds that the answer is right.
    token_scores: Tensor  # [sequences, width]; the log-odds that a token is wrong.
    # [sequences, width]; if the answer is wrong, the log-probability that this commit is its first mistake.
    # Without it, backtracking goes by `token_scores`.
    blame: Tensor | None = None
