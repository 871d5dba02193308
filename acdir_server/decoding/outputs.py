"""Copies a pass's results from the device in one transfer, and splits them into a `StepOutput` per sequence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import Commit, StepOutput
from acdir_server.decoding.checks import CheckGroup
from acdir_server.decoding.rows import LogitRows
from acdir_server.decoding.unmask import COMMITTED, CONFIDENCE, CURRENT_LOGPROB, LOGPROB, PRIORITY, TOKEN, TOP


class PendingOutputs:
    def __init__(self, rows: LogitRows, choices: Tensor, groups: list[CheckGroup], answers: list[Tensor]) -> None:
        """`choices` is the result of `unmask`, and `answers` holds the result of each group's `judge`."""
        self._rows = rows
        self._groups = groups
        self._shapes = [each.shape for each in (choices, *answers)]
        self._values = torch.cat([each.flatten() for each in (choices, *answers)]) if answers else choices.flatten()
        self._copy_done = None
        if self._values.is_cuda:  # Queue the copy now, so that it does not wait behind the look-ahead pass.
            self._values, self._copy_done = self._values.to("cpu", non_blocking=True), torch.cuda.Event()
            self._copy_done.record()

    def wait(self) -> list[StepOutput]:
        """Block until the device has finished the pass, and return the outputs."""
        if self._copy_done:
            self._copy_done.synchronize()
        rows, values, parts = self._rows, self._values.numpy(), []
        for shape in self._shapes:
            parts.append(values[: shape.numel()].reshape(shape))
            values = values[shape.numel() :]
        choices, *answers = parts
        outputs = [StepOutput() for _ in rows.sequences]
        for owner in rows.owner[~np.isfinite(choices[:, LOGPROB])].tolist():
            outputs[owner].finite = False

        committed = np.flatnonzero(choices[:, COMMITTED])
        taken = zip(
            rows.owner[committed].tolist(), rows.position[committed].tolist(), choices[committed].tolist(), strict=True
        )
        for owner, position, row in taken:
            outputs[owner].commits.append(_commit(position, row, rows.sequences[owner].settings.top_logprobs))
        for owner, (request, sequence) in enumerate(zip(rows.requests, rows.sequences, strict=True)):
            if sequence.reads_proposals:
                own = choices[rows.starts[owner] :][: len(request.open)]
                outputs[owner].proposals = _Proposals(request.open, own, sequence.settings.top_logprobs)
            if len(request.asked):
                asked = slice(rows.stops[owner] - len(request.asked), rows.stops[owner])
                pairs = zip(rows.position[asked].tolist(), choices[asked].tolist(), strict=True)
                outputs[owner].candidates = [_commit(*pair, sequence.settings.top_logprobs) for pair in pairs]
                if sequence.needs_distribution:
                    outputs[owner].asked_logprobs = choices[asked, CURRENT_LOGPROB].tolist()
        for group, own in zip(self._groups, answers, strict=True):
            group.deliver(own, choices, outputs)
        return outputs


@dataclass(frozen=True)
class _Proposals:
    """Builds commits lazily, because the device is idle meanwhile and speculation reads only a few."""

    positions: list[int]
    choices: np.ndarray
    alternatives: int | None

    def __iter__(self) -> Iterator[Commit]:
        for index in np.argsort(-self.choices[:, PRIORITY], kind="stable").tolist():
            yield _commit(self.positions[index], self.choices[index].tolist(), self.alternatives)


def _commit(position: int, row: list[float], alternatives: int | None) -> Commit:
    pairs = zip(row[TOP::2][:alternatives], row[TOP + 1 :: 2], strict=False) if alternatives else ()
    top = [(int(token), logprob) for token, logprob in pairs if math.isfinite(logprob)]
    return Commit(position, int(row[TOKEN]), row[CONFIDENCE], row[LOGPROB], top)
