"""LLaDA2.1's editing: while a block is open, a step may also replace its committed tokens."""

from collections.abc import Sequence

import numpy as np

from acdir_server.decoding.algorithms.base import Commit


class BlockEditor:
    """Edits one block. A full block gets up to `max_passes` more passes, stopping at the first without an edit."""

    def __init__(self, threshold: float, max_passes: int) -> None:
        self.done = False
        self._threshold = float(np.float32(threshold))  # Confidences are float32.
        self._passes_left = max_passes

    def select(self, candidates: Sequence[Commit], canvas: np.ndarray) -> list[Commit]:
        return [
            edit for edit in candidates if edit.confidence > self._threshold and edit.token != canvas[edit.position]
        ]

    def note_pass(self, was_full: bool, is_full: bool, edited: bool) -> None:
        self._passes_left -= was_full
        self.done = self.done or (is_full and (self._passes_left <= 0 or (was_full and not edited)))
