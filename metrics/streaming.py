"""Statistics of an unbounded stream, in constant memory."""

import bisect
import math
from collections import Counter


class Histogram:
    """Percentiles to within 0.5%, from counts in buckets that widen geometrically."""

    _STEP = math.log(1.01)
    _SMALLEST, _LARGEST = 1e-6, 1e9

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._low, self._high = math.inf, -math.inf

    def add(self, value: float) -> None:
        self._counts[round(math.log(min(max(value, self._SMALLEST), self._LARGEST)) / self._STEP)] += 1
        self._low, self._high = min(self._low, value), max(self._high, value)

    def percentile(self, point: float) -> float | None:
        """Return the least value that `point` percent of the values do not exceed. None if there are none."""
        rank = math.ceil(self._counts.total() * point / 100)
        if self._counts and rank >= self._counts.total():
            return self._high
        for bucket in sorted(self._counts):
            rank -= self._counts[bucket]
            if rank <= 0:
                return min(max(math.exp(bucket * self._STEP), self._low), self._high)
        return None


class BusyTime:
    """The time during which at least one request was under way: overlaps count once, and pauses not at all."""

    _MAX_SPANS = 256

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []  # Sorted and disjoint.
        self._idle = 0.0  # The total of the gaps that were merged to keep the list short.

    def add(self, start: float, end: float) -> None:
        spans = self._spans
        first = bisect.bisect_left(spans, start, key=lambda span: span[1])
        last = bisect.bisect_right(spans, end, key=lambda span: span[0])
        if first < last:
            start, end = min(start, spans[first][0]), max(end, spans[last - 1][1])
        spans[first:last] = [(start, max(start, end))]
        if len(spans) > self._MAX_SPANS:
            # Requests are logged as they end, so the oldest pause is the least likely to be filled by a later one.
            self._idle += spans[1][0] - spans[0][1]
            spans[:2] = [(spans[0][0], spans[1][1])]

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self._spans) - self._idle

    @property
    def end(self) -> float:
        return self._spans[-1][1] if self._spans else 0.0


def ratio(top: float | None, bottom: float | None) -> float | None:
    """Return `top / bottom`, or None if either is unknown or `bottom` is 0."""
    return top / bottom if top is not None and bottom else None
