"""Allocating the cache in contiguous ranges of slots, so that attention can read a sequence's keys in place."""

from bisect import insort


class SlotRanges:
    def __init__(self, size: int, rotate: bool = False) -> None:
        """First fit. With `rotate` the search starts after the last range taken, so freed ones stay intact longest."""
        self.size = size
        self._rotate = rotate
        self._cursor = 0
        self._taken: list[tuple[int, int]] = []

    @property
    def used(self) -> int:
        return sum(stop - start for start, stop in self._taken)

    def find(self, count: int) -> int | None:
        for start in dict.fromkeys((self._cursor, 0)):
            for taken_start, taken_stop in [*self._taken, (self.size, self.size)]:
                if taken_start - start >= count:
                    return start
                start = max(start, taken_stop)
        return None

    def take(self, count: int) -> int | None:
        start = self.find(count)
        if start is not None:
            insort(self._taken, (start, start + count))
            self._cursor = start + count if self._rotate else 0
        return start

    def give_back(self, start: int, count: int) -> None:
        self._taken.remove((start, start + count))
