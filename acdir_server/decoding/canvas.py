"""A reply's tokens and per-position state."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from acdir_server.decoding.algorithms.base import Commit
from acdir_server.text.prompts import Prompt


class Canvas:
    """Positions count from the first token after the prompt. Undecided positions hold `filler`."""

    def __init__(self, prompt: Prompt, length: int, filler: int) -> None:
        parts = (prompt.ids, np.full(length, filler), prompt.suffix_ids)
        self.sequence = np.concatenate([np.asarray(part, np.int32) for part in parts])  # The model's input.
        self.decided = np.zeros(length, bool)
        self.commits: dict[int, Commit] = {}  # Each position's last commit, which outlasts a remask.
        self.remasked: dict[int, int] = {}  # The positions that await a refill, and the tokens that they held.
        self.commit_probability = np.zeros(length, np.float32)
        self.gate_score = np.zeros(length, np.float32)
        self.commit_pass = np.zeros(length, np.int32)
        self.times_remasked = np.zeros(length, np.int32)
        self._offset, self._filler = len(prompt.ids), filler

    def __len__(self) -> int:
        return len(self.decided)

    @property
    def tokens(self) -> np.ndarray:
        return self.sequence[self._offset : self._offset + len(self.decided)]

    def decided_between(self, start: int, stop: int) -> np.ndarray:
        return np.flatnonzero(self.decided[start:stop]) + start

    def write(self, commit: Commit, pass_index: int) -> None:
        position = commit.position
        self.sequence[self._offset + position], self.decided[position] = commit.token, True
        self.commits[position] = commit
        self.commit_probability[position], self.commit_pass[position] = math.exp(commit.logprob), pass_index
        self.gate_score[position] = commit.gate_score

    def remask(self, position: int) -> None:
        """Mask a committed token again, for the next pass to refill."""
        self.remasked[position] = self.sequence.item(self._offset + position)
        self.sequence[self._offset + position], self.decided[position] = self._filler, False
        self.times_remasked[position] += 1

    def erase(self, positions: Sequence[int]) -> None:
        """Reset positions to their state before any commit."""
        self.tokens[positions], self.decided[positions] = self._filler, False
        for position in positions:
            del self.commits[position]
            self.remasked.pop(position, None)

    def insert(self, position: int, count: int) -> None:
        """Insert undecided positions before `position`, and move the later ones."""

        def moved(at: int) -> int:
            return at + count * (at >= position)

        self.sequence = np.insert(self.sequence, [self._offset + position] * count, self._filler)
        for name in ("decided", "commit_probability", "gate_score", "commit_pass", "times_remasked"):
            setattr(self, name, np.insert(getattr(self, name), [position] * count, 0))
        self.commits = {moved(at): commit._replace(position=moved(at)) for at, commit in self.commits.items()}
        self.remasked = {moved(at): token for at, token in self.remasked.items()}

    def snapshot(self) -> Self:
        """Return a copy that shares no state with this canvas."""
        snapshot = copy(self)
        snapshot.restore(self)
        return snapshot

    def restore(self, snapshot: Self) -> None:
        """Copy a snapshot's state into this canvas. The snapshot can be restored again."""
        vars(self).update({name: copy(value) for name, value in vars(snapshot).items()})
