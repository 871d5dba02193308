"""The gate of `unmask_policy: critic`: a rule scores the open block's candidates, and the scores decide the commits."""

from collections.abc import Callable
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import StepOutput
from acdir_server.decoding.checks import CheckGroup
from acdir_server.decoding.remask import answer
from acdir_server.decoding.rows import Kind
from acdir_server.decoding.unmask import COMMITTED, CONFIDENCE, CURRENT_PROBABILITY, LOGPROB, PRIORITY, TOKEN
from acdir_server.decoding.window import WindowInputs
from acdir_server.networks.critic.judge import BlockView


class GateInputs(TypedDict):
    """[sequences, width]; a column is a position in the open block."""

    row: Tensor
    token: Tensor
    present: Tensor
    is_open: Tensor


class GateGroup(CheckGroup):
    """Sequences whose open blocks one call of a rule scores."""

    kind = Kind.OPEN

    def _lay_out(self, width: int) -> None:
        rows, shape = self.rows, (len(self.members), width)
        self.row, self.present = np.repeat(rows.starts[self.members, None], width, 1), np.zeros(shape, bool)
        member_index, block_start = np.full((2, len(rows.sequences)), -1)
        member_index[self.members] = np.arange(len(self.members))
        block_start[self.members] = [sequence.block.start for sequence in self.sequences]
        own = np.flatnonzero((member_index[rows.owner] >= 0) & (rows.is_open | (rows.kind == Kind.CONTEXT)))
        places = member_index[rows.owner[own]], rows.position[own] - block_start[rows.owner[own]]
        self.row[places], self.present[places] = own, True
        self.is_open = self.present & rows.is_open[self.row]

    def arrays(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        return {"row": self.row, "token": self.rows.token[self.row], "present": self.present, "is_open": self.is_open}

    def judge(
        self, choices: Tensor, hidden: Tensor | None, given: WindowInputs[Tensor], act: Callable[..., Tensor] = answer
    ) -> Tensor:
        """Return [sequences, width]: the probability that each candidate is right."""
        inputs = cast(GateInputs, given)
        assert hidden is not None  # A rule with a gate sets `needs_hidden`.
        own, is_open = choices[inputs["row"]], inputs["is_open"]
        # A row with NaN logits fails its request later, and needs a valid id until then.
        candidate = own[..., TOKEN].long().clamp(0, self.sequences[0].context.card.vocab_size - 1)
        block = BlockView(
            present=inputs["present"],
            is_open=is_open,
            embedding=self.embed(torch.where(is_open, candidate, inputs["token"])),
            hidden=hidden[inputs["row"]],
            probability=torch.where(is_open, own[..., LOGPROB].exp(), own[..., CURRENT_PROBABILITY]),
        )
        return self.rule.judge_candidates(block).sigmoid()

    def deliver(self, answers: np.ndarray, choices: np.ndarray, outputs: list[StepOutput]) -> None:
        """Replace the policy's priorities and commits in `choices`. The policy's count is the step's least."""
        for index, (owner, sequence) in enumerate(zip(self.members, self.sequences, strict=True)):
            rows, scores = self.row[index, self.is_open[index]], answers[index, self.is_open[index]]
            outputs[owner].finite &= bool(np.isfinite(scores).all())
            scores = scores * (choices[rows, CONFIDENCE] > 0)  # `confidence_eos_eot_inf` gives end tokens 0.
            committed = scores >= np.float32(sequence.settings.confidence_threshold)
            committed[np.argsort(-scores, kind="stable")[: np.count_nonzero(choices[rows, COMMITTED])]] = True
            choices[rows, PRIORITY], choices[rows, COMMITTED] = scores, committed
