"""Running a generated program in another process, under limits. They guard against accidents, not attacks."""

import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_CHILD = Path(__file__).with_name("sandbox_child.py")
_FILE_BYTES = 8 * 2**20  # For each file that it writes, its output included.
_WALL_TIME_FACTOR = 4  # A busy machine must not fail a right program, so the real limit is on CPU time.
_START_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    seconds: int = 10
    memory_gib: float = 2


def run_program(readings: Sequence[str], limits: Limits) -> str | None:
    """Run the first of `readings` that compiles. None if it ran to its end; else why not, in a line."""
    return _run(readings, limits, can_isolate())


@functools.cache
def can_isolate() -> bool:
    """Whether this system lets a program have network and process namespaces of its own."""
    try:
        is_possible = _run(["open('probe', 'w').close()"], Limits(), isolate=True) is None
    except ChildProcessError:
        is_possible = False
    if not is_possible:
        log.warning("This system grants no user namespaces, so generated code can reach the network.")
    return is_possible


def _run(readings: Sequence[str], limits: Limits, isolate: bool) -> str | None:
    wall_seconds = _WALL_TIME_FACTOR * limits.seconds
    with (
        tempfile.TemporaryDirectory(prefix="acdir-code-", ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as report,
    ):
        order = {
            "readings": readings,
            "isolate": isolate,
            "cpu_seconds": limits.seconds,
            "wall_seconds": wall_seconds,
            "memory_bytes": int(limits.memory_gib * 2**30),
            "file_bytes": _FILE_BYTES,
            "report": report.fileno(),
        }
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with subprocess.Popen(
            [sys.executable, "-P", "-B", "-X", "utf8", _CHILD],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=scratch,
            env={"HOME": scratch, "TMPDIR": scratch, "PYTHONHASHSEED": "0", **threads, **_library_path()},
            pass_fds=[report.fileno()],
            start_new_session=True,
        ) as child:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.communicate(json.dumps(order).encode(), timeout=wall_seconds + _START_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        report.seek(0)
        output.seek(0)
        match report.read(2000).decode(errors="replace").splitlines():
            case ["started", "passed", *_]:
                return None
            case ["started", cause, *_]:
                return cause
            case ["started"]:
                return "it was killed"
        told = output.read(2000).decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(f"The process for generated code did not start ({told or child.returncode})")


def _library_path() -> dict[str, str]:
    """Some builds of Python need it to start. The rest of the environment may hold secrets."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
