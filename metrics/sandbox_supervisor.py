"""Decide the system calls that are safe only on the program's own files and processes.

The seccomp filter pauses each such call until the supervisor answers: see seccomp_unotify(2).
"""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from . import sandbox_rules as rules
else:
    import sandbox_rules as rules

# From <linux/seccomp.h>. pyseccomp can answer only in the process that loaded the filter.
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST = struct.Struct("QIIiIQ6Q")  # Id, thread, flags, call, architecture, instruction pointer, arguments.
_RESPONSE = struct.Struct("QqiI")  # Id, value, negative errno, flags.
_AT_FDCWD = -100
_PATH_MAX = 4096
_SUN_PATH_OFFSET = 2


class Supervisor:
    def __init__(self, group: int, folder: str, readable: Sequence[str], most_processes: int) -> None:
        """Set up the supervisor. `group` is the program's process group."""
        self._group, self._folder, self._readable = group, folder, readable
        self._forks_left = most_processes
        self._shared_memory: set[str] = set()  # Shared-memory files that the program created.

    def serve(self, listener: int, names: Mapping[int, str]) -> None:
        """Answer system calls until this process ends. `names` maps call numbers to names."""
        while True:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # A signal ended the call meanwhile.
                request = bytearray(_REQUEST.size)
                fcntl.ioctl(listener, _RECEIVE, request)
                key, thread, _, number, _, _, *arguments = _REQUEST.unpack(request)
                error = self._refusal(names[number], thread, arguments)
                fcntl.ioctl(listener, _SEND, _RESPONSE.pack(key, 0, -error, 0 if error else _CONTINUE))

    def remove_shared_memory(self) -> None:
        for path in list(self._shared_memory):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _refusal(self, name: str, thread: int, arguments: Sequence[int]) -> int:
        """Return the errno with which the call fails, or 0 if it may go on."""
        try:
            if name in rules.FORK_CALLS:
                self._forks_left -= 1
                return 0 if self._forks_left >= 0 else errno.EAGAIN
            if name in rules.SIGNAL_CALLS:
                target = _signed(arguments[0])  # 0 is the caller's group, and a negative number names a group.
                is_own = target in (0, -self._group) or (target > 0 and os.getpgid(target) == self._group)
                return 0 if is_own else errno.EPERM
            if name in rules.SOCKET_CALLS:
                path = _read_string(thread, arguments[1] + _SUN_PATH_OFFSET)  # An abstract address reads as empty.
                return 0 if path and self._is_own(_resolve(thread, _AT_FDCWD, path)) else errno.EACCES
            if name in rules.METADATA_CALLS:
                return 0 if self._is_own(_file(thread, arguments, *rules.METADATA_CALLS[name])) else errno.EACCES
            return 0 if self._may_name(name, thread, arguments) else errno.EACCES
        except OSError as error:
            return error.errno or errno.EACCES
        except (OverflowError, RecursionError):  # An invalid pointer, or a long chain of links.
            return errno.EACCES

    def _is_own(self, path: str) -> bool:
        return rules.is_within(path, [self._folder]) or path in self._shared_memory

    def _may_name(self, name: str, thread: int, arguments: Sequence[int]) -> bool:
        """Return whether the call is left to Landlock."""
        is_open = name in ("open", "openat")
        flags = arguments[1 if name == "open" else 2] if is_open else 0
        for where in rules.NAMING_CALLS[name]:
            try:
                path = _file(thread, arguments, *where)
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:  # The program is deep inside folders of its own.
                    continue
                raise
            if self._is_own(path):
                continue
            if flags & os.O_TRUNC and flags & os.O_ACCMODE == os.O_RDONLY:  # Landlock misses this before Linux 6.2.
                return False
            if rules.is_within(path, [rules.SHARED_MEMORY]):
                creates = flags & os.O_CREAT if is_open else not name.startswith("unlink")
                if creates and os.path.dirname(path) == rules.SHARED_MEMORY and not os.path.lexists(path):
                    self._shared_memory.add(path)
                elif not (is_open and flags & os.O_ACCMODE == os.O_RDONLY and rules.is_within(path, self._readable)):
                    return False
        return True


def _file(thread: int, arguments: Sequence[int], descriptor: int | None, path: int | None) -> str:
    """Return the real path of the file that the arguments at these two indexes name."""
    text = _read_string(thread, arguments[path]) if path is not None and arguments[path] else ""
    return _resolve(thread, _AT_FDCWD if descriptor is None else _signed(arguments[descriptor]), text)


def _resolve(thread: int, descriptor: int, path: str) -> str:
    start = f"/proc/{thread}/cwd" if descriptor == _AT_FDCWD else f"/proc/{thread}/fd/{descriptor}"
    for alias, real in (("/proc/self/", f"/proc/{thread}/"), ("/dev/fd/", f"/proc/{thread}/fd/")):
        if path.startswith(alias):
            path = real + path.removeprefix(alias)
    return os.path.realpath(os.path.join(start, path))


def _read_string(thread: int, address: int) -> str:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])


def _signed(argument: int) -> int:
    """Return the C `int` that a 64-bit argument holds."""
    return (argument + 2**31) % 2**32 - 2**31
