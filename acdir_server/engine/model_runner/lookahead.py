"""Encoding the next pass before the host has seen this one's result, so that the device does not wait for Python.

That is possible where the result changes only token ids, as under a block-causal model's fixed schedule. The device
writes its own commits into the next pass's ids. If the guess turns out wrong, it has only written keys and values that
the commits had made invalid anyway.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from acdir_server.decoding.algorithms.base import Work
from acdir_server.decoding.cache import View
from acdir_server.engine.model_runner.batch_builder import Packing


@dataclass(frozen=True)
class Lookahead:
    packing: Packing
    states: Sequence[Tensor]
    guesses: dict[Work, tuple[int, int, View]]  # Each work's place in the packing, its first cache slot, and its view.

    def holds(self, work: Work, cache_start: int) -> bool:
        """Whether the work's next pass is the one that was encoded."""
        guess = self.guesses.get(work)
        return guess is not None and guess[1] == cache_start and guess[2][:3] == work.views[0][:3]

    def packing_of(self, works: Sequence[Work]) -> Packing:
        return self.packing.only([self.guesses[work][0] for work in works])
