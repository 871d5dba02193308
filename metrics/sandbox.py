"""Run a generated program in another process, confined to its folder and under limits."""

import contextlib
import functools
import json
import logging
import os
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_CHILD = Path(__file__).with_name("sandbox_child.py")
_FILE_BYTES = 8 * 2**20  # For each file that a program writes, including its output.
_MAX_PROCESSES = 512  # Started by one program, in all.
_WALL_TIME_FACTOR = 4  # A busy machine must not fail a right program, so the real limit is on CPU time.
_START_SECONDS = 60
_REMOVAL_TRIES = 3

Guards = tuple[str, ...]
CONFINED: Guards = ("landlock", "seccomp", "supervisor")
# Fallback guard sets, strongest first, each with the harm that a program can then do.
_FALLBACK_GUARDS: dict[Guards, str] = {
    ("landlock", "seccomp"): "change the modes and times of your files, and reach Unix sockets and your processes",
    ("landlock",): "change the modes and times of your files, and reach the network and your processes",
    ("seccomp",): "read, change and delete your files, and reach Unix sockets and your processes",
    (): "read, change and delete your files, and reach the network and your processes",
}
_PROBE = "import os, random, zlib; open('probe', 'w').close(); os.chmod('probe', 0o600)"


class UnconfinedError(Exception):
    """This system cannot confine a program. The message is the cause."""


@dataclass(frozen=True)
class Limits:
    seconds: int = 10
    memory_gib: float = 2


@functools.cache
def choose_guards(allow_unconfined: bool) -> Guards:
    """Return all guards or, if that is allowed, the strongest that work on this system."""
    cause = _probe(CONFINED)
    if cause is None:
        return CONFINED
    if not allow_unconfined:
        raise UnconfinedError(cause)
    guards = next((each for each in _FALLBACK_GUARDS if _probe(each) is None), ())
    log.warning("This system cannot confine generated code (%s). A program can %s.", cause, _FALLBACK_GUARDS[guards])
    return guards


def _probe(guards: Guards) -> str | None:
    try:
        return run_program([_PROBE], Limits(), guards)
    except ChildProcessError as error:
        return str(error)


def run_program(readings: Sequence[str], limits: Limits, guards: Guards = CONFINED) -> str | None:
    """Run the first of `readings` that compiles. Return None if it ran to its end, else the cause in one line.

    An `OSError` means that the program could not be run, which says nothing about the program.
    """
    wall_seconds = _WALL_TIME_FACTOR * limits.seconds
    with _temporary_folder() as root, tempfile.TemporaryFile() as report, tempfile.TemporaryFile() as errors:
        folder = root / "program"
        folder.mkdir()
        order = {
            "readings": readings,
            "guards": guards,
            "output": str(root / "output"),
            "import_path": [os.path.abspath(each) for each in sys.path],
            "cpu_seconds": limits.seconds,
            "wall_seconds": wall_seconds,
            "memory_bytes": int(limits.memory_gib * 2**30),
            "file_bytes": _FILE_BYTES,
            "most_processes": _MAX_PROCESSES,
        }
        with subprocess.Popen(
            [sys.executable, "-P", "-B", "-X", "utf8", _CHILD],
            stdin=subprocess.PIPE,
            stdout=report,
            stderr=errors,
            cwd=folder,
            env=_environment(folder),
            start_new_session=True,
        ) as child:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.communicate(json.dumps(order).encode(), timeout=wall_seconds + _START_SECONDS)
            finally:
                child.kill()
                report.seek(0)
                lines = [json.loads(line) for line in report]
                if len(lines) == 1:  # The child was killed before it could end the program.
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(lines[0]["pid"], signal.SIGKILL)
        match lines:
            case [_, {"failure": failure}]:
                return failure
            case [_, {"not_started": cause}]:
                raise ChildProcessError(cause)
            case [_] if child.returncode < 0:
                return "it was killed"
        errors.seek(0)
        last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(last_line or f"its process ended with status {child.returncode}")


def _environment(folder: Path) -> dict[str, str]:
    """Return what Python needs to start and to find its packages. The other variables may hold secrets."""
    return {
        **dict.fromkeys(("HOME", "TMPDIR"), str(folder)),
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        **{name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        **({"PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else {}),
        "PYTHONHASHSEED": "0",
        "USER": "program",
    }


@contextlib.contextmanager
def _temporary_folder() -> Iterator[Path]:
    """Yield a new folder, and remove it with `rm`: `shutil.rmtree` fails on a deep tree."""
    root = Path(tempfile.mkdtemp(prefix="acdir-code-")).resolve()
    run = functools.partial(subprocess.run, stderr=subprocess.DEVNULL, env={"PATH": os.defpath}, start_new_session=True)
    try:
        yield root
    finally:
        for _ in range(_REMOVAL_TRIES):  # A process that was just killed may still finish a write.
            if run(["rm", "-rf", root]).returncode == 0:
                break
            run(["chmod", "-R", "u+rwx", root])
        else:
            log.warning("%s could not be removed.", root)
