"""Recording each result: its stats row, the metrics, and a log line when its request ends."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from acdir_server.api.metrics import Metrics
from acdir_server.api.request_parser import texts_of
from acdir_server.api.stored_row import without_user_text
from acdir_server.errors import UsageError
from acdir_server.jobs import Job, Result
from acdir_server.planner import Input
from acdir_server.utils.stats_file import StatsFile

log = logging.getLogger(__name__)

PREVIEW_VARIABLE = "ACDIR_SERVER_PROMPT_PREVIEW_CHARS"
ORIGINAL_LOG = "acdir_server.original"  # Under --preset original, this logger writes to standard output.
_WRITE_WAIT_S = 0.25
_SUMMED = (
    "completion_tokens",
    "forward_passes",
    "policy_decisions",
    "remask_count",
    "unique_remask_count",
    "effective_change_count",
)
_ITEM_KEYS = ("item_index", "status", "output_chars", *_SUMMED)


def preview_chars() -> int:
    given = os.environ.get(PREVIEW_VARIABLE, "").strip() or "0"
    try:
        return max(int(given), 0)
    except ValueError:
        raise UsageError(f"${PREVIEW_VARIABLE} is {given!r}. Set it to a whole number, or unset it.") from None


@dataclass
class _OpenRequest:
    choices: int
    preview: str
    rows: list[dict[str, Any]] = field(default_factory=list)


class Recorder:
    def __init__(self, metrics: Metrics, stats: StatsFile | None, original_lines: bool = False) -> None:
        self._original_log = logging.getLogger(ORIGINAL_LOG) if original_lines else None
        self._metrics = metrics
        self._stats = stats
        self._last_write: Future[None] | None = None
        self._slow_write: Future[None] | None = None
        switch = os.environ.get("ACDIR_SERVER_REQUEST_LOG", "").strip().lower()
        self._logs_requests = switch in ("", "1", "true", "yes", "y", "on")
        self._preview_chars = preview_chars()
        self._open: dict[str, _OpenRequest] = {}

    def on_accepted(self, jobs: Sequence[Job], inputs: Sequence[Input]) -> None:
        if self._logs_requests:
            preview = "\n".join(filter(None, texts_of(inputs[0])))[: self._preview_chars] if self._preview_chars else ""
            self._open[jobs[0].request_id] = _OpenRequest(len(jobs), preview)
            figures = {"n": len(jobs), "prompt_chars": jobs[0].prompt.chars}
            self._log_original("request start", jobs[0].request_id, figures)

    def on_result(self, result: Result) -> None:
        if self._stats:
            self._last_write = self._stats.append(without_user_text(result.stats))
        self._metrics.observe(result)
        if request := self._open.get(result.job.request_id):
            request.rows.append(result.stats)
            self._on_row(result.job.request_id, request)

    async def written(self) -> None:
        """Wait briefly for queued rows to reach the file, so that a client that has its reply finds its row."""
        write = self._last_write
        is_behind = self._slow_write is not None and not self._slow_write.done()
        if write and not write.done() and not is_behind:
            await asyncio.wait([asyncio.wrap_future(write)], timeout=_WRITE_WAIT_S)
            self._slow_write = write

    def _on_row(self, request_id: str, request: _OpenRequest) -> None:
        row = request.rows[-1]
        self._log_original("request item done", request_id, {key: row[key] for key in _ITEM_KEYS if key in row})
        if len(request.rows) == request.choices:
            figures = _figures(self._open.pop(request_id))
            log.info("request %s %s", request_id, _format_figures(figures))
            self._log_original("request done", request_id, figures)

    def _log_original(self, what: str, request_id: str, figures: Mapping[str, Any]) -> None:
        if self._original_log:
            self._original_log.info("%s request_id=%s %s", what, request_id, _format_figures(figures))


def _figures(request: _OpenRequest) -> dict[str, Any]:
    rows = request.rows
    first = rows[0]
    candidates = max(first["n"], first["best_of"])
    figures = {
        "status": "+".join(sorted({row["status"] for row in rows})),
        "choices": len(rows),
        "elapsed_s": f"{max(row['elapsed_s'] for row in rows):.2f}",
        "remask_method": first["remask_method"],
        "prompt_tokens": sum(row["prompt_tokens"] for row in rows if row["item_index"] % candidates == 0),
        **{key: sum(row[key] for row in rows) for key in _SUMMED},
    }
    if "scored_items" in first:
        figures["scored_items"] = sum(row["scored_items"] for row in rows)
    if request.preview:
        figures["prompt"] = repr(request.preview)
    return figures


def _format_figures(figures: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in figures.items())
