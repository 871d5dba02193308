"""Logs a training stage's progress at intervals."""

import logging
import math
import time
from datetime import timedelta

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, stage: str, done: int, total: int, deadline: float = math.inf) -> None:
        """The stage ends early at `deadline`, a value of `time.monotonic`."""
        self.stage, self.first, self.total, self.deadline = stage, done, total, deadline
        self.started = self._shown = time.monotonic()
        if done < total:
            log.info("%s: %d/%d%s", stage, done, total, ", resuming" if done else "")

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES

    def due(self, done: int) -> bool:
        return done in (self.first + 1, self.total) or self.is_stale

    def show(self, done: int, figures: str = "", is_last: bool = False) -> None:
        self._shown = time.monotonic()
        seconds = self._shown - self.started
        seconds_each = seconds / max(done - self.first, 1)
        left = min(seconds_each * (self.total - done), max(self.deadline - self._shown, 0))
        timing = f"took {seconds:.1f} s" if is_last or done >= self.total else f"{timedelta(seconds=round(left))} left"
        log.info("%s: %d/%d, %s", self.stage, done, self.total, f"{figures}, {timing}" if figures else timing)
