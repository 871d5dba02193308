"""Everything that one pass decides, first on the device and then, after one small copy, sequence by sequence."""

import math

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.checks import CheckGroup
from acdir_server.decoding.rows import LogitRows
from acdir_server.decoding.unmask import COMMITTED, CONFIDENCE, CURRENT_LOGPROB, LOGPROB, PRIORITY, TOKEN, TOP
from acdir_server.decoding.work import Commit, StepOutput


class PendingOutputs:
    def __init__(self, rows: LogitRows, choices: Tensor, groups: list[CheckGroup], answers: list[Tensor]) -> None:
        """`choices` is what `unmask` returned, and `answers` what each group's `judge` did."""
        self._rows = rows
        self._groups = groups
        self._shapes = [each.shape for each in (choices, *answers)]
        self._values = torch.cat([each.flatten() for each in (choices, *answers)]) if answers else choices.flatten()
        self._arrival = None
        if self._values.is_cuda:  # Queued now, so that work which is queued later does not hold it up.
            self._values, self._arrival = self._values.to("cpu", non_blocking=True), torch.cuda.Event()
            self._arrival.record()

    def wait(self) -> list[StepOutput]:
        """Blocks until the device has finished the pass."""
        if self._arrival:
            self._arrival.synchronize()
        rows, values, parts = self._rows, self._values.numpy(), []
        for shape in self._shapes:
            parts.append(values[: shape.numel()].reshape(shape))
            values = values[shape.numel() :]
        choices, *answers = parts
        outputs = [StepOutput() for _ in rows.sequences]
        for owner in rows.owner[~np.isfinite(choices[:, LOGPROB])].tolist():
            outputs[owner].finite = False

        committed = np.flatnonzero(choices[:, COMMITTED])
        for owner, commit in zip(rows.owner[committed].tolist(), self._commits(choices, committed), strict=True):
            outputs[owner].commits.append(commit)
        for owner, query in enumerate(rows.queries):
            if rows.sequences[owner].reads_proposals:
                own = rows.starts[owner] + np.arange(len(query.open))
                outputs[owner].proposals = self._commits(
                    choices, own[np.argsort(-choices[own, PRIORITY], kind="stable")]
                )
            if len(query.asked):
                asked = np.arange(rows.stops[owner] - len(query.asked), rows.stops[owner])
                outputs[owner].candidates = self._commits(choices, asked)
                if rows.sequences[owner].needs_distribution:
                    outputs[owner].asked_logprobs = choices[asked, CURRENT_LOGPROB].tolist()
        for group, own in zip(self._groups, answers, strict=True):
            group.deliver(own, choices, outputs)
        return outputs

    def _commits(self, choices: np.ndarray, taken: np.ndarray) -> list[Commit]:
        rows, commits = self._rows, []
        owners, positions = rows.owner[taken].tolist(), rows.position[taken].tolist()
        for owner, position, row in zip(owners, positions, choices[taken].tolist(), strict=True):
            wanted = rows.sequences[owner].settings.top_logprobs
            pairs = zip(row[TOP::2][:wanted], row[TOP + 1 :: 2], strict=False) if wanted else ()
            top = [(int(token), logprob) for token, logprob in pairs if math.isfinite(logprob)]
            commits.append(Commit(position, int(row[TOKEN]), row[CONFIDENCE], row[LOGPROB], top))
        return commits
