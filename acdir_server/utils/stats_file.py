"""Writing lines to a file from a background thread, so that a slow or full disk blocks no request."""

import contextlib
import json
import logging
import os
import stat
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from acdir_server.errors import UsageError

log = logging.getLogger(__name__)

RETRY_S = 1.0
MAX_WAITING_BYTES = 256 * 2**20  # A row repeats its request's logit biases, so counting rows is not enough.
_OWNER_ONLY = 0o600


class LineQueue:
    """Passes lines to `write` in order, retrying after an `OSError`. A full queue drops new lines."""

    def __init__(self, write: Callable[[bytes], None], capacity: int) -> None:
        self.dropped = 0
        self._write = write
        self._capacity = capacity
        self._lines: deque[tuple[bytes, Future[None]]] = deque()
        self._bytes_put = self._bytes_written = 0  # Each has a single writer thread, so no lock is needed.
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="acdir-lines", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._lines)

    def put(self, line: bytes) -> Future[None] | None:
        """Queue a line. Return a future that completes when it is written, or None if it was dropped."""
        if len(self._lines) >= self._capacity or (self._lines and self._waiting_bytes() > MAX_WAITING_BYTES):
            self.dropped += 1
            return None
        written: Future[None] = Future()
        written.set_running_or_notify_cancel()  # A waiter that times out must not cancel the future.
        self._bytes_put += len(line)
        self._lines.append((line, written))
        self._wake.set()
        return written

    def close(self, timeout_s: float) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(timeout_s)

    def _waiting_bytes(self) -> int:
        return self._bytes_put - self._bytes_written

    def _work(self) -> None:
        while True:
            self._wake.wait(RETRY_S if self._lines else None)
            self._wake.clear()
            last_round = self._closing
            with contextlib.suppress(OSError):
                while self._lines:
                    self._write(self._lines[0][0])
                    self._bytes_written += len(self._lines[0][0])
                    self._lines.popleft()[1].set_result(None)
            if last_round:
                return


class StatsFile:
    """A JSON Lines file that follows its path through rotation and deletion, and keeps rows while the disk is full."""

    def __init__(self, path: str | Path, capacity: int = 50_000) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.failing = False
        self._descriptor: int | None = None
        self._end: int | None = None  # The file's size after our last write.
        self._unwritten = b""  # The remainder of a partly written row.
        try:
            self._open()
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Cannot write the stats file {path} ({error}). Give --stats_jsonl another path."
            ) from error
        self.queue = LineQueue(self._write, capacity)

    def append(self, row: Mapping[str, Any]) -> Future[None] | None:
        written = self.queue.put(json.dumps(row).encode() + b"\n")
        if written is None and self.queue.dropped == 1:
            log.error("%d stats rows wait for %s. New rows are lost until it takes them.", len(self.queue), self.path)
        return written

    def close(self) -> None:
        self.queue.close(timeout_s=10)
        if lost := len(self.queue) + self.queue.dropped:
            log.error("%d stats rows could not be written to %s.", lost, self.path)
        if not self.queue:  # Otherwise the thread may still be inside a write.
            self._close_file()

    def _write(self, line: bytes) -> None:
        try:
            self._write_whole(line)
        except OSError as error:
            if not self.failing:
                log.error("Cannot write stats to %s (%s). Serving goes on; the rows wait in memory.", self.path, error)
            self.failing = True
            raise
        if self.failing:
            log.warning("Writing stats to %s works again.", self.path)
        self.failing = False

    def _write_whole(self, line: bytes) -> None:
        descriptor = self._open()
        found = os.fstat(descriptor)
        if stat.S_ISREG(found.st_mode) and found.st_size != self._end:
            # Another process wrote last. If a killed writer left half a line there, close that line first.
            self._unwritten = (b"\n" if self._ends_mid_line(found.st_size) else b"") + line
        self._unwritten = self._unwritten or line
        self._end = found.st_size
        while self._unwritten:
            count = os.write(descriptor, self._unwritten)
            self._unwritten = self._unwritten[count:]
            self._end += count

    def _ends_mid_line(self, size: int) -> bool:
        try:
            with self.path.open("rb") as file:
                return size > 0 and os.pread(file.fileno(), 1, size - 1) not in (b"\n", b"")
        except OSError:
            return False

    def _open(self) -> int:
        with contextlib.suppress(OSError):
            if self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                return self._descriptor
        self._close_file()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Without O_NONBLOCK, opening a pipe that nobody reads would wait for ever.
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, _OWNER_ONLY)
        os.set_blocking(self._descriptor, True)
        _make_private(self._descriptor)
        return self._descriptor

    def _close_file(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        self._descriptor, self._end, self._unwritten = None, None, b""


def _make_private(descriptor: int) -> None:
    """Set mode 600 on a file that all users may access. A file shared with only a group is left unchanged."""
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode) and mode & stat.S_IRWXO:
        with contextlib.suppress(OSError):  # Fails on another user's file, or a file system without modes.
            os.fchmod(descriptor, _OWNER_ONLY)
