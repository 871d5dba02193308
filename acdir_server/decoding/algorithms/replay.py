"""Replay an answer that was written elsewhere, so that a judge can score it like one of the actor's own.

A judge reads each token's probability at its commit. So the canvas is filled as in a generation, likeliest token first,
but with the given tokens. A token that the actor would not have written gets the small probability that it really has.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from acdir_server.decoding.algorithms.base import Change, Commit, DecodingContext, Judgement, LogitsRequest, StepOutput
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.decoding.algorithms.retrying import RetryingDiffusion
from acdir_server.decoding.schedule import divide_up
from acdir_server.jobs import Job, JudgedAnswer, JudgedToken
from acdir_server.settings import USUAL_GEN_LENGTH
from acdir_server.text.detokenizer import Detokenizer

# After this many passes in a block, each pass commits at least an eighth of it. So a block takes at most 16.
_UNHURRIED_PASSES = 8
_HURRIED_PASSES = 8
LOWEST_LOGPROB = -80.0  # Its probability is still above 0 in float32.


def least_commits(step: int, block_length: int) -> int:
    return 1 if step < _UNHURRIED_PASSES else divide_up(block_length, _HURRIED_PASSES)


class GivenAnswer(GenerationAlgorithm):
    """What the replays of all algorithms share. It goes before the algorithm among a class's bases."""

    needs_distribution = True
    _answer: tuple[int, ...]
    _judgement: Judgement | None = None

    def stats(self) -> dict[str, Any]:
        return super().stats() | {"generated_tokens": 0, "completion_tokens": 0, "tokens_per_forward": 0.0}

    def judged_answer(self) -> JudgedAnswer | None:
        """Return the scores as probabilities of being right, or None before the judging pass."""
        if self._judgement is None:
            return None
        log_odds_wrong = self._judgement.token_scores[: len(self._answer)].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, log_odds_wrong)).tolist()
        texts = (self.context.tokenizer.token_bytes(token).decode(errors="replace") for token in self._answer)
        return JudgedAnswer(self._judgement.score, tuple(map(JudgedToken, texts, scores)))

    def _new_detokenizer(self) -> Detokenizer:
        """No stop string cuts the answer."""
        return Detokenizer(self.context.tokenizer, self.context.special.ends, (), len(self.canvas), self.job.prompt.ids)


class Replay(GivenAnswer, RetryingDiffusion):
    def __init__(self, job: Job, answer: tuple[int, ...], context: DecodingContext) -> None:
        # A small cache would shorten an open-ended canvas, and cut the answer. The engine must refuse the job instead.
        super().__init__(job, replace(context, cache_tokens=2**31))
        ends, length = context.special.ends, len(self.canvas)
        self._answer = answer
        self._given = np.array([*answer, *ends[::-1], *[ends[0]] * length][:length])
        self.checks.active = False  # `remask_method` only names the judge.
        self.plan()

    @property
    def masked_share(self) -> float:
        """An open-ended canvas holds only the answer's blocks, but counts as one of the usual length."""
        if not self.job.open_ended:
            return super().masked_share
        length = USUAL_GEN_LENGTH + -(self.offset + USUAL_GEN_LENGTH) % self.schedule.block_length
        return max(1 - len(self.canvas.commits) / length, 0.0)

    def _logits_request(self) -> LogitsRequest:
        if self.judging:
            return super()._logits_request()
        masks = np.array(self.block.masks)
        return LogitsRequest([], [], [], 0, asked=np.stack((np.zeros_like(masks), masks, self._given[masks]), axis=1))

    def _update(self, output: StepOutput) -> Change:
        self._judgement = output.judgement
        return super()._update(output)

    def _take_step(self, output: StepOutput) -> Change:
        block, logprobs = self.block, np.array(output.asked_logprobs)
        least = least_commits(block.step, block.stop - block.start)
        confident = np.count_nonzero(np.exp(logprobs) >= self.settings.confidence_threshold)
        commits = []
        for index in sorted(np.argsort(-logprobs, kind="stable")[: max(least, confident)].tolist()):
            position, logprob = block.masks[index], max(logprobs.item(index), LOWEST_LOGPROB)
            commits.append(Commit(position, self._given.item(position), math.exp(logprob), logprob, []))
        return super()._take_step(replace(output, commits=commits))
