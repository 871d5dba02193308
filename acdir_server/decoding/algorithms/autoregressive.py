"""`algorithm: autoregressive`: one token a pass, from left to right, and exact likelihoods."""

from collections import defaultdict

import numpy as np

from acdir_server.decoding.algorithms.base import (
    Change,
    Commit,
    DecodingAlgorithm,
    DecodingContext,
    LogitsRequest,
    ScoringAlgorithm,
    StepOutput,
)
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.decoding.cache import Focus, Segment
from acdir_server.decoding.thinking import closing_commit
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Likelihood, Scoring
from acdir_server.text.grammar.compiler import refusal
from acdir_server.text.grammar.cursor import GrammarCursor


def build(job: Job, context: DecodingContext) -> DecodingAlgorithm:
    return CausalLikelihood(job, job.scoring, context) if job.scoring else Autoregressive(job, context)


class Autoregressive(GenerationAlgorithm):
    def __init__(self, job: Job, context: DecodingContext) -> None:
        length = job.settings.gen_length
        if job.open_ended:  # The reply ends where the cache does, if that comes before the end of the context.
            length = min(length, max(context.cache_tokens - len(job.prompt.ids), 1))
        super().__init__(job, context, length, filler=0)
        self._cursor = GrammarCursor(job.grammar, context.special.ends) if job.grammar else None
        self._failure: RequestError | None = None
        self.plan()

    @property
    def finished(self) -> bool:
        return self.detokenizer.end is not None

    @property
    def final_tokens(self) -> int:
        return len(self.canvas.commits)

    @property
    def canvas_ids(self) -> list[int]:
        return self.canvas.tokens[: self.final_tokens].tolist()

    @property
    def cache_tokens(self) -> int:
        """The tokens so far, and the next for a pass that is started ahead."""
        return min(self.offset + self.final_tokens + 1, self.max_length)

    def plan(self) -> None:
        stop = self.offset + self.final_tokens
        self.segments = [self.cache.segment(self.canvas.sequence, Focus(stop - 1, stop, stop - 1))]

    def predict_next_segment(self, share: int) -> Segment | None:
        segment = self.segments[0]
        if (
            segment.is_prefill
            or self._cursor
            or self.settings.min_tokens
            or self.settings.thinking_token_budget == self.final_tokens + 1
            or self.final_tokens + 1 >= self.detokenizer.limit
        ):
            return None
        return segment._replace(start=segment.stop, stop=segment.stop + 1, seen=segment.stop + 1)

    def _logits_request(self) -> LogitsRequest:
        position = self.final_tokens
        request = LogitsRequest([position], [], [], 1)
        if not self._cursor:
            return self._with_min_tokens(request)
        try:
            return request._replace(restricted=range(position, position + 1), allowed=self._cursor.allowed(position))
        except RequestError as error:  # Raised here, it would fail the pass of every other request too.
            self._failure = error.with_traceback(None)
            return request

    def _update(self, output: StepOutput) -> Change:
        if self._failure:
            raise self._failure
        first = self.final_tokens
        self._take(output)
        if (cursor := self._cursor) and (end := self.detokenizer.end):
            if cursor.is_complete(end.tokens):
                self.detokenizer.end = end._replace(reason="stop")  # It needs no room for an end token.
            cursor.conclude(self.detokenizer)
        commits = [self.canvas.commits[position] for position in range(first, self.final_tokens)]
        return Change(self.final_tokens - 1, commits, {}, [])

    def _take(self, output: StepOutput) -> None:
        self._append_with_forced(output.commits[0])

    def _append_with_forced(self, commit: Commit) -> None:
        """Append the commit, and then the tokens that a grammar or the thinking budget forces. These need no pass."""
        self._append(commit)
        while self._cursor and not self.finished and (forced := self._cursor.forced(self.final_tokens)):
            self._append(Commit(self.final_tokens, forced[0], 1.0, 0.0, []))
        if not self.finished and (closing := closing_commit(self, range(self.final_tokens, self.final_tokens + 1))):
            self._append(closing)

    def _append(self, commit: Commit) -> None:
        if self._cursor and not self._cursor.take(commit.position, [commit.token]):
            raise refusal("this model's tokens cannot spell it")
        self.canvas.write(commit, self.passes)
        self.detokenizer.extend([commit.token])


class CausalLikelihood(ScoringAlgorithm):
    """Continuations that differ only in their last token are read from the same rows."""

    def __init__(self, job: Job, scoring: Scoring, context: DecodingContext) -> None:
        super().__init__(job, context)
        self._scoring = scoring
        self.max_length = self.offset + max(map(len, scoring.continuations))
        by_inputs: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for item, tokens in enumerate(scoring.continuations):
            by_inputs[tokens[:-1]].append(item)
        self._pending = list(by_inputs.items())  # The last is being scored.
        self._positions = range(0)  # The part of it that the next pass scores.
        self._sums, self._is_greedy = [0.0] * len(scoring.continuations), [True] * len(scoring.continuations)
        self.plan()

    @property
    def finished(self) -> bool:
        return not self._pending

    def likelihoods(self) -> list[Likelihood]:
        scoring = self._scoring
        parts = zip(scoring.indices, self._sums, self._is_greedy, scoring.continuations, strict=True)
        return [
            Likelihood(index, total, 0.0, is_greedy if scoring.is_greedy else None, len(tokens))
            for index, total, is_greedy, tokens in parts
        ]

    def plan(self) -> None:
        if self._pending:
            (inputs, items), first = self._pending[-1], self._positions.start
            self._positions = range(
                first, min(first + max(self.context.chunk_tokens // len(items), 1), len(inputs) + 1)
            )
            start, stop = self.offset + first - 1, self.offset + self._positions.stop - 1
            tokens = np.array((*self.job.prompt.ids, *inputs), np.int32)
            self.segments = [self.cache.segment(tokens, Focus(start, stop, start))]

    def _asked(self) -> list[tuple[int, int, int]]:
        """Return the item, the position and the token of each row that the next pass scores."""
        continuations = self._scoring.continuations
        return [(item, at, continuations[item][at]) for item in self._pending[-1][1] for at in self._positions]

    def _logits_request(self) -> LogitsRequest:
        return LogitsRequest([], [], [], 0, asked=np.array([(0, at, token) for _, at, token in self._asked()]))

    def _update(self, output: StepOutput) -> None:
        for (item, _, token), logprob, best in zip(
            self._asked(), output.asked_logprobs, output.candidates, strict=True
        ):
            self._sums[item] += logprob
            self._is_greedy[item] &= best.token == token
        self._positions = range(self._positions.stop, 0)
        if self._positions.start > len(self._pending[-1][0]):
            self._pending.pop()
            self._positions = range(0)
            self.cache.invalidate(self.offset)
