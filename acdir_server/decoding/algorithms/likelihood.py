"""Scoring the continuations of one context. Continuations that are equal once masked share a segment."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from acdir_server.decoding.algorithms.base import Commit, DecodingContext, LogitsRequest, ScoringAlgorithm, StepOutput
from acdir_server.decoding.cache import Focus, Segment
from acdir_server.decoding.likelihood_masks import Stratum, draw_strata, estimate
from acdir_server.jobs import Job, Likelihood, Scoring

_MAX_MASKS_DRAWN_EARLY = 64
_NO_POSITIONS = np.empty(0, np.int64)


class MaskedBlock(NamedTuple):
    """One continuation, up to the end of one block, under one mask of that block."""

    item: int
    start: int
    mask: np.ndarray
    result: np.ndarray | None  # Receives the score. None marks a step of the greedy run.
    earlier: np.ndarray = _NO_POSITIONS  # Masked positions before the block.


class MaskedLikelihood(ScoringAlgorithm):
    def __init__(self, job: Job, scoring: Scoring, context: DecodingContext) -> None:
        super().__init__(job, context)
        self.scoring = scoring
        self._mask = context.special.mask
        self._continuations = [np.array(each, np.int32) for each in scoring.continuations]
        self._prompt, self._suffix = (np.array(ids, np.int32) for ids in (job.prompt.ids, job.prompt.suffix_ids))
        self.max_length = self.offset + max(map(len, self._continuations)) + len(self._suffix)
        self._cached = self._prompt  # The tokens that the KV cache was last computed for.
        self._has_draws = False
        self._strata: list[list[Stratum]] = []
        self._sums: list[list[np.ndarray]] = []
        self._is_greedy: list[bool | None] = [None] * len(self._continuations)
        self._pending: OrderedDict[bytes, list[MaskedBlock]] = OrderedDict()  # By a hash of the masked tokens.
        self._scheduled: list[tuple[bytes, list[MaskedBlock]]] = []  # The next pass's draws, by segment.

    @property
    def finished(self) -> bool:
        return self._has_draws and not self._pending

    @property
    def cost(self) -> int:
        """Before the first pass, estimate the cost of a job with many masks: drawing them would stall the engine."""
        if not self._has_draws and sum(self.scoring.masks) > _MAX_MASKS_DRAWN_EARLY:
            return max(self.context.chunk_tokens, 0 if self.cache.keeps_cache else self.copies * self.max_length)
        return super().cost

    def update(self, output: StepOutput) -> None:
        self._cached = self.segments[0].tokens
        super().update(output)

    def likelihoods(self) -> list[Likelihood]:
        parts = zip(self.scoring.indices, self._strata, self._sums, self._is_greedy, self._continuations, strict=True)
        return [
            Likelihood(index, *estimate(strata, sums), is_greedy, len(tokens))
            for index, strata, sums, is_greedy, tokens in parts
        ]

    @cached_property
    def segments(self) -> list[Segment]:  # type: ignore[override]
        """Plan the segments lazily, so that queued jobs cost neither time nor memory."""
        if not self._has_draws:
            self._has_draws = True
            self._draw_masks()
        segments: list[Segment] = []
        self._scheduled, rows = [], 0
        for key, draws in self._pending.items():
            segment, own = self._segment(draws[0]), []
            # Segments with a cache would overwrite one another's keys.
            if segments and (
                self.cache.keeps_cache or (len(segments) + 1) * self.copies * segment.stop > self.context.chunk_tokens
            ):
                break
            for draw in draws:
                if rows >= self.context.chunk_tokens:
                    break
                own.append(draw)
                rows += draw.mask.sum()
            if not own:
                break
            segments.append(segment)
            self._scheduled.append((key, own))
        if self.copies == 1:
            return segments
        blank = np.full_like(self._prompt, self._mask)
        return self._with_twins(
            segments, [np.concatenate((blank, segment.tokens[self.offset :])) for segment in segments]
        )

    def plan(self) -> None:
        vars(self).pop("segments", None)

    def _logits_request(self) -> LogitsRequest:
        asked = []
        for segment, (_, draws) in enumerate(self._scheduled):
            for draw in draws:
                positions = draw.start + np.flatnonzero(draw.mask)
                asked.append((np.full_like(positions, segment), positions, self._continuations[draw.item][positions]))
        return LogitsRequest([], [], [], 0, asked=np.concatenate(asked, axis=1).T)

    def _update(self, output: StepOutput) -> None:
        self.masked_views += len(self._scheduled)
        for key, draws in self._scheduled:
            del self._pending[key][: len(draws)]
            if not self._pending[key]:
                del self._pending[key]
        rows = slice(0, 0)
        for draw in (draw for _, draws in self._scheduled for draw in draws):
            rows = slice(rows.stop, rows.stop + draw.mask.sum())
            if draw.result is None:
                self._greedy_step(draw, max(output.candidates[rows], key=lambda each: each.confidence))
            else:
                draw.result[:] = self._score(output.asked_logprobs[rows])

    def _score(self, logprobs: Sequence[float]) -> Sequence[float]:
        """Return a draw's `result`, given the log-probabilities of its masked tokens."""
        return [sum(logprobs)]

    def _draw_masks(self) -> None:
        """Draw the same masks for continuations of equal length, so that sampling noise does not rank them."""
        lengths = {len(tokens) for tokens in self._continuations}
        seed, samples = self.settings.seed or 0, self.scoring.samples
        by_length = {length: draw_strata(self._blocks(length), samples, seed) for length in lengths}
        for item, tokens in enumerate(self._continuations):
            self._strata.append(by_length[len(tokens)])
            self._sums.append([np.zeros(len(stratum.masks)) for stratum in self._strata[item]])
            for stratum, sums in zip(self._strata[item], self._sums[item], strict=True):
                for index, mask in enumerate(stratum.masks):
                    self._add(MaskedBlock(item, stratum.start, mask, sums[index : index + 1]))
            if self.scoring.is_greedy:
                self._begin_greedy_block(item, 0)

    def _begin_greedy_block(self, item: int, start: int) -> None:
        blocks = {block.start: block for block in self._blocks(len(self._continuations[item]))}
        if start in blocks:
            self._add(MaskedBlock(item, start, np.ones(len(blocks[start]), bool), None))
        else:
            self._is_greedy[item] = True

    def _greedy_step(self, draw: MaskedBlock, most_confident: Commit) -> None:
        """Commit one token of the greedy run. The run ends at the first token that differs from the continuation."""
        mask = draw.mask.copy()
        mask[most_confident.position - draw.start] = False
        if most_confident.token != self._continuations[draw.item][most_confident.position]:
            self._is_greedy[draw.item] = False
        elif mask.any():
            self._add(draw._replace(mask=mask))
        else:
            self._begin_greedy_block(draw.item, draw.start + len(mask))

    def _blocks(self, length: int) -> list[range]:
        size = self.settings.block_length
        cuts = range(size - self.offset % size, length, size) if self.context.card.block_causal else ()
        return [range(start, stop) for start, stop in pairwise([0, *cuts, length])]

    def _add(self, draw: MaskedBlock) -> None:
        self._pending.setdefault(hashlib.sha256(self._masked(draw).data).digest(), []).append(draw)

    def _masked(self, draw: MaskedBlock) -> np.ndarray:
        tokens = self._continuations[draw.item][: draw.start + len(draw.mask)].copy()
        tokens[draw.start :][draw.mask] = self._mask
        tokens[draw.earlier] = self._mask
        return tokens

    def _segment(self, draw: MaskedBlock) -> Segment:
        tokens = np.concatenate((self._prompt, self._masked(draw), self._suffix))
        start = self.offset + draw.start
        if self.cache.keeps_cache and not self._scheduled:
            shared = min(len(tokens), len(self._cached))
            differing = np.flatnonzero(tokens[:shared] != self._cached[:shared])
            self.cache.invalidate(differing[0].item() if len(differing) else shared)
        return self.cache.segment(tokens, Focus(start, start + len(draw.mask), start))
