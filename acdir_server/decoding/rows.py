"""The rows of a pass that get logits: the `LogitsRequest`s of all sequences, concatenated."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import chain
from typing import TypeVar

import numpy as np

from acdir_server.decoding.algorithms.base import DecodingAlgorithm, LogitsRequest
from acdir_server.decoding.noise import pass_keys
from acdir_server.settings import RequestSettings

Array = TypeVar("Array")  # A NumPy array on the host, and a tensor once uploaded.


class Kind(IntEnum):
    """The fields of a `LogitsRequest` that hold rows, in their order."""

    OPEN, REFILL, VISIBLE, JUDGED, CONTEXT, ASKED = range(6)


class LogitRows:
    def __init__(self, sequences: Sequence[DecodingAlgorithm]) -> None:
        self.sequences = sequences
        self.requests = requests = [sequence.logits_request() for sequence in sequences]
        self.keys = pass_keys(sequences)
        self.needs_unforced = list(map(_needs_unforced, sequences, requests))  # For each sequence.
        # [sequences, kinds]
        self.sizes = np.array(
            [
                (len(r.open), len(r.refills), len(r.visible), len(r.judged), len(r.context), len(r.asked))
                for r in requests
            ]
        )
        self.kind_starts = self.sizes.cumsum().reshape(self.sizes.shape) - self.sizes
        self.counts = self.sizes.sum(axis=1)
        self.starts = self.kind_starts[:, 0]
        self.stops = self.starts + self.counts

        # One entry for each row.
        self.owner = np.repeat(np.arange(len(sequences)), self.counts)
        self.place_in_request = np.arange(len(self.owner)) - self.starts[self.owner]
        self.kind = np.repeat(np.tile(np.arange(len(Kind)), len(sequences)), self.sizes.ravel())
        self.is_open, self.is_refill, self.is_visible = (self.kind == kind for kind in range(3))
        self.is_asked = self.kind == Kind.ASKED
        # Rows that a rule only reads are not sampled: they need only the argmax and the unmodified probabilities.
        self.writes = self.is_open | self.is_refill | self.is_asked
        self.segment, self.position = np.zeros((2, len(self.owner)), np.int64)
        self.token = np.empty(len(self.owner), np.int32)
        on_canvas = [[*r.open, *r.refills, *r.visible, *r.judged, *r.context] for r in requests]
        self.position[~self.is_asked] = list(chain.from_iterable(on_canvas))
        tokens = [(each.segments[0].tokens, each.offset) for each in sequences]
        self.token[~self.is_asked] = [
            own.item(offset + position)
            for (own, offset), wanted in zip(tokens, on_canvas, strict=True)
            for position in wanted
        ]
        if self.is_asked.any():
            asked = np.concatenate([request.asked for request in requests]).T
            self.segment[self.is_asked], self.position[self.is_asked], self.token[self.is_asked] = asked

    def writing_rows(self, owner: int) -> np.ndarray:
        """Return the rows whose tokens this sequence may write. A prefill's one row is only read."""
        if self.sequences[owner].segments[0].is_prefill:
            return np.empty(0, np.int64)
        return self.starts[owner] + np.flatnonzero(self.writes[self.starts[owner] : self.stops[owner]])

    def row_that_commits(self, sequence: DecodingAlgorithm, position: int) -> int:
        index = self.sequences.index(sequence)
        return self.starts[index] + (self.requests[index].open + self.requests[index].refills).index(position)

    def setting(self, read: Callable[[RequestSettings], float]) -> np.ndarray:
        """Return each row's value of a setting."""
        return np.array([read(sequence.settings) for sequence in self.sequences])[self.owner]


def _needs_unforced(sequence: DecodingAlgorithm, request: LogitsRequest) -> bool:
    """Return whether a judge will read commits whose probabilities the request's settings change in this pass."""
    if not sequence.context.judge:
        return False
    settings = sequence.settings
    if settings.logit_bias or settings.has_penalties or sequence.job.token_limits:
        return True
    return settings.min_tokens > 0 and any(
        position < settings.min_tokens for position in chain(request.open, request.refills, request.asked[:, 1])
    )
