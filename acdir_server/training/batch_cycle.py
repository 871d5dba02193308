"""Reusing examples. Making one takes passes of the actor, which cost far more than training the critic on it."""

import random
from collections.abc import Callable
from typing import Generic, TypeVar

from acdir_server.decoding.schedule import divide_up

Batch = TypeVar("Batch")
_KEPT_BYTES = 2**31


class BatchCycle(Generic[Batch]):
    """Steps go in rounds. A round keeps as many batches as memory allows, and goes through them `reuse` times.

    Which batch a step gets depends on its number alone, so a resumed run makes the same ones again.
    """

    def __init__(self, steps: int, reuse: int, batch_bytes: int) -> None:
        batches = max(divide_up(steps, reuse), 1)
        rounds = divide_up(batches, max(_KEPT_BYTES // batch_bytes, 1))
        self._steps, self._reuse, self._size = steps, reuse, divide_up(batches, rounds) if reuse > 1 else 1
        self._kept: dict[int, Batch] = {}

    def batch(self, step: int, make: Callable[[int], Batch]) -> Batch:
        """`make` builds the batch with a given number."""
        epoch, place = divmod(step, self._size)
        first = epoch // self._reuse * self._size
        number = first + random.Random(epoch).sample(range(self._size), self._size)[place]
        self._kept = {each: batch for each, batch in self._kept.items() if each >= first}
        if number not in self._kept:
            self._kept[number] = make(number)
        batch = self._kept[number]
        if step + 1 == self._steps:
            self._kept.clear()
        return batch
