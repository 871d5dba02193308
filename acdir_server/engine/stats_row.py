"""The stats row: one flat record of a job, however it ended."""

import hashlib
import time
from typing import Any

from acdir_server.jobs import Job, Status
from acdir_server.metrics.remask import RemaskCounters
from acdir_server.settings import RequestSettings
from acdir_server.version import __version__

STATS_SCHEMA_VERSION = 1


def blank_row(job: Job, status: Status, error: str | None) -> dict[str, Any]:
    """Return the stats row of a job that never ran."""
    now = time.time()
    elapsed = max(now - job.received, 0.0)
    row = {
        "schema_version": STATS_SCHEMA_VERSION,
        "timestamp": now,
        "request_id": job.request_id,
        "item_index": job.item_index,
        "work": "loglikelihood" if job.scoring else "generate",
        "status": status,
        "finish_reason": None,
        **({"error": error} if error else {}),
        "retry_count": job.retry_count,
        "prompt_chars": job.prompt.chars,
        "output_chars": 0,
        "prompt_tokens": len(job.prompt.ids) + len(job.prompt.suffix_ids),
        "cached_tokens": 0,
        "completion_tokens": 0,
        "generated_tokens": 0,
        "forward_passes": 0,
        "prefill_passes": 0,
        "waited_passes": 0,
        "guesses": 0,
        "accepted_length": 0.0,
        "tokens_per_forward": 0.0,
        "cycles": 0,
        "tokens_per_cycle": None,
        "elapsed_s": elapsed,
        "queue_s": elapsed,
        "wait_s": elapsed,
        "generation_elapsed_s": 0.0,
        "first_token_s": None,
        "prompt_sha256": job.prompt.sha256,
        "output_sha256": text_sha256(""),
        "answer_score": None,
        "tries": 0,
        "kept_try": None,
        "candidate": job.candidate,
        "edit_count": 0,
        "open_ended": job.open_ended,
        **settings_row(job.settings),
        **RemaskCounters().figures(0),
        "version": __version__,
    }
    if scoring := job.scoring:
        sizes = {"scored_items": len(scoring.indices), "scored_tokens": sum(map(len, scoring.continuations))}
        row |= {"samples": scoring.samples, "is_greedy": scoring.is_greedy, **sizes, "masked_views": 0}
    if job.settings.tools:
        choice = job.settings.tool_choice if isinstance(job.settings.tool_choice, str) else "function"
        row |= {"tool_count": len(job.settings.tools), "tool_choice": choice}
        row["parallel_tool_calls"] = job.reply_format.allows_several_calls
    if job.answer is not None:
        row |= {"work": "judge", "scored_tokens": len(job.answer)}
    return row


def settings_row(settings: RequestSettings) -> dict[str, Any]:
    """Return the effective settings, in a form that a request can send again."""
    row = settings.model_dump(mode="json", exclude={"top_logprobs", "trace", "trace_scores", "tokens_per_step"})
    if settings.thinking_token_budget is not None:
        row["thinking_token_budget"] = settings.thinking_token_budget
    if not settings.causal_context:
        row["causal_context"] = False
    return row | {"count_logit_bias": ",".join(repr(bias).removesuffix(".0") for bias in settings.count_logit_bias)}


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
