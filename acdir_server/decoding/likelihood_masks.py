"""The masks from which a continuation's likelihood bound is computed.

For n tokens, let s(M) be the sum of log-probabilities over a masked set M. The bound is the mean over the counts
c = 1..n of (n / c) times the mean of s(M) over all sets of size c. A block-causal model sums the bound over blocks.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np


class Stratum(NamedTuple):
    """Masks sampled from one block for one mask count, or for a range of counts."""

    start: int  # The block's offset in the continuation.
    masks: np.ndarray  # [draws, tokens of the block] of booleans.
    weight: float  # The fraction of the block's counts that this stratum covers.
    unseen: float  # The fraction of possible masks not drawn: the finite population correction.


def draw_strata(blocks: Sequence[range], samples: int, seed: int) -> list[Stratum]:
    """Return all masks if at most `samples` exist. Otherwise draw `samples`, or two per block if several need more."""
    generator, strata = np.random.default_rng(seed % 2**64), []
    for done, block in enumerate(sorted(blocks, key=len)):
        budget = max(samples // (len(blocks) - done), min(len(blocks), 2))
        by_count = budget >= min(2 * len(block), 2 ** len(block) - 1)
        block_strata = list((_by_count if by_count else _by_runs_of_counts)(block, budget, generator))
        samples -= sum(len(stratum.masks) for stratum in block_strata)
        strata += block_strata
    return strata


def estimate(strata: Sequence[Stratum], sums: Sequence[np.ndarray]) -> tuple[float, float | None]:
    """Return the bound and its standard error, given s(M) for every mask. A single draw has no standard error."""
    bound, variance = 0.0, 0.0
    for stratum, mask_sums in zip(strata, sums, strict=True):
        values = stratum.weight * mask_sums * stratum.masks.shape[1] / stratum.masks.sum(axis=1)
        bound += values.mean()
        if stratum.unseen:
            variance += stratum.unseen * values.var(ddof=1) / len(values) if len(values) > 1 else math.nan
    return float(bound), None if math.isnan(variance) else math.sqrt(variance)


def _by_count(block: range, budget: int, generator: np.random.Generator) -> Iterator[Stratum]:
    """Yield a stratum per count, splitting the budget evenly. A count with few sets passes on its unused draws."""
    size = len(block)
    for done, count in enumerate(sorted(range(1, size + 1), key=lambda count: min(count, size - count))):
        possible = math.comb(size, count)
        draws = min(possible, budget // (size - done))
        budget -= draws
        if possible <= 2 * draws:
            every = list(combinations(range(size), count))
            sets = [every[index] for index in sorted(generator.permutation(possible)[:draws])]
        else:
            distinct: dict[tuple[int, ...], None] = {}
            while len(distinct) < draws:
                distinct[tuple(sorted(generator.permutation(size)[:count].tolist()))] = None
            sets = list(distinct)
        masks = np.zeros((draws, size), bool)
        np.put_along_axis(masks, np.array(sets), True, axis=1)
        yield Stratum(block.start, masks, 1 / size, 1 - draws / possible)


def _by_runs_of_counts(block: range, budget: int, generator: np.random.Generator) -> Iterator[Stratum]:
    """Yield a stratum per range of counts, with two draws at random counts. Used when two per count is too many."""
    size = len(block)
    for counts in np.array_split(np.arange(1, size + 1), max(budget // 2, 1)):
        masks = np.array([generator.permutation(size) < count for count in generator.choice(counts, min(budget, 2))])
        yield Stratum(block.start, masks, len(counts) / size, 1.0)
