"""An actor's training schedule, which follows the steps or the clock, whichever is further along."""

import math
import time

from torch import Tensor

from acdir_server.training.progress import Progress

_MOST_WARMUP_SHARE, _DECAY_SHARE = 0.1, 0.6
_STEPS_BETWEEN_SYNCS = 32


class Schedule:
    """Counts the steps, and logs their mean loss. Each step adds its loss to `loss_sum`, on the device."""

    def __init__(
        self, steps: int, deadline: float, warmup_steps: int, loss_sum: Tensor, step: int = 0, share: float = 0
    ) -> None:
        """`deadline` is a value of `time.monotonic`. A resumed run gives its `step`, and the `share` that is done."""
        self.step, self.share, self.loss = step, share, math.nan
        self._steps, self._deadline, self._warmup_steps, self._loss_sum = steps, deadline, warmup_steps, loss_sum
        self._first_share, self._first_step_ended, self._logged_step = share, 0.0, step
        self._progress = Progress("training", step, steps, deadline)

    @property
    def is_over(self) -> bool:
        return self.share >= 1

    @property
    def rate_share(self) -> float:
        """The next step's multiplier of the learning rate: warm-up, a plateau, then linear decay."""
        warmup = max((self.step + 1) / self._warmup_steps, self.share / _MOST_WARMUP_SHARE)
        return min(1, warmup, (1 - self.share) / _DECAY_SHARE)

    def advance(self) -> None:
        """Note that a step was taken."""
        self.step += 1
        if self.step % _STEPS_BETWEEN_SYNCS == 0:
            self._loss_sum.item()  # Synchronise, so that the clock measures the device's progress.
        now = time.monotonic()
        start = self._first_step_ended = self._first_step_ended or now  # The first step may compile.
        elapsed = (now - start) / (self._deadline - start) if now < self._deadline else math.inf
        self.share = min(max(self.step / self._steps, self._first_share + (1 - self._first_share) * elapsed), 1)
        if self.is_over or self._progress.due(self.step):
            self.loss = self._loss_sum.item() / (self.step - self._logged_step)
            self._loss_sum.zero_()
            self._logged_step = self.step
            self._progress.show(self.step, f"loss {self.loss:.4f}", self.is_over)
