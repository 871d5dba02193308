"""What the caller hears of a job: its trace, its final text as it grows, and its result with the stats row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from acdir_server.config.identity import row_identity
from acdir_server.decoding.algorithms.base import Change, DecodingAlgorithm
from acdir_server.decoding.algorithms.likelihood import Scorer
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.engine.stats_row import blank_row, text_sha256
from acdir_server.engine.trace import trace_record
from acdir_server.jobs import Delta, Event, Job, Result, Status, Step, TokenLogprob
from acdir_server.text import truncate_repetition
from acdir_server.text.tokenizer import Tokenizer

Listener = Callable[[Event], None]
_DELTAS_A_PASS = 8  # About; each costs the HTTP thread time in which the engine's cannot run.


def empty_result(
    job: Job, status: Status, engine_facts: Mapping[str, Any], error: str | None, too_large: bool = False
) -> Result:
    """For a job that never ran, or whose own report failed."""
    identity = row_identity(engine_facts, job.settings.remask_method, job.settings.needs_judge)
    stats = {**blank_row(job, status, error), **identity}
    return Result(job, status, "", None, [], [], stats, error=error, too_large=too_large)


class WorkReporter(ABC):
    def __init__(self, work: DecodingAlgorithm, listener: Listener) -> None:
        self.job = work.job
        self.listener = listener
        self.started: float | None = None  # When its first pass began.
        self.running_s = 0.0  # Spent in passes that it was part of.
        self.batch_size = 1  # Of its last pass.
        self.waited_passes = 0  # That the engine ran without it.
        self.failure: str | None = None  # Why one of its reports could not be made.
        self.delivered = False  # Whether the listener was given its result.
        self._work = work

    def progress(self, change: Change) -> None:  # noqa: B027
        """Report the pass that the work has just had."""

    def finish(self, status: Status, engine_facts: Mapping[str, Any], error: str | None, too_large: bool) -> None:
        if self.failure:
            status, error = "failed", self.failure
        work, result = self._work, empty_result(self.job, status, engine_facts, error, too_large)
        stats, passes = result.stats, work.passes - work.accepted_drafts
        queued = (
            min(max(self.started - self.job.received, 0.0), stats["elapsed_s"]) if self.started else stats["queue_s"]
        )
        stats |= {
            "cached_tokens": work.cached_tokens,
            "forward_passes": passes,
            "guesses": work.drafts,
            "accepted_length": work.passes / passes if passes else 0.0,
            "prefill_passes": work.prefill_passes,
            "waited_passes": self.waited_passes,
            "queue_s": queued,
            "wait_s": max(stats["elapsed_s"] - self.running_s, queued),
            "generation_elapsed_s": stats["elapsed_s"] - queued,
        }
        result = self._fill(result)
        self.delivered = True
        self.listener(result)

    @abstractmethod
    def _fill(self, result: Result) -> Result:
        """Add what the work has produced, to the result and to its stats."""


class ScoreReporter(WorkReporter):
    def __init__(self, scorer: Scorer, listener: Listener) -> None:
        super().__init__(scorer, listener)
        self._scorer = scorer

    def _fill(self, result: Result) -> Result:
        result.stats["masked_views"] = self._scorer.masked_views
        if result.status != "ok":
            return result
        result.stats["finish_reason"] = "stop"
        return replace(result, finish_reason="stop", likelihoods=self._scorer.likelihoods())


class Reporter(WorkReporter):
    def __init__(self, sequence: MaskedDiffusion, tokenizer: Tokenizer, listener: Listener) -> None:
        super().__init__(sequence, listener)
        self._sequence = sequence
        self._tokenizer = tokenizer
        self._trace: list[dict[str, Any]] = []
        self._final_tokens = self._sent_chars = self._sent_tokens = self._sent_at_pass = 0

    def progress(self, change: Change) -> None:
        sequence = self._sequence
        if sequence.settings.trace:
            self._trace.append(trace_record(len(self._trace), change, sequence, self._tokenizer))
            self.listener(Step(sequence.job, self._trace[-1]))
        if self._sent_chars and sequence.passes - self._sent_at_pass < self.batch_size // _DELTAS_A_PASS:
            return
        final_tokens = sequence.final_tokens
        if final_tokens > self._final_tokens and not sequence.settings.summary_truncate_repetition:
            self._final_tokens = final_tokens
            text, tokens = sequence.detokenizer.safe_prefix(final_tokens)
            if len(text) > self._sent_chars:
                self._send(text, tokens)

    def _fill(self, result: Result) -> Result:
        sequence, stats = self._sequence, result.stats
        settings, detokenizer = sequence.settings, sequence.detokenizer
        text = raw = detokenizer.reply()
        token_ids = detokenizer.tokens[: detokenizer.end.tokens if detokenizer.end else None]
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
            if len(text) > self._sent_chars or self._logprobs(self._sent_tokens, len(token_ids)):
                self._send(text, len(token_ids))
        scores, kept = sequence.answer_scores, sequence.kept_try
        has_given_text = sequence.is_dictated or self.job.prompt.is_prefilled
        stats |= {
            "output_chars": len(text),
            "completion_tokens": len(token_ids),
            "generated_tokens": len(sequence.last_commits),
            "tokens_per_forward": len(token_ids) / stats["forward_passes"] if sequence.passes else 0.0,
            "output_sha256": text_sha256(text),
            "answer_score": None if kept is None or has_given_text else scores[kept],
            "tries": len(scores) + (kept is None and sequence.passes > 0),
            "kept_try": kept,
            "edit_count": sequence.edit_count,
            **sequence.counters.figures(len(sequence.last_commits)),
        }
        return replace(
            result,
            text=text,
            finish_reason=stats["finish_reason"],
            token_ids=token_ids,
            canvas_ids=sequence.canvas.tolist(),
            logprobs=self._logprobs(0, len(token_ids)),
            trace=self._trace,
            rank_score=0.0 if kept is None else scores[kept],
        )

    def _send(self, text: str, tokens: int) -> None:
        self.listener(Delta(self.job, text[self._sent_chars :], self._logprobs(self._sent_tokens, tokens)))
        self._sent_chars, self._sent_tokens, self._sent_at_pass = len(text), tokens, self._sequence.passes

    def _logprobs(self, start: int, stop: int) -> list[TokenLogprob]:
        if self._sequence.settings.top_logprobs is None:
            return []
        commits = (self._sequence.last_commits[position] for position in range(start, stop))
        return [TokenLogprob(commit.token, commit.logprob, commit.top) for commit in commits]
