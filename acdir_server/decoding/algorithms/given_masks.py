"""Each masked token's log-probability under masks that the request gives, as RL trainers need it."""

from collections.abc import Sequence

import numpy as np

from acdir_server.decoding.algorithms.base import DecodingContext
from acdir_server.decoding.algorithms.likelihood import MaskedBlock, MaskedLikelihood
from acdir_server.jobs import Job, Likelihood, Scoring


class GivenMaskLikelihood(MaskedLikelihood):
    """A mask takes one pass, or for a block-causal model one for each block that it touches."""

    def __init__(self, job: Job, scoring: Scoring, context: DecodingContext) -> None:
        super().__init__(job, scoring, context)
        self._logprobs: list[list[np.ndarray]] = []  # For each continuation and mask, by rising position.

    def likelihoods(self) -> list[Likelihood]:
        scoring, found = self.scoring, []
        for item, masks in enumerate(scoring.given_masks):
            pairs = zip(self._logprobs[item], masks, strict=True)
            by_mask = [logprobs[np.argsort(mask).argsort()].tolist() for logprobs, mask in pairs]
            total, tokens = sum(map(sum, by_mask)), len(scoring.continuations[item])
            found.append(Likelihood(scoring.indices[item], total, 0.0, self._is_greedy[item], tokens, by_mask))
        return found

    def _draw_masks(self) -> None:
        for item, masks in enumerate(self.scoring.given_masks):
            self._logprobs.append([self._add_mask(item, mask) for mask in masks])
            if self.scoring.is_greedy:
                self._begin_greedy_block(item, 0)

    def _add_mask(self, item: int, positions: Sequence[int]) -> np.ndarray:
        """Queue the mask's blocks, and return the array that their passes fill."""
        is_masked, logprobs = np.zeros(len(self._continuations[item]), bool), np.zeros(len(positions))
        is_masked[list(positions)] = True
        ordered, done = np.flatnonzero(is_masked), 0
        for block in self._blocks(len(is_masked)):
            own = is_masked[block.start : block.stop]
            if count := int(own.sum()):
                self._add(MaskedBlock(item, block.start, own, logprobs[done : done + count], ordered[:done]))
                done += count
        return logprobs

    def _score(self, logprobs: Sequence[float]) -> Sequence[float]:
        return logprobs
