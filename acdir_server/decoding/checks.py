"""The remask checks of one pass: gather each sequence's window, run its rule, and read the result back."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import Check, Judgement, Method, Remask, StepOutput
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.blame import blamed_on
from acdir_server.decoding.probe import MIN_ALLOWED_MASS
from acdir_server.decoding.remask import ANSWER_SIZE, CertainVerdict, Rule, answer
from acdir_server.decoding.rows import Kind, LogitRows
from acdir_server.decoding.unmask import CURRENT_PROBABILITY
from acdir_server.decoding.window import WindowInputs, build_window, window_inputs

DEVICE_PICKS = 2  # Remasks that the device selects. The host selects any further ones.


class CheckGroup:
    """Sequences that one call of a rule checks."""

    kind: ClassVar[Kind] = Kind.VISIBLE

    def __init__(
        self,
        method: Method,
        rule: Rule,
        rows: LogitRows,
        members: list[int],
        width: int,
        embed: Callable[[Tensor], Tensor],
    ) -> None:
        self.method, self.rule, self.rows, self.members, self.embed = method, rule, rows, members, embed
        self.sequences = [cast(MaskedDiffusion, rows.sequences[index]) for index in members]
        self._lay_out(width)

    def _lay_out(self, width: int) -> None:
        """Set `row` and `present`, [sequences, width]: the logit rows that the rule reads."""
        rows, columns = self.rows, np.arange(width)
        self.present = columns < rows.sizes[self.members, self.kind, None]
        # Padding repeats the sequence's own first token, so a NaN cannot leak into another sequence.
        self.row = rows.kind_starts[self.members, self.kind, None] + columns * self.present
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
            self.rule, self.method, self.sequences, self.positions, self.tokens, choices, hidden, given
        )
        with blamed_on("remask method", self.method.name):
            verdict = self.rule.judge(window) if act is answer else self.rule.judge_in_graph(window)
            action = act(verdict, window.allowed, window.visible.distance, window.controls)
            count = [verdict.wanted[:, None]] if isinstance(verdict, CertainVerdict) else []
            return torch.cat([each.float() for each in (action, verdict.token_scores, window.allowed, *count)], dim=1)

    def read(self, answers: np.ndarray, choices: np.ndarray) -> list[Check]:
        checks, width = [], self.row.shape[1]
        for index, (count, candidates, log_probability, *picks) in enumerate(answers[:, :ANSWER_SIZE].tolist()):
            sequence, scores = self.sequences[index], answers[index, ANSWER_SIZE : ANSWER_SIZE + width]
            columns = [int(column) for column in picks[: int(count)]]
            if count == DEVICE_PICKS and sequence.remask_room > DEVICE_PICKS:
                columns += self._further_picks(answers[index], columns, int(candidates))[
                    : sequence.remask_room - DEVICE_PICKS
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
            return others[: max(int(wanted[0]) - DEVICE_PICKS, 0)]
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
        arrays, pairs = super().arrays(), list(zip(self.sequences, self.positions, strict=True))
        arrays["distance"].fill(0)
        unforced = np.stack([sequence.unforced_probability()[own] for sequence, own in pairs])
        is_raised = unforced < MIN_ALLOWED_MASS * arrays["commit_probability"]  # The gate saw the raised probability.
        arrays["commit_probability"] = unforced
        arrays["gate_score"] = np.stack([sequence.canvas.gate_score[own] for sequence, own in pairs]) * ~is_raised
        return arrays

    def judge(
        self, choices: Tensor, hidden: Tensor | None, given: WindowInputs[Tensor], act: Callable[..., Tensor] = answer
    ) -> Tensor:
        """Return, for each sequence, the probability that its answer is right, its token scores, and any blame."""
        window = build_window(
            self.rule, self.method, self.sequences, self.positions, self.tokens, choices, hidden, given
        )
        seen, at_commit = window.visible, given["commit_probability"]
        seen = replace(
            seen,
            commit_probability=torch.where(at_commit.isnan(), seen.probability, at_commit),
            embedding=self.embed(given["token"]),
            gate_score=given["gate_score"],
        )
        with blamed_on("remask method", self.method.name):
            verdict = self.rule.judge_answer(replace(window, visible=seen))
            parts = [verdict.logit.float().sigmoid()[:, None], verdict.token_scores, verdict.blame]
            return torch.cat([each.float() for each in parts if each is not None], dim=1)

    def deliver(self, answers: np.ndarray, choices: np.ndarray, outputs: list[StepOutput]) -> None:
        for owner, own, present in zip(self.members, answers, self.present, strict=True):
            by_token = np.nan_to_num(own[1:].reshape(-1, len(present))[:, present])
            outputs[owner].judgement = Judgement(float(own[0]), *by_token)
            outputs[owner].finite &= math.isfinite(own[0])
