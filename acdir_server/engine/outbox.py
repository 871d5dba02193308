"""Reports wait here until the device has its next pass, so that decoding text and waking callers overlap with it."""

import logging
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from acdir_server.decoding.algorithms.base import Change
from acdir_server.engine.output_processor import WorkReporter, empty_result
from acdir_server.jobs import Status

log = logging.getLogger(__name__)


class Ending(NamedTuple):
    status: Status
    error: str | None = None
    too_large: bool = False


class Outbox:
    """A report that raises fails its own job, which still gets a result, and no other."""

    def __init__(self, engine_facts: Mapping[str, Any]) -> None:
        self._facts = engine_facts
        self._reports: deque[tuple[WorkReporter, Change | Ending]] = deque()

    def __len__(self) -> int:
        return len(self._reports)

    def put(self, reporter: WorkReporter, report: Change | Ending) -> None:
        self._reports.append((reporter, report))

    def flush(self) -> None:
        while self._reports:
            reporter, report = self._reports.popleft()
            try:
                if isinstance(report, Ending):
                    reporter.finish(report.status, self._facts, report.error, report.too_large)
                elif not reporter.failure:
                    reporter.progress(report)
            except Exception as error:
                log.exception("A report of request %s failed.", reporter.job.request_id)
                reporter.failure = f"The answer could not be reported ({type(error).__name__}). See the server's log."
                if isinstance(report, Ending) and not reporter.delivered:
                    with suppress(Exception):  # The listener itself may be what is broken.
                        reporter.listener(empty_result(reporter.job, "failed", self._facts, reporter.failure))
