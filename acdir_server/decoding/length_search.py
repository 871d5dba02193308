"""Finds the length of the hole between a prompt and its suffix, from the actor's own predictions.

1. A *survey* shows the actor a hole that is too wide. The actor tends to write what is missing and then to go on with
   the suffix. So a length's `fit` is the mean log-probability of the suffix's first tokens after that many masks.
   One segment scores every length. A wider survey follows if no length fits well.
2. A *comparison* shows the actor a hole of each length that fits about as well as the best. Its `confidence` is the
   mean log-probability of the likeliest tokens, which drops when a hole is too narrow or too wide for its text.
"""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from acdir_server.decoding.algorithms.base import Commit
from acdir_server.jobs import Hole
from acdir_server.text.prompts import Prompt
from acdir_server.text.special_ids import SpecialIds

LONGEST_HOLE = 128  # One pass says little about positions that lie further into a run of masks.
_SURVEYS = ((24, 6), (LONGEST_HOLE, 2))  # The longest length that each covers, and how many of them it may nominate.
_GOOD_FIT = math.log(0.5)
_FIT_MARGIN = 2.0  # Lengths that fit worse than the best by this many nats a token are not compared.
_WIDENING_MARGIN = 1.0  # A wider survey must do better by this much, since a long hole invites confident repetition.
_FIT_WEIGHT = 0.25  # Beside a confidence's weight of 1.
_LOWEST_LOGPROB = -30.0


class Query(NamedTuple):
    """A sequence to compute, and for each logit row a position after the prompt and a token."""

    tokens: np.ndarray
    positions: np.ndarray
    asked: np.ndarray


class Answer(NamedTuple):
    """For each row of a query: the asked token's log-probability, and the actor's own choice."""

    logprobs: Sequence[float]
    choices: Sequence[Commit]


class LengthSearch:
    def __init__(self, prompt: Prompt, hole: Hole, shortest: int, longest: int, special: SpecialIds) -> None:
        """The search may return more than `longest`, which then tells that the reply is cut short."""
        self.fits: dict[int, float] = {}
        self.scores: dict[int, float] = {}  # Of the nominated lengths. The highest wins.
        self._prompt, self._hole, self._special = prompt, hole, special
        self._shortest, self._longest = shortest, longest

    def run(self) -> Generator[list[Query], list[Answer], int]:
        """Yield the queries of each stage, receive their answers, and return the length."""
        nominees: list[int] = []
        first = self._shortest
        for widest, places in _SURVEYS:
            if lengths := range(first, min(widest, self._hole.room) + 1):
                (answer,) = yield [self._survey(lengths)]
                fits = np.maximum(answer.logprobs, _LOWEST_LOGPROB).reshape(len(lengths), -1).mean(axis=1)
                to_beat = max(self.fits.values(), default=-math.inf) + _WIDENING_MARGIN
                self.fits |= zip(lengths, fits.tolist(), strict=True)
                best = sorted(lengths, key=lambda length: -self.fits[length])[:places]
                nominees += [length for length in best if self.fits[length] > to_beat]
                first = lengths.stop
                if fits.max() >= _GOOD_FIT or first > self._longest:
                    break
        least_fit = max(self.fits.values()) - _FIT_MARGIN
        nominees = sorted(length for length in nominees if self.fits[length] >= least_fit)
        # What follows an empty hole is the suffix, so its fit stands in for a confidence.
        confidences = {length: self.fits[length] for length in nominees}
        if len(nominees) > 1:
            compared = [length for length in nominees if length]
            answers = yield [self._comparison(length) for length in compared]
            confidences |= zip(compared, map(self._confidence, answers), strict=True)
        self.scores = {length: confidences[length] + _FIT_WEIGHT * self.fits[length] for length in nominees}
        return max(nominees, key=self.scores.__getitem__)

    def _survey(self, lengths: range) -> Query:
        anchor, suffix = self._hole.anchor, self._prompt.suffix_ids
        masks = lengths[-1] + len(anchor)
        if masks > self._hole.room:  # The anchor's masks take the place of its tokens, so that the sequence fits.
            suffix = suffix[len(anchor) :]
        positions = np.add.outer(lengths, np.arange(len(anchor))).ravel()
        return Query(self._sequence(masks, suffix), positions, np.tile(anchor, len(lengths)))

    def _comparison(self, length: int) -> Query:
        return Query(self._sequence(length, self._prompt.suffix_ids), np.arange(length), np.zeros(length, np.int64))

    def _confidence(self, answer: Answer) -> float:
        """An actor pads with end tokens very confidently, so they count against a length."""
        ends = self._special.ends
        return float(np.mean([_LOWEST_LOGPROB if each.token in ends else each.logprob for each in answer.choices]))

    def _sequence(self, masks: int, suffix: Sequence[int]) -> np.ndarray:
        return np.array([*self._prompt.ids, *[self._special.mask] * masks, *suffix], np.int32)
