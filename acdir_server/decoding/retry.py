"""How an answer is decoded again after the judge scored it too low."""

import math
from dataclasses import dataclass

import numpy as np

from acdir_server.settings import RequestSettings


@dataclass(frozen=True)
class Retry:
    """A restart samples and also changes the commit order, since sampling alone repeats a confident mistake."""

    temperature: float = 1.0  # A restart's minimum temperature.
    postponed_share: float = 0.2  # The fraction of positions that are committed last in their block.
    masked_share: float = 1.0  # The fraction of the reply to mask again. Positions after the reply are always masked.
    confidence_threshold: float = 0.99  # A retry's maximum threshold. A higher one would only cost passes.
    gate_threshold: float = 0.97  # The same under `unmask_policy: critic`, whose scores are lower than confidences.

    def settings(self, own: RequestSettings) -> RequestSettings:
        """Return a restart's settings. An override must not change the canvas, the schedule or the methods."""
        return self.backtrack_settings(own).model_copy(update={"temperature": max(own.temperature, self.temperature)})

    def backtrack_settings(self, own: RequestSettings) -> RequestSettings:
        """Return the settings of a try that backtracks. It need not sample, since the ban changes it."""
        most = self.gate_threshold if own.unmask_policy == "critic" else self.confidence_threshold
        return own.model_copy(update={"confidence_threshold": min(own.confidence_threshold, most)})

    def postponed(self, uniform_noise: np.ndarray) -> set[int]:
        """Return the positions that stay masked until the rest of their block is committed."""
        return set(np.flatnonzero(uniform_noise < self.postponed_share).tolist())

    def reopened(self, token_scores: np.ndarray, gumbel_noise: np.ndarray) -> np.ndarray:
        """Return the positions to mask: at least one, drawn in proportion to the judge's odds of being wrong."""
        count = max(math.ceil(self.masked_share * len(token_scores)), 1)
        return np.argsort(-(token_scores + gumbel_noise), kind="stable")[:count]
