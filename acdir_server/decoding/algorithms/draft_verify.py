"""`algorithm: self_speculation`: the model drafts a block by diffusion, and verifies it in one causal pass.

Only the causal pass's own picks are written, so the reply is the autoregressive one. That holds for sampling too: each
position gets the noise that an autoregressive step would have there. The draft gets the same noise, so that it often
draws the same token.
"""

from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from acdir_server.decoding.algorithms.autoregressive import Autoregressive
from acdir_server.decoding.algorithms.base import (
    Change,
    Commit,
    DecodingAlgorithm,
    DecodingContext,
    LogitsRequest,
    StepOutput,
)
from acdir_server.decoding.cache import CanvasCache, Focus, Segment
from acdir_server.decoding.schedule import divide_up
from acdir_server.jobs import Job
from acdir_server.networks.card import DRAFTING
from acdir_server.settings import STEPLESS_POLICIES


def build(job: Job, context: DecodingContext) -> DecodingAlgorithm:
    return DraftVerify(job, context) if _can_verify(job) else Autoregressive(job, context)


def _can_verify(job: Job) -> bool:
    """Return whether all rows of a verifying pass can be sampled before the tokens between them are known.

    A grammar restricts only the first row. A later pick that it allows would also have won among the allowed tokens,
    but its log-probability would differ, and so would the tokens that a filter keeps.
    """
    settings = job.settings
    is_filtered = settings.temperature and (settings.top_k > 0 or settings.top_p < 1 or settings.min_p)
    needs_each_restriction = job.grammar and (is_filtered or settings.top_logprobs is not None)
    return not (settings.has_penalties or settings.bad_words or needs_each_restriction)


class DraftVerify(Autoregressive):
    """A block is the last token of the reply and masks. Drafted tokens lie in the canvas, but are not committed."""

    cache: CanvasCache

    def __init__(self, job: Job, context: DecodingContext) -> None:
        self._drafted = range(0)  # This cycle's positions.
        self._masks: list[int] = []  # Those that are still to be drafted.
        self._draft_step = self._forced_tokens = 0
        self._accepted: list[int] = []  # For each cycle.
        self._shift = 0 if context.card.seeded_blocks else context.card.logit_shift  # Of a draft's logits.
        self._mask = context.special.mask if context.card.seeded_blocks else context.card.mask_id
        super().__init__(job, context)
        # The last block may pass the reply's limit, since a shorter block would draft other tokens.
        room = min(context.cache_tokens, context.sequence_tokens) - self.max_length
        self.max_length += max(min(job.settings.block_length, room), 0)
        self.canvas.sequence = np.resize(self.canvas.sequence, self.max_length)
        self.plan()

    @property
    def cache_tokens(self) -> int:
        return min(self.offset + self.final_tokens + len(self._drafted) + 1, self.max_length)

    def stats(self) -> dict[str, Any]:
        cycles = len(self._accepted)
        return super().stats() | {
            "cycles": cycles,
            "tokens_per_cycle": sum(self._accepted) / cycles if cycles else None,
        }

    def plan(self) -> None:
        tokens, start = self.canvas.sequence, self.offset + self.final_tokens - 1
        stop = start + 1 + len(self._drafted)
        if self._masks:
            segments = self.cache.segments(tokens, start, stop - self._shift)
            self.segments = [self._as_draft(each) if each.denoising else each for each in segments]
        else:
            self.segments = [self.cache.segment(tokens, Focus(start, stop, start))]

    def predict_next_segment(self, share: int) -> Segment | None:
        """A draft's last step is followed by its check. What follows that depends on the accepted length."""
        segment = self.segments[0]
        if not segment.denoising or share < len(self._masks):
            return None
        stop = segment.start + 1 + len(self._drafted)
        return Segment(segment.start, stop, stop, self.canvas.sequence, 0, 1)

    def _empty_cache(self) -> CanvasCache:
        return CanvasCache(self.offset - 1, self.settings.block_length, self.context.chunk_tokens)

    def _as_draft(self, segment: Segment) -> Segment:
        return segment._replace(block_length=segment.stop - segment.start, mode=DRAFTING, unshifted=not self._shift)

    def _logits_request(self) -> LogitsRequest:
        request = super()._logits_request()._replace(noise_lag=self._forced_tokens)
        if self._masks:
            steps_left = max(self.settings.block_steps - self._draft_step, 1)
            is_stepless = self.settings.unmask_policy in STEPLESS_POLICIES
            return request._replace(
                open=self._masks, share=1 if is_stepless else divide_up(len(self._masks), steps_left)
            )
        asked = np.zeros((len(self._drafted) + 1, 3), np.int64)
        asked[:, 1] = self.final_tokens + np.arange(len(asked))
        return request._replace(open=[], share=0, asked=asked)

    def _update(self, output: StepOutput) -> Change:
        if self._masks and not self._failure:
            written = {commit.position: commit.token for commit in output.commits}
            self.canvas.sequence[[self.offset + position for position in written]] = list(written.values())
            self._masks = [position for position in self._masks if position not in written]
            self._draft_step += 1
            return Change(self.final_tokens, [], {}, [])
        change = super()._update(output)
        if self._drafted:
            change = change._replace(figures={"accepted": self._accepted[-1]})
        self._begin_cycle()
        return change

    def _take(self, output: StepOutput) -> None:
        """Write each pick that was computed after the reply's true tokens: the draft must equal them up to there."""
        picks, first, lag = output.candidates, self.final_tokens, self._forced_tokens
        draft = self.canvas.sequence[self.offset + first :][: len(self._drafted)].tolist()
        for index, pick in enumerate(picks):
            if self.finished or (index and self.canvas.tokens[pick.position - 1] != draft[index - 1]):
                break
            if pick.position < self.final_tokens:  # A forced token stands there.
                continue
            has_other_noise = self.settings.temperature and self._forced_tokens != lag
            if index and (has_other_noise or not self._fits_grammar(pick)):
                break
            self._append_with_forced(pick)
            self._forced_tokens += self.final_tokens - pick.position - 1
        written = self.canvas.tokens[first : self.final_tokens].tolist()
        self.cache.invalidate(self.offset + first + _common_length(draft, written[:-1]))
        if draft:  # As in the official code, the last cycle also counts the tokens that the reply's end cuts off.
            uncut = 1 + _common_length(draft, [pick.token for pick in picks])
            self._accepted.append(uncut if self.finished and not self._cursor else len(written))

    def _fits_grammar(self, pick: Commit) -> bool:
        return not self._cursor or bool(self._cursor.allowed(pick.position)[pick.token // 32] >> pick.token % 32 & 1)

    def _begin_cycle(self) -> None:
        first = self.final_tokens
        stop = min(first + self.settings.block_length - 1 + self._shift, self.max_length - self.offset)
        self._drafted, self._masks, self._draft_step = range(first, stop), list(range(first, stop)), 0
        self.canvas.sequence[self.offset + first : self.offset + stop] = self._mask


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
