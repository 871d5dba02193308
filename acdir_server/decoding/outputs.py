"""Copies a pass's results from the device in one transfer, and splits them into a `StepOutput` per sequence."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import Commit, StepOutput
from acdir_server.decoding.checks import CheckGroup
from acdir_server.decoding.probe import PROBE_ROWS, read_probe
from acdir_server.decoding.rows import LogitRows
from acdir_server.decoding.unmask import (
    COMMITTED,
    CONFIDENCE,
    CURRENT_LOGPROB,
    CURRENT_PROBABILITY,
    LOGPROB,
    PRIORITY,
    PROCESSED,
    TOKEN,
    TOP,
    UNFORCED_PROBABILITY,
)
from acdir_server.settings import RequestSettings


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

        for group, own in zip(self._groups, answers, strict=True):  # First, since a gate decides the commits.
            group.deliver(own, choices, outputs)
        readers = [
            partial(_commit, sequence.settings, needs_unforced)
            for sequence, needs_unforced in zip(rows.sequences, rows.needs_unforced, strict=True)
        ]
        committed = np.flatnonzero(choices[:, COMMITTED])
        columns = (each[committed].tolist() for each in (rows.owner, rows.position, choices, rows.is_open))
        for owner, position, row, is_open in zip(*columns, strict=True):
            sequence = rows.sequences[owner]
            is_gated = is_open and sequence.context.gate is not None
            outputs[owner].commits.append(readers[owner](position, row, is_gated))
        for owner, (request, sequence) in enumerate(zip(rows.requests, rows.sequences, strict=True)):
            if sequence.reads_proposals:
                own = choices[rows.starts[owner] :][: len(request.open)]
                outputs[owner].proposals = _Proposals(
                    readers[owner], request.open, own, sequence.context.gate is not None
                )
            if len(request.asked):
                asked = slice(rows.stops[owner] - len(request.asked), rows.stops[owner])
                pairs = zip(rows.position[asked].tolist(), choices[asked].tolist(), strict=True)
                candidates = [readers[owner](at, row) for at, row in pairs]
                if request.is_probed:
                    probabilities = choices[asked, CURRENT_PROBABILITY][-PROBE_ROWS:].tolist()
                    outputs[owner].probe = read_probe(candidates[-1], *probabilities)
                    del candidates[-PROBE_ROWS:]
                outputs[owner].candidates = candidates
                if sequence.needs_distribution:
                    outputs[owner].asked_logprobs = choices[asked, CURRENT_LOGPROB].tolist()
                    outputs[owner].asked_rows = choices[asked]
        return outputs


@dataclass(frozen=True)
class _Proposals:
    """Builds commits lazily, because the device is idle meanwhile and speculation reads only a few.

    An algorithm keeps this object. A reference to the pass's rows would form a cycle, and keep every request of that
    pass alive, with its grammar's process, until a full garbage collection.
    """

    read: Callable[..., Commit]
    positions: Sequence[int]
    choices: np.ndarray
    is_gated: bool

    def __iter__(self) -> Iterator[Commit]:
        for index in np.argsort(-self.choices[:, PRIORITY], kind="stable").tolist():
            yield self.read(self.positions[index], self.choices[index].tolist(), self.is_gated)


def _commit(
    settings: RequestSettings, needs_unforced: bool, position: int, row: list[float], is_gated: bool = False
) -> Commit:
    alternatives = settings.top_logprobs
    pairs = zip(row[TOP::2][:alternatives], row[TOP + 1 :: 2], strict=False) if alternatives else ()
    top = [(int(token), logprob) for token, logprob in pairs if math.isfinite(logprob)]
    gate_score = row[PRIORITY] if is_gated else 0.0
    unforced = row[UNFORCED_PROBABILITY] if needs_unforced else None
    processed = row[PROCESSED] if alternatives is not None and settings.wants_processed_logprobs else None
    return Commit(position, int(row[TOKEN]), row[CONFIDENCE], row[LOGPROB], top, gate_score, unforced, False, processed)
