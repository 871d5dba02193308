"""A run's time limit, which holds across restarts."""

import math
import time


class Clock:
    def __init__(self, max_minutes: float | None) -> None:
        self._limit, self._started = 60 * (max_minutes or math.inf), time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def resume(self, seconds: float) -> None:
        """Move the clock on to the time that a checkpoint recorded."""
        self._started = min(self._started, time.monotonic() - seconds)

    def deadline(self, share: float) -> float:
        """Return the value of `time.monotonic` at which this share of the limit is spent."""
        return self._started + share * self._limit
