"""Runs a sampler plug-in: each `yield` of its generator is one uncached pass, and it changes the canvas in between."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from acdir_server.decoding.algorithms.base import Change, DecodingContext, LogitsRequest, Remask, StepOutput
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.decoding.sampler import Passes, Predictions, SamplerCanvas
from acdir_server.decoding.sampler.layout import lay_out
from acdir_server.decoding.sampler.time_limit import OutOfTime, time_limit
from acdir_server.decoding.unmask import (
    CONFIDENCE,
    CURRENT_PROBABILITY,
    ENTROPY,
    RUNNER_UP,
    RUNNER_UP_PROBABILITY,
    TOKEN,
    TOP_PROBABILITY,
)
from acdir_server.errors import SamplerError
from acdir_server.jobs import Job
from acdir_server.metrics.remask import RemaskCounters
from acdir_server.networks.loader.checkpoint import first_line

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PASSES = 10.0


class PluginSampler(GenerationAlgorithm):
    needs_distribution = True

    def __init__(self, job: Job, context: DecodingContext, decode: Callable[[SamplerCanvas], Passes]) -> None:
        super().__init__(job, context, job.settings.gen_length, context.special.mask)
        self._counters, self._code = RemaskCounters(), decode.__code__
        self._shown = shown = SamplerCanvas(self.canvas, job, context, self._counters)
        self.max_length += shown.max_length - len(shown)
        self.detokenizer.limit = min(job.settings.max_tokens or shown.max_length, shown.max_length)
        self._traced, self._traced_length = self.canvas.commits.copy(), len(shown)
        self._passes, self._has_returned = decode(shown), False
        self._resume(None)
        if self._has_returned:
            raise self._failure("returned before its first pass")

    @property
    def finished(self) -> bool:
        return self.detokenizer.end is not None

    @property
    def final_tokens(self) -> int:
        return self._shown.settled

    @property
    def cost(self) -> int:
        return self._layout.cost

    def plan(self) -> None:
        self.segments = self._layout.segments

    def stats(self) -> dict[str, Any]:
        return super().stats() | self._counters.figures(len(self.canvas.commits))

    def trace_layout(self) -> dict[str, int]:
        return {"length": self.settings.gen_length, "block_length": self.settings.block_length}

    def _logits_request(self) -> LogitsRequest:
        return self._with_min_tokens(LogitsRequest([], [], [], 0, asked=self._layout.asked))

    def _update(self, output: StepOutput) -> Change:
        shown, block = self._shown, self._shown.settled // self.settings.block_length
        shown.step = self.passes + 1
        predictions = self._predictions(output)
        answers = [predictions[rows] for rows in self._layout.rows_of_queries]
        self._resume(answers if self._asked_for_several else answers[0])
        self._extend_text()
        if not self.finished and self._has_returned:
            raise self._failure(f"returned with a mask at position {shown.settled}, before the end of the reply")
        if not self.finished and shown.step >= shown.max_passes:
            raise self._failure(f"has not finished after {shown.step} passes (canvas.max_passes)")
        return self._change(block) if self.settings.trace else Change(block, [], {}, [])

    def _resume(self, answer: Predictions | list[Predictions] | None) -> None:
        """Run the sampler up to its next `yield`, and plan that pass."""
        try:
            with time_limit(SECONDS_BETWEEN_PASSES, self._code):
                wanted = self._passes.send(answer)
            self._asked_for_several = isinstance(wanted, Sequence)
            queries = wanted if isinstance(wanted, Sequence) else [wanted]
            self._layout = lay_out(queries, self.canvas, self.offset, self.context)
        except StopIteration:
            self._has_returned = True
        except (Exception, SystemExit, OutOfTime) as error:  # User code can raise anything.
            log.warning("The sampler %s failed.", self.settings.algorithm, exc_info=True)
            raise self._failure(f"failed with {type(error).__name__}: {first_line(error)}") from None
        else:
            self.plan()

    def _failure(self, cause: str) -> SamplerError:
        return SamplerError(f"The sampler {self.settings.algorithm} {cause}. Correct its code or the request.")

    def _predictions(self, output: StepOutput) -> Predictions:
        columns = output.asked_rows.T
        return Predictions(
            position=self._layout.asked[:, 1],
            token=columns[TOKEN].astype(np.int64),
            confidence=columns[CONFIDENCE],
            scored_probability=columns[CURRENT_PROBABILITY],
            entropy=columns[ENTROPY],
            top_probability=columns[TOP_PROBABILITY],
            runner_up=columns[RUNNER_UP].astype(np.int64),
            runner_up_probability=columns[RUNNER_UP_PROBABILITY],
            commits=np.fromiter(output.candidates, object),
        )

    def _extend_text(self) -> None:
        """Add the settled tokens. Until the sampler returns, the canvas may grow, so its last token waits."""
        shown, text = self._shown, self.detokenizer
        if self._has_returned:
            shown.settle()
            text.limit = min(text.limit, len(shown))
            text.take_back(len(shown) - 1)  # A restored canvas may be shorter. Adding its last token ends the reply.
        stop = min(shown.settled, len(shown) - (not self._has_returned))
        text.extend(self.canvas.tokens[len(text.tokens) : stop].tolist())

    def _change(self, block: int) -> Change:
        """Return the difference from the last record, so that the trace replays whatever the sampler did."""
        canvas, before = self.canvas, self._traced
        self._traced = now = {at: canvas.commits[at] for at in canvas.decided_between(0, len(canvas)).tolist()}
        commits = [commit for at, commit in now.items() if at not in before or before[at].token != commit.token]
        replaced = {each.position: before[each.position].token for each in commits if each.position in before}
        remasks = [Remask(at, old.token, old.confidence, 0.0) for at, old in before.items() if at not in now]
        figures = {"length": len(canvas)} if len(canvas) != self._traced_length else None
        self._traced_length = len(canvas)
        return Change(block, commits, replaced, remasks, figures=figures)
