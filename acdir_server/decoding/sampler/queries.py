"""What a sampler asks of a pass, and what it gets back. Positions count from the start of the canvas."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Predict:
    """Asks for the actor's predictions at some positions, which may repeat."""

    positions: ArrayLike
    scored: ArrayLike | None = None  # One token, or one for each position. The default is the token that is there.
    tokens: ArrayLike | None = None  # Another canvas of the same length, to read in place of the request's.


@dataclass(frozen=True)
class Shadow:
    """Asks for predictions from extra masks at a block's positions, which score the canvas's tokens there.

    Each extra mask attends to the others, and to the whole sequence except the token that it predicts. The canvas
    attends to none of them. On Dream, a copy of the token before each mask predicts it, and attends as that mask does.
    """

    block: range


Query = Predict | Shadow


@dataclass(frozen=True)
class Predictions:
    """Arrays with an entry for each position of a query. Indexing selects entries, as in NumPy."""

    position: np.ndarray
    token: np.ndarray  # The token that a commit would write: the likeliest one, or the one that was sampled.
    confidence: np.ndarray  # The probability of `token`.
    scored_probability: np.ndarray
    entropy: np.ndarray  # In nats.
    top_probability: np.ndarray
    runner_up: np.ndarray
    runner_up_probability: np.ndarray
    commits: np.ndarray  # Of `Commit` objects, which hold the log-probabilities of the reply.

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, selection: Any) -> Self:
        return type(self)(*(values[np.atleast_1d(np.arange(len(self))[selection])] for values in vars(self).values()))

    def most_confident(self, count: int) -> Self:
        """Return the `count` entries of highest confidence. Ties go to the earlier entry."""
        return self[np.argsort(-self.confidence, kind="stable")[: max(count, 0)]]


def indices(values: ArrayLike, size: int, name: str) -> np.ndarray:
    """Return positions or token ids as a new flat array, after checking that all are integers below `size`."""
    array = np.array(values, ndmin=1)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be integers in one dimension, not {array.dtype} of shape {array.shape}")
    if array.size and not 0 <= array.min() <= array.max() < size:
        raise IndexError(f"{name} must be from 0 to {size - 1}, not {array.min()} to {array.max()}")
    return array.astype(np.int64)
