"""What a caller hears of a request: its trace, its final text as it grows, and its result with the stats row."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from acdir_server.config.identity import row_identity
from acdir_server.decoding.algorithms.base import Change, Commit, ScoringAlgorithm
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.engine.request import Request
from acdir_server.engine.stats_row import blank_row, text_sha256
from acdir_server.engine.trace import trace_record
from acdir_server.jobs import Delta, Event, Job, Result, Status, Step, TokenLogprob
from acdir_server.text import truncate_repetition

log = logging.getLogger(__name__)

Listener = Callable[[Event], None]
_DELTAS_A_PASS = 8  # About. Each delta takes time in the HTTP thread, during which the engine's thread cannot run.


class Ending(NamedTuple):
    status: Status
    error: str | None = None
    too_large: bool = False


def empty_result(
    job: Job, status: Status, engine_facts: Mapping[str, Any], error: str | None, too_large: bool = False
) -> Result:
    """Return the result of a job that never ran, or whose own output failed."""
    identity = row_identity(engine_facts, job)
    stats = {**blank_row(job, status, error), **identity}
    return Result(job, status, "", None, [], [], stats, error=error, too_large=too_large)


class OutputProcessor:
    """Queues outputs until the device has its next pass, so that decoding text and waking callers overlap with that.

    An output that raises fails its own request, which still gets a result, and no other.
    """

    def __init__(self, engine_facts: Mapping[str, Any]) -> None:
        self._facts = engine_facts
        self._outputs: dict[Request, RequestOutput] = {}  # Of the requests that have not ended.
        self._queue: deque[tuple[RequestOutput, Change | Ending]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._outputs or self._queue)

    def unfinished(self) -> list[Request]:
        return list(self._outputs)

    def failure_of(self, request: Request) -> str | None:
        return self._outputs[request].failure

    def add(self, request: Request, listener: Listener) -> None:
        self._outputs[request] = RequestOutput(request, listener)

    def put(self, request: Request, news: Change | Ending) -> None:
        self._queue.append((self._outputs[request], news))
        if isinstance(news, Ending):
            del self._outputs[request]

    def flush(self) -> None:
        while self._queue:
            output, news = self._queue.popleft()
            try:
                if isinstance(news, Ending):
                    output.finish(news, self._facts)
                elif not output.failure:
                    output.progress(news)
            except Exception as error:
                log.exception("A report of request %s failed.", output.job.request_id)
                output.failure = f"The answer could not be reported ({type(error).__name__}). See the server's log."
                if isinstance(news, Ending) and not output.delivered:
                    with suppress(Exception):  # The listener itself may be what is broken.
                        output.listener(empty_result(output.job, "failed", self._facts, output.failure))


class RequestOutput:
    def __init__(self, request: Request, listener: Listener) -> None:
        self.job, self.listener = request.algorithm.job, listener
        self.failure: str | None = None  # Why one of its outputs could not be made.
        self.delivered = False  # Whether the listener was given the result.
        self._request = request
        self._trace: list[dict[str, Any]] = []
        self._final_tokens = self._sent_chars = self._sent_tokens = self._sent_at_pass = 0
        self._first_token_s: float | None = None

    def progress(self, change: Change) -> None:
        """Send the trace record and the new final text of the pass that the request has just had."""
        algorithm, settings = self._request.algorithm, self.job.settings
        if not isinstance(algorithm, GenerationAlgorithm):
            return
        if settings.trace:
            self._trace.append(trace_record(len(self._trace), change, algorithm))
            self.listener(Step(self.job, self._trace[-1]))
        if self._sent_chars and algorithm.passes - self._sent_at_pass < self._request.batch_size // _DELTAS_A_PASS:
            return
        final_tokens = algorithm.final_tokens
        if final_tokens > self._final_tokens and not settings.summary_truncate_repetition:
            self._final_tokens = final_tokens
            text, tokens = algorithm.detokenizer.safe_prefix(final_tokens)
            if len(text) > self._sent_chars:
                self._send(algorithm, text, tokens)

    def finish(self, ending: Ending, engine_facts: Mapping[str, Any]) -> None:
        request, algorithm = self._request, self._request.algorithm
        status, error = ("failed", self.failure) if self.failure else ending[:2]
        result = empty_result(self.job, status, engine_facts, error, ending.too_large)
        stats, passes, elapsed = result.stats, request.forward_passes, result.stats["elapsed_s"]
        queued = min(max(request.started - self.job.received, 0.0), elapsed) if request.started else elapsed
        stats |= {
            "cached_tokens": request.cached_tokens,
            "forward_passes": passes,
            "guesses": request.drafts,
            "accepted_length": algorithm.passes / passes if passes else 0.0,
            "prefill_passes": algorithm.prefill_passes,
            "waited_passes": request.waited_passes,
            "queue_s": queued,
            "wait_s": max(elapsed - request.running_s, queued),
            "generation_elapsed_s": elapsed - queued,
        }
        if isinstance(algorithm, GenerationAlgorithm):
            result = self._with_reply(result, algorithm)
        elif isinstance(algorithm, ScoringAlgorithm):
            stats["masked_views"] = algorithm.masked_views
            if status == "ok":
                stats["finish_reason"] = "stop"
                result = replace(result, finish_reason="stop", likelihoods=algorithm.likelihoods())
        self.delivered = True
        self.listener(result)

    def _with_reply(self, result: Result, algorithm: GenerationAlgorithm) -> Result:
        stats, settings, detokenizer = result.stats, self.job.settings, algorithm.detokenizer
        text = raw = detokenizer.reply()
        token_ids = detokenizer.tokens[: detokenizer.end.tokens if detokenizer.end else None]
        returned = detokenizer.end.reach if detokenizer.end and settings.return_token_ids else len(token_ids)
        if settings.summary_truncate_repetition:
            text = truncate_repetition(raw, settings.summary_truncate_max_sentences)
            stats |= {
                "postprocess_summary_truncate_repetition": True,
                "raw_output_chars": len(raw),
                "postprocess_removed_chars": len(raw) - len(text),
            }
        if result.status == "ok" and detokenizer.end:
            # Clients take an empty "length" for a failure, but under a grammar "stop" promises a whole reply.
            stats["finish_reason"] = detokenizer.end.reason if text or self.job.grammar else "stop"
            lists_tokens = settings.return_token_ids or settings.top_logprobs is not None
            if len(text) > self._sent_chars or (lists_tokens and returned > self._sent_tokens):
                self._send(algorithm, text, returned)
        stats |= {
            "output_chars": len(text),
            "completion_tokens": len(token_ids),
            "tokens_per_forward": len(token_ids) / stats["forward_passes"] if algorithm.passes else 0.0,
            "output_sha256": text_sha256(text),
            "first_token_s": self._first_token_s and min(self._first_token_s, stats["elapsed_s"]),
            **algorithm.stats(),
        }
        returned_ids, commit_steps = self._ids_and_steps(algorithm, 0, returned)
        return replace(
            result,
            text=text,
            finish_reason=stats["finish_reason"],
            token_ids=returned_ids or token_ids,
            commit_steps=commit_steps,
            canvas_ids=algorithm.canvas_ids,
            logprobs=self._logprobs(algorithm, 0, returned),
            trace=self._trace,
            judged=algorithm.judged_answer(),
            rank_score=algorithm.rank_score,
            fills=algorithm.fills(),
        )

    def _send(self, algorithm: GenerationAlgorithm, text: str, tokens: int) -> None:
        if self._first_token_s is None:
            self._first_token_s = max(time.time() - self.job.received, 0.0)
        span = algorithm, self._sent_tokens, tokens
        self.listener(Delta(self.job, text[self._sent_chars :], self._logprobs(*span), *self._ids_and_steps(*span)))
        self._sent_chars, self._sent_tokens, self._sent_at_pass = len(text), tokens, algorithm.passes

    def _logprobs(self, algorithm: GenerationAlgorithm, start: int, stop: int) -> list[TokenLogprob]:
        if self.job.settings.top_logprobs is None:
            return []
        return [_token_logprob(algorithm.canvas.commits[position]) for position in range(start, stop)]

    def _ids_and_steps(self, algorithm: GenerationAlgorithm, start: int, stop: int) -> tuple[list[int], list[int]]:
        if not self.job.settings.return_token_ids:
            return [], []
        return algorithm.canvas.tokens[start:stop].tolist(), algorithm.canvas.commit_pass[start:stop].tolist()


def _token_logprob(commit: Commit) -> TokenLogprob:
    logprob = commit.logprob if commit.processed_logprob is None else commit.processed_logprob
    return TokenLogprob(commit.token, logprob, commit.top)
