"""The script that `sandbox.py` starts. It forks: the child runs the program, and the parent supervises the child.

The script reads its job from standard input, and prints two JSON lines: the program's process id, then the outcome.
The program has no descriptor for that output. Its process stores the verdict in shared memory.
"""

import contextlib
import json
import mmap
import os
import resource
import signal
import socket
import sys
import threading
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import sandbox_rules, sandbox_supervisor
else:
    sys.path.append(os.path.dirname(__file__))
    import sandbox_rules
    import sandbox_supervisor

    sys.path.pop()

# The first byte of the shared memory. The cause of a failure follows it.
_NOT_STARTED, _RUNNING, _PASSED, _FAILED = range(4)
_CAUSE_CHARS = 300


def main() -> None:
    order = json.load(sys.stdin)
    verdict = mmap.mmap(-1, 4096)
    readable = sandbox_rules.readable_paths()
    ours, theirs = socket.socketpair()
    if (program := os.fork()) == 0:
        _run_program(order, readable, verdict, theirs)
    theirs.close()
    print(json.dumps({"pid": program}), flush=True)
    supervisor = sandbox_supervisor.Supervisor(program, os.getcwd(), readable, order["most_processes"])
    signal.signal(signal.SIGALRM, lambda *_: os.kill(program, signal.SIGKILL))
    signal.alarm(order["wall_seconds"])
    try:
        names, listeners, _, _ = socket.recv_fds(ours, 2**16, 1)
        if listeners:
            threading.Thread(target=supervisor.serve, args=(listeners[0], dict(json.loads(names))), daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    finally:
        signal.alarm(0)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(program, signal.SIGKILL)
        supervisor.remove_shared_memory()
    print(json.dumps(_outcome(verdict, status)), flush=True)
    os._exit(0)


def _outcome(verdict: mmap.mmap, status: int) -> dict[str, str | None]:
    state, cause = verdict[0], verdict[1:].rstrip(b"\0").decode(errors="replace")
    if state == _NOT_STARTED:
        return {"not_started": cause or f"its process ended with status {status}"}
    if state in (_PASSED, _FAILED):
        return {"failure": None if state == _PASSED else cause or "it raised an exception"}
    is_late = status in (-signal.SIGKILL, -signal.SIGXCPU)
    return {"failure": "it ran out of time" if is_late else f"it ended early ({status})"}


def _run_program(order: dict[str, Any], readable: list[str], verdict: mmap.mmap, supervisor: socket.socket) -> None:
    """Confine this process, run the program, store its verdict and exit."""
    getpid, leave, pid = os.getpid, os._exit, os.getpid()  # The program may replace what `os` holds.
    try:
        _confine(order, readable, supervisor)
        verdict[0] = _RUNNING
        # The program is not `__main__`, so a reply's demonstration under that guard does not run.
        module = sys.modules["solution"] = ModuleType("solution")
        exec(_compile_first(order["readings"]), vars(module))
        if getpid() == pid:  # A process that the program forked gets here too.
            verdict[0] = _PASSED
    except BaseException as error:
        if getpid() == pid:
            if verdict[0] == _RUNNING:
                verdict[0] = _FAILED
            cause = " ".join(f"{type(error).__name__}: {error}"[:_CAUSE_CHARS].split()).removesuffix(":")
            verdict.seek(1)
            verdict.write(cause.encode(errors="replace"))
    finally:
        leave(0)


def _confine(order: dict[str, Any], readable: list[str], supervisor: socket.socket) -> None:
    os.setsid()
    output = os.open(order["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    own_path = list(sys.path)
    sys.path += order["import_path"]  # Import the guards' libraries from the evaluating process's path.
    guards = order["guards"]
    calls = sandbox_rules.call_filter("supervisor" in guards) if "seccomp" in guards else None
    if "landlock" in guards:
        sandbox_rules.restrict_files(readable, os.getcwd(), order["output"])
    # An editable install puts a project's folder on the path.
    sys.path[:] = [each for each in own_path if sandbox_rules.is_within(os.path.realpath(each), readable)]
    _set_limits(order)
    if calls:
        os.close(listener := os.dup(0))  # Loading the filter opens its listener, as the lowest free descriptor.
        calls.load()
        if "supervisor" in guards:
            socket.send_fds(supervisor, [json.dumps(sandbox_rules.supervised_numbers()).encode()], [listener])
    supervisor.close()
    os.closerange(3, 256)


def _set_limits(order: dict[str, Any]) -> None:
    limits = {
        resource.RLIMIT_CPU: order["cpu_seconds"],
        resource.RLIMIT_AS: order["memory_bytes"],
        resource.RLIMIT_FSIZE: order["file_bytes"],
        resource.RLIMIT_CORE: 0,
    }
    for kind, value in limits.items():
        with contextlib.suppress(ValueError):  # A lower limit is in force already.
            resource.setrlimit(kind, (value, value))


def _compile_first(readings: list[str]) -> CodeType:
    for source in readings[:-1]:
        with contextlib.suppress(SyntaxError):
            return compile(source, "solution.py", "exec")
    return compile(readings[-1], "solution.py", "exec")


if __name__ == "__main__":
    main()
