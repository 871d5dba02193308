"""Fills a hole of unknown length: a `LengthSearch`, and then masked diffusion on a canvas of the length that it found.

The search decides no token, so its passes count as prefills. The fill's noise, trace and checks are therefore those of
a request that gave this length as `gen_length`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from acdir_server.decoding.algorithms.base import Change, DecodingContext, LogitsRequest, StepOutput
from acdir_server.decoding.algorithms.constrained import ConstrainedDiffusion
from acdir_server.decoding.algorithms.retrying import RetryingDiffusion
from acdir_server.decoding.cache import Segment
from acdir_server.decoding.length_search import Answer, LengthSearch, Query
from acdir_server.decoding.schedule import Schedule, steps_per_block
from acdir_server.jobs import Hole, Job
from acdir_server.settings import RequestSettings
from acdir_server.text.detokenizer import End

_SIZES = ("gen_length", "block_length", "block_steps", "steps")
_UNSHAPED = RequestSettings()  # The search reads the actor's probabilities without sampling, biases or guidance.


class HoleDiffusion(RetryingDiffusion):
    needs_distribution = True

    def __init__(self, job: Job, hole: Hole, context: DecodingContext) -> None:
        self._hole, self._ceiling = hole, job.settings.gen_length
        self._found: int | None = None  # It may exceed the ceiling.
        shortest = max(job.settings.min_tokens, int(job.grammar is not None))
        self._search = LengthSearch(job.prompt, hole, shortest, self._ceiling, context.special)
        self._stages = self._search.run()
        self._queries: list[Query] = next(self._stages)  # Those of this stage that have no answer yet.
        self._answers: list[Answer] = []
        self._search_segments = 0
        self._start(job, context)
        self.settings = _UNSHAPED

    @property
    def finished(self) -> bool:
        return self._found == 0 or super().finished

    @property
    def cost(self) -> int:
        """A survey can have more logit rows than tokens, and each row takes as much memory in the last layer."""
        rows = sum(len(query.positions) for query in self._queries[: len(self.segments)])
        return max(super().cost, rows)

    @property
    def canvas_ids(self) -> list[int]:
        return super().canvas_ids if self._found else []

    def stats(self) -> dict[str, Any]:
        sizes = self.job.settings.model_dump(include=set(_SIZES))
        length = None if self._found is None else len(self.canvas_ids)
        return super().stats() | sizes | {"hole_length": length, "search_segments": self._search_segments}

    def trace_layout(self) -> dict[str, Any]:
        lengths = [{"length": length, "score": score} for length, score in self._search.scores.items()]
        return {**super().trace_layout(), "lengths": lengths}

    def plan(self) -> None:
        if self._found is not None:
            super().plan()
            return
        self.segments, room = [], self.context.chunk_tokens
        for query in self._queries:
            size = len(query.tokens)
            if self.segments and size > room:
                break
            self.segments.append(Segment(0, size, size, query.tokens, is_prefill=True))
            room -= size

    def guess_next_segment(self, share: int) -> None:
        return None

    def logits_request(self) -> LogitsRequest:
        if self._found is not None:
            return super().logits_request()
        rows = [
            np.stack((np.full_like(query.positions, index), query.positions, query.asked), axis=1)
            for index, query in enumerate(self._queries[: len(self.segments)])
        ]
        return LogitsRequest([], [], [], 0, asked=np.concatenate(rows))

    def update(self, output: StepOutput) -> Change | None:
        if self._found is not None:
            return super().update(output)
        self.prefill_passes += 1
        self._search_segments += len(self.segments)
        rows = slice(0, 0)
        for _ in self.segments:
            rows = slice(rows.stop, rows.stop + len(self._queries.pop(0).positions))
            self._answers.append(Answer(output.asked_logprobs[rows], output.candidates[rows]))
        if not self._queries:
            self._end_stage()
        self.plan()
        return None

    def _end_stage(self) -> None:
        try:
            self._queries, self._answers = self._stages.send(self._answers), []
        except StopIteration as done:
            self._found = done.value
            if done.value:
                self._resize(min(done.value, self._ceiling))
            else:
                self.detokenizer.end = End(0, 0, "stop")

    def _start(self, job: Job, context: DecodingContext) -> None:
        RetryingDiffusion.__init__(self, job, context)

    def _resize(self, length: int) -> None:
        """Begin decoding anew on a canvas of this length. The counters go on."""
        settings, asked_steps = self.job.settings, self._hole.steps
        block_length, block_steps = settings.block_length, settings.block_steps
        if asked_steps:
            block_steps = steps_per_block(asked_steps, length, block_length)
        steps = Schedule(length, block_length, block_steps).steps
        if self.context.card.schedule == "dream" and length < block_length:  # As the planner sizes Dream's one block.
            block_length, block_steps = length, max(steps, 2 if self.cache.keeps_cache else 1)
        sizes = dict(zip(_SIZES, (length, block_length, block_steps, steps), strict=True))
        counted = self.passes, self.prefill_passes, self.checks.counters, self.edit_count
        self._start(replace(self.job, settings=settings.model_copy(update=sizes)), self.context)
        self.passes, self.prefill_passes, self.checks.counters, self.edit_count = counted

    def _extend_text(self) -> None:
        super()._extend_text()
        if (end := self.detokenizer.end) and end.reason == "length" and self._is_whole():
            self.detokenizer.end = end._replace(reason="stop")

    def _is_whole(self) -> bool:
        """Return whether the full canvas is a whole reply, which the ceiling did not cut short."""
        return self._found is not None and self._found <= self._ceiling


class ConstrainedHoleDiffusion(HoleDiffusion, ConstrainedDiffusion):
    """The search knows nothing of the form. A hole that the form does not fit is doubled, up to the ceiling."""

    @property
    def final_tokens(self) -> int:
        return 0 if len(self.canvas) < self._ceiling else super().final_tokens

    def trace_layout(self) -> dict[str, Any]:
        return super().trace_layout() | {"length": self._ceiling}

    def update(self, output: StepOutput) -> Change | None:
        written = np.flatnonzero(self.canvas.decided).tolist()
        change, end = super().update(output), self.detokenizer.end
        if change and self.finished and end and end.reason == "length" and len(self.canvas) < self._ceiling:
            self._resize(min(2 * len(self.canvas), self._ceiling))
            return Change(change.block, [], {}, [], try_index=change.try_index, rejected=written)
        return change

    def _start(self, job: Job, context: DecodingContext) -> None:
        assert job.grammar is not None
        ConstrainedDiffusion.__init__(self, job, job.grammar, context)

    def _is_whole(self) -> bool:
        return (
            super()._is_whole() and self._cursor.take(len(self.detokenizer.tokens), self.context.special.ends[:1]) > 0
        )
