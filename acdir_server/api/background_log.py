"""Logging from a background thread, so that a paused terminal or a full pipe cannot block the server."""

import contextlib
import logging
import os
from collections.abc import Iterator

from acdir_server.api.recorder import ORIGINAL_LOG
from acdir_server.utils.stats_file import LineQueue

ORIGINAL_PREFIX = "[acdir-server]"
_STDOUT, _STDERR = 1, 2


class _QueuedHandler(logging.Handler):
    def __init__(self, descriptor: int, formatter: logging.Formatter | None) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._descriptor = descriptor
        self.lines = LineQueue(self._write, capacity=10_000)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.lines.put(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)

    def _write(self, line: bytes) -> None:
        while line:
            line = line[os.write(self._descriptor, line) :]


@contextlib.contextmanager
def logging_in_background() -> Iterator[None]:
    root, original = logging.getLogger(), logging.getLogger(ORIGINAL_LOG)
    original.propagate = False
    original.setLevel(logging.INFO)
    with (
        _queued(root, _STDERR, root.handlers[0].formatter if root.handlers else None),
        _queued(original, _STDOUT, logging.Formatter(f"{ORIGINAL_PREFIX} %(message)s")),
    ):
        yield


@contextlib.contextmanager
def _queued(logger: logging.Logger, descriptor: int, formatter: logging.Formatter | None) -> Iterator[None]:
    direct, queued = logger.handlers, _QueuedHandler(descriptor, formatter)
    logger.handlers = [queued]
    try:
        yield
    finally:
        queued.lines.close(timeout_s=2)
        logger.handlers = direct
