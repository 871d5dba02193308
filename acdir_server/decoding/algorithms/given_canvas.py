"""Fills the holes of a canvas whose other tokens the request gave. No check, restart or backtrack changes those."""

from typing import Any

import numpy as np

from acdir_server.decoding.algorithms.base import Change, Commit, DecodingContext, Judgement, StepOutput
from acdir_server.decoding.algorithms.retrying import RetryingDiffusion
from acdir_server.jobs import GivenCanvas, Job
from acdir_server.text.detokenizer import Detokenizer

_BEFORE_ANY_PASS = -1  # So backtracking never branches at a given token.


class GivenCanvasDiffusion(RetryingDiffusion):
    def __init__(self, job: Job, given: GivenCanvas, context: DecodingContext) -> None:
        self._holes = given.holes
        self._given = {position: Commit.given(position, token) for position, token in given.tokens.items()}
        super().__init__(job, context)

    @property
    def has_given_text(self) -> bool:
        return bool(self._given)

    def fills(self) -> list[str]:
        tokens, before = self.detokenizer.tokens, self.job.prompt.ids
        fills = []
        for hole in self._holes:
            previous = tokens[hole.start - 1 : hole.start] if hole.start else before
            fill = Detokenizer(self.context.tokenizer, (), (), len(hole), previous)
            fill.extend(tokens[hole.start : hole.stop])
            fills.append(fill.reply())
        return fills

    def stats(self) -> dict[str, Any]:
        written = len(self.canvas.commits) - len(self._given)
        return super().stats() | {"generated_tokens": written, **self.checks.counters.figures(written)}

    def _begin_try(self) -> None:
        for commit in self._given.values():
            self.canvas.write(commit, _BEFORE_ANY_PASS)
        self.canvas.times_remasked[list(self._given)] = self.settings.max_remasks_per_position
        super()._begin_try()

    def _update(self, output: StepOutput) -> Change:
        """The trace shows the given tokens as commits of the first pass."""
        change = super()._update(output)
        commits = change.commits if self.passes else [*self._given.values(), *change.commits]
        return change._replace(commits=commits, reopened=[at for at in change.reopened if at not in self._given])

    def _restart(self, judgement: Judgement) -> list[int]:
        is_given = np.isin(np.arange(len(judgement.token_scores)), list(self._given))
        return super()._restart(judgement._replace(token_scores=np.where(is_given, -np.inf, judgement.token_scores)))

    def _extend_text(self) -> None:
        super()._extend_text()
        if (end := self.detokenizer.end) and len(self.canvas) - 1 in self._given:  # Nothing was cut short.
            self.detokenizer.end = end._replace(reason="stop")
