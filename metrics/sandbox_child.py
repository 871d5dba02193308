"""The process that `sandbox.py` starts. It forks: one half runs the program, and the other ends it in time.

It reads its order from standard input, and reports in lines: "started", then "passed" or what went wrong.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import sys
from types import ModuleType
from typing import Any

_NEW_USER, _NEW_PID, _NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
_MOST_PROCESSES = 256


def main() -> None:
    order = json.load(sys.stdin)
    if order["isolate"]:
        _enter_namespaces()
    if (program := os.fork()) == 0:
        try:
            _set_limits(order)
            _tell(order, "started")
            _tell(order, _execute(order["readings"]))
        finally:
            os._exit(0)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(program, signal.SIGKILL))
    signal.alarm(order["wall_seconds"])
    status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    _tell(order, "it ran out of time" if status in (-signal.SIGKILL, -signal.SIGXCPU) else f"it ended early ({status})")


def _enter_namespaces() -> None:
    """No network, and no sight of other processes. When the program ends, so do all that it started."""
    maps = {"setgroups": "deny", "uid_map": f"1 {os.getuid()} 1", "gid_map": f"1 {os.getgid()} 1"}
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_USER | _NEW_PID | _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "unshare failed")
    for name, content in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(content)


def _set_limits(order: dict[str, Any]) -> None:
    limits = {
        resource.RLIMIT_CPU: order["cpu_seconds"],
        resource.RLIMIT_AS: order["memory_bytes"],
        resource.RLIMIT_FSIZE: order["file_bytes"],
        resource.RLIMIT_CORE: 0,
    }
    if order["isolate"]:  # Outside a namespace, the user's other processes would count.
        limits[resource.RLIMIT_NPROC] = _MOST_PROCESSES
    for kind, value in limits.items():
        with contextlib.suppress(ValueError):  # A lower limit is in force already.
            resource.setrlimit(kind, (value, value))


def _execute(readings: list[str]) -> str:
    """The program is not `__main__`, so a reply's demonstration under that guard does not run."""
    module = sys.modules["solution"] = ModuleType("solution")
    try:
        for index, source in enumerate(readings, 1):
            try:
                code = compile(source, "solution.py", "exec")
                break
            except SyntaxError:
                if index == len(readings):
                    raise
        exec(code, vars(module))
    except BaseException as error:
        return " ".join(f"{type(error).__name__}: {error}"[:300].split()).removesuffix(":")
    return "passed"


def _tell(order: dict[str, Any], line: str) -> None:
    os.write(order["report"], f"{line}\n".encode(errors="replace"))


if __name__ == "__main__":
    main()
