"""How a try differs from the one that the judge doubted."""

import math
from dataclasses import dataclass

import numpy as np

from acdir_server.settings import RequestSettings


@dataclass(frozen=True)
class Retry:
    """An actor that is sure of a mistake repeats it, even when it samples. So a retry also commits in another order."""

    temperature: float = 1.0  # The least that a retry samples at.
    postponed_share: float = 0.2  # Of the positions. They are committed last in their block, however confident.
    masked_share: float = 1.0  # Of the reply's tokens. What follows the reply is always masked.
    confidence_threshold: float = 0.99  # The most that a retry asks of a token. More would only cost passes.

    def settings(self, own: RequestSettings) -> RequestSettings:
        """It may change how tokens are drawn and committed, but not the canvas, the schedule or the methods."""
        temperature = max(own.temperature, self.temperature)
        threshold = min(own.confidence_threshold, self.confidence_threshold)
        return own.model_copy(update={"temperature": temperature, "confidence_threshold": threshold})

    def postponed(self, uniform_noise: np.ndarray) -> set[int]:
        """The positions that stay masked until the rest of their block is committed."""
        return set(np.flatnonzero(uniform_noise < self.postponed_share).tolist())

    def reopened(self, token_scores: np.ndarray, gumbel_noise: np.ndarray) -> np.ndarray:
        """The reply's positions to mask: at least one, drawn in proportion to the judge's odds that they are wrong."""
        count = max(math.ceil(self.masked_share * len(token_scores)), 1)
        return np.argsort(-(token_scores + gumbel_noise), kind="stable")[:count]
