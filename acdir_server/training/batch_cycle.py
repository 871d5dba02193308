"""Reuses batches, because building one takes actor passes that cost far more than the critic's training step."""

import random
from collections.abc import Callable
from typing import Generic, TypeVar

from acdir_server.decoding.schedule import divide_up

Batch = TypeVar("Batch")


class BatchCycle(Generic[Batch]):
    """Serves batches in rounds. A round caches as many batches as memory allows, and uses each `reuse` times.

    A step's batch depends only on the step number, so a resumed run rebuilds the same batches.
    """

    def __init__(self, steps: int, reuse: int, max_kept: int) -> None:
        batches = max(divide_up(steps, reuse), 1)
        rounds = divide_up(batches, max_kept)
        self._steps, self._reuse, self._size = steps, reuse, divide_up(batches, rounds) if reuse > 1 else 1
        self._kept: dict[int, Batch] = {}

    def batch(self, step: int, make: Callable[[int], Batch]) -> Batch:
        """Return the step's batch. `make(number)` builds a batch that is not cached."""
        epoch, place = divmod(step, self._size)
        first = epoch // self._reuse * self._size
        number = first + random.Random(epoch).sample(range(self._size), self._size)[place]
        self._kept = {key: batch for key, batch in self._kept.items() if key >= first}
        if number not in self._kept:
            self._kept[number] = make(number)
        batch = self._kept[number]
        if step + 1 == self._steps:
            self._kept.clear()
        return batch
