"""The checks of one pass: gather each sequence's window, ask its rule, and read the answer back."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from acdir_server.decoding.noise import Use, uniform
from acdir_server.decoding.remask import Controls, Rule, Window, answer
from acdir_server.decoding.rows import Rows
from acdir_server.decoding.sequence import Check, Remask
from acdir_server.decoding.unmask import CURRENT_PROBABILITY, TOKEN
from acdir_server.networks.critic import COUNTS, WINDOWS, VisibleSet
from acdir_server.settings import MAX_REMASKS_PER_POSITION


def group_checks(rows: Rows, rules: Mapping[str, Rule], widths: Sequence[int]) -> list["CheckGroup"]:
    """A group is padded to its widest window, and on to the next of `widths`. So very wide ones are kept apart."""
    members = defaultdict(list)
    for index, (sequence, turn) in enumerate(zip(rows.sequences, rows.turns, strict=True)):
        if turn.visible:
            members[sequence.settings.remask_method, (len(turn.visible) // 128).bit_length()].append(index)
    return [CheckGroup(method, rules[method], rows, indices, widths) for (method, _), indices in members.items()]


class CheckGroup:
    def __init__(self, method: str, rule: Rule, rows: Rows, members: list[int], widths: Sequence[int]) -> None:
        self.method = method
        self.rule = rule
        self.rows = rows
        self.members = members
        self.sequences = [rows.sequences[index] for index in members]
        counts = np.array([len(rows.turns[index].visible) for index in members])[:, None]
        widest = max(counts.max(), 2)
        columns = np.arange(next((width for width in widths if width >= widest), widest))
        self.present = columns < counts
        # Padding repeats the sequence's own first token, so not even a NaN can cross to a neighbour.
        self.row = rows.stops[members, None] - counts + columns * self.present
        self.positions, self.tokens = rows.position[self.row], rows.token[self.row]

    def arrays(self) -> dict[str, np.ndarray]:
        """What `judge` is given, with a row for each sequence."""
        return self._token_arrays() | self._sequence_arrays()

    def judge(
        self, choices: Tensor, hidden: Tensor | None, given: Mapping[str, Tensor], act: Callable[..., Tensor] = answer
    ) -> Tensor:
        """The rule's `answer` on the device, from what `unmask` returned and the hidden states of all rows."""
        window = self._window(choices, hidden, given)
        return act(self.rule.judge(window), window.allowed, window.visible.distance, window.controls)

    def read(self, answers: np.ndarray, choices: np.ndarray) -> list[Check]:
        checks = []
        for index, (count, candidates, log_probability, *picks) in enumerate(answers.tolist()):
            remasks = []
            for column, score in zip(picks[: int(count)], picks[2:], strict=False):
                row = self.row[index, int(column)]
                probability = float(choices[row, CURRENT_PROBABILITY])
                remasks.append(Remask(int(self.rows.position[row]), int(self.rows.token[row]), probability, score))
            checks.append(Check(remasks, int(candidates), log_probability))
        return checks

    def _window(self, choices: Tensor, hidden: Tensor | None, given: Mapping[str, Tensor]) -> Window:
        own = choices[given["row"]]
        probability, agrees = own[..., CURRENT_PROBABILITY], own[..., TOKEN] == given["token"]
        # With both gates on, either admits a token.
        admitted = (probability < given["below"]) | (given["disagree_only"] & ~agrees)
        visible = VisibleSet(
            hidden=hidden[given["row"]] if hidden is not None and self.rule.needs_hidden else choices[:0],
            probability=probability,
            agrees=agrees,
            **{name: given[name] for name in ("present", "commit_probability", "age", "distance", "time")},
        )
        return Window(
            visible=visible,
            allowed=given["eligible"] & admitted,
            controls=Controls(**{name: given[name] for name in Controls.__dataclass_fields__}),
            jobs=[sequence.job for sequence in self.sequences],
            passes=[sequence.passes for sequence in self.sequences],
            positions=self.positions,
            tokens=self.tokens,
            **{name: given[name] for name in ("noise", "chance", "threshold", "rate")},
        )

    def _token_arrays(self) -> dict[str, np.ndarray]:
        probability, age, distance = np.empty((3, *self.row.shape), np.float32)
        eligible = self.present.copy()
        for index, (sequence, positions) in enumerate(zip(self.sequences, self.positions, strict=True)):
            probability[index] = sequence.commit_probability[positions]
            age[index] = sequence.passes - sequence.commit_pass[positions]
            distance[index] = sequence.checked_block - positions // sequence.schedule.block_length
            eligible[index] &= sequence.times_remasked[positions] < MAX_REMASKS_PER_POSITION
            if sequence.transcript.end:  # What follows the end of the reply is not worth a pass.
                eligible[index] &= positions < sequence.transcript.end.reach
        return {
            "row": self.row,
            "token": self.tokens,
            "present": self.present,
            "eligible": eligible,
            "commit_probability": probability,
            "age": age,
            "distance": distance,
        }

    def _sequence_arrays(self) -> dict[str, np.ndarray]:
        settings = [sequence.settings for sequence in self.sequences]
        keys = self.rows.keys[self.members, None]
        joint = np.array([each.deterministic_joint_argmax for each in settings])
        sampled = (~joint & np.array([each.temperature > 0 for each in settings]))[:, None]
        heads = uniform(keys, np.arange(COUNTS + WINDOWS + 1), Use.REMASK_HEADS)
        head_noise = sampled * _gumbel(heads[:, 1:])
        disagree_only = np.array([each.remask_candidate_disagree_only for each in settings])
        below = np.array([each.remask_candidate_max_confidence for each in settings])
        return {
            "time": np.array([sequence.masked_share for sequence in self.sequences]),
            "room": np.array([sequence.remask_room for sequence in self.sequences]),
            "window": np.array([max(each.force_remask_window, 0) for each in settings]),
            "joint": joint.astype(np.float32),
            "count_bias": np.array([each.count_logit_bias or (0.0,) * COUNTS for each in settings]),
            "count_noise": head_noise[:, :COUNTS],
            "window_noise": head_noise[:, COUNTS:],
            "token_noise": sampled * _gumbel(uniform(keys, self.positions, Use.REMASK_SET)),
            "noise": uniform(keys, self.positions, Use.RULE),
            "chance": heads[:, 0],
            "threshold": np.array([each.remask_threshold for each in settings]),
            "rate": np.array([each.remask_rate for each in settings]),
            "disagree_only": disagree_only[:, None],
            "below": np.where(disagree_only | (below > 0), below, np.inf)[:, None],
        }


def _gumbel(uniform_noise: np.ndarray) -> np.ndarray:
    return -np.log(-np.log(uniform_noise))
