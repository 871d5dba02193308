"""The remask checks of one pass: gather each sequence's window, run its rule, and read the result back."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import Check, Judgement, Method, Remask, StepOutput
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.blame import blamed_on
from acdir_server.decoding.remask import ANSWER_SIZE, CertainVerdict, Rule, answer
from acdir_server.decoding.rows import Kind, LogitRows
from acdir_server.decoding.unmask import CURRENT_PROBABILITY
from acdir_server.decoding.window import WindowInputs, build_window, window_inputs

_DEVICE_PICKS = 2  # Remasks that the device selects. The host selects any further ones.
_WIDE = 128


def group_checks(rows: LogitRows, rules: Mapping[str, Rule], widths: Sequence[int]) -> list["CheckGroup"]:
    """Group the checks by rule and width. Padding changes rounding, so `widths` fixes each window's padded width.

    Without `widths`, a group is padded to its widest window, and only very wide windows are grouped apart.
    """

    def size_class(width: int) -> int:
        if not widths:
            return (width // _WIDE).bit_length()
        return next((each for each in widths if each >= width), width + -width % _WIDE)

    members: dict[tuple[type[CheckGroup], Method, int], list[int]] = defaultdict(list)
    for index, (sequence, request) in enumerate(zip(rows.sequences, rows.requests, strict=True)):
        if request.visible:
            members[CheckGroup, sequence.context.rule, size_class(len(request.visible))].append(index)
        if request.judged and sequence.context.judge:
            members[JudgeGroup, sequence.context.judge, size_class(len(request.judged))].append(index)
    return [
        kind(method.name, rules[method.name], rows, indices, [size] if widths else [], method)
        for (kind, method, size), indices in members.items()
    ]


class CheckGroup:
    """Sequences that one call of a rule checks."""

    kind: ClassVar[Kind] = Kind.VISIBLE

    def __init__(
        self,
        method: str,
        rule: Rule,
        rows: LogitRows,
        members: list[int],
        widths: Sequence[int],
        configured: Method | None = None,
    ) -> None:
        self.method = method
        self.configured = configured or Method(method)
        self.rule = rule
        self.rows = rows
        self.members = members
        self.sequences = [cast(MaskedDiffusion, rows.sequences[index]) for index in members]
        counts = rows.sizes[members, self.kind, None]
        widest = max(counts.max(), _DEVICE_PICKS)
        columns = np.arange(next((width for width in widths if width >= widest), widest))
        self.present = columns < counts
        # Padding repeats the sequence's own first token, so a NaN cannot leak into another sequence.
        self.row = rows.kind_starts[members, self.kind, None] + columns * self.present
        self.positions, self.tokens = rows.position[self.row], rows.token[self.row]

    @property
    def capturable(self) -> bool:
        return self.rule.capturable

    def arrays(self) -> WindowInputs[np.ndarray]:
        """Return the host arrays to upload for `judge`."""
        keys = self.rows.keys[self.members, None]
        inputs = window_inputs(self.sequences, keys, self.row, self.positions, self.tokens, self.present)
        for index, sequence in enumerate(self.sequences):
            for position, committer in sequence.drafted.items():
                own = self.positions[index] == position
                inputs["is_drafted"][index, own] = True
                inputs["commit_row"][index, own] = self.rows.row_that_commits(committer, position)
        return inputs

    def judge(
        self, choices: Tensor, hidden: Tensor | None, given: WindowInputs[Tensor], act: Callable[..., Tensor] = answer
    ) -> Tensor:
        """Run the rule on the result of `unmask` and the hidden states. Returns one device row per sequence.

        A row holds the rule's `answer`, the token scores, the `allowed` mask, and a `CertainVerdict`'s count.
        A captured check passes the fused kernel as `act`.
        """
        window = build_window(
            self.rule, self.configured, self.sequences, self.positions, self.tokens, choices, hidden, given
        )
        with blamed_on("remask method", self.method):
            verdict = self.rule.judge(window) if act is answer else self.rule.judge_in_graph(window)
            action = act(verdict, window.allowed, window.visible.distance, window.controls)
            count = [verdict.wanted[:, None]] if isinstance(verdict, CertainVerdict) else []
            return torch.cat([each.float() for each in (action, verdict.token_scores, window.allowed, *count)], dim=1)

    def read(self, answers: np.ndarray, choices: np.ndarray) -> list[Check]:
        checks, width = [], self.row.shape[1]
        for index, (count, candidates, log_probability, *picks) in enumerate(answers[:, :ANSWER_SIZE].tolist()):
            sequence, scores = self.sequences[index], answers[index, ANSWER_SIZE : ANSWER_SIZE + width]
            columns = [int(column) for column in picks[: int(count)]]
            if count == _DEVICE_PICKS and sequence.remask_room > _DEVICE_PICKS:
                columns += self._further_picks(answers[index], columns, int(candidates))[
                    : sequence.remask_room - _DEVICE_PICKS
                ]
            remasks = [
                Remask(
                    int(self.positions[index, column]),
                    int(self.tokens[index, column]),
                    float(choices[self.row[index, column], CURRENT_PROBABILITY]),
                    float(scores[column]),
                )
                for column in columns
            ]
            shown = self._scores_by_position(index, scores) if sequence.settings.trace_scores else ()
            checks.append(Check(remasks, int(candidates), log_probability, shown))
        return checks

    def deliver(self, answers: np.ndarray, choices: np.ndarray, outputs: list[StepOutput]) -> None:
        for owner, check in zip(self.members, self.read(answers, choices), strict=True):
            outputs[owner].check = check
            outputs[owner].finite &= math.isfinite(check.log_probability)

    def _further_picks(self, own: np.ndarray, picked: list[int], candidates: int) -> list[int]:
        """Return the chosen window's other remasks, by score. The device's count of two means two or more."""
        width = self.row.shape[1]
        scores, allowed, wanted = np.split(own[ANSWER_SIZE:], [width, 2 * width])
        in_window = np.flatnonzero(allowed)[-candidates:]  # A narrower window drops the earliest.
        ranked = in_window[np.argsort(-scores[in_window], kind="stable")].tolist()
        others = [column for column in ranked if column not in picked]
        if len(wanted):
            return others[: max(int(wanted[0]) - _DEVICE_PICKS, 0)]
        return [column for column in others if scores[column] > self.rule.remask_above]

    def _scores_by_position(self, index: int, scores: np.ndarray) -> list[tuple[int, float]]:
        present = self.present[index]
        return list(zip(self.positions[index, present].tolist(), np.nan_to_num(scores[present]).tolist(), strict=True))


class JudgeGroup(CheckGroup):
    """Finished answers that one call of a rule judges. Judging runs once per try, so it has no CUDA graph."""

    kind = Kind.JUDGED

    @property
    def capturable(self) -> bool:
        return False

    def arrays(self) -> WindowInputs[np.ndarray]:
        arrays = super().arrays()
        arrays["distance"].fill(0)
        return arrays

    def judge(
        self, choices: Tensor, hidden: Tensor | None, given: WindowInputs[Tensor], act: Callable[..., Tensor] = answer
    ) -> Tensor:
        """Return, for each sequence, the probability that its answer is right and then its token scores."""
        window = build_window(
            self.rule, self.configured, self.sequences, self.positions, self.tokens, choices, hidden, given
        )
        with blamed_on("remask method", self.method):
            verdict = self.rule.judge_answer(window)
            return torch.cat((verdict.logit.float().sigmoid()[:, None], verdict.token_scores.float()), dim=1)

    def deliver(self, answers: np.ndarray, choices: np.ndarray, outputs: list[StepOutput]) -> None:
        for owner, own, present in zip(self.members, answers, self.present, strict=True):
            outputs[owner].judgement = Judgement(float(own[0]), np.nan_to_num(own[1:][present]))
            outputs[owner].finite &= math.isfinite(own[0])
