"""The program of the child processes: one that holds the vocabulary, and a fork of it for each grammar.

The kernel enforces the limits. A fork that exceeds a limit is killed, and its caller finds the socket closed.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from acdir_server.text.grammar import limits
from acdir_server.text.grammar.matching import Matcher, Vocabulary

_ONCE_A_REPLY = ("call_ending", "finish")  # These methods may use the whole reserve of time.


def main(descriptor: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager signals every process, and the server drains.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the forks.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, ConnectionError), socket.socket(fileno=descriptor) as parent:
        with Connection(os.dup(descriptor)) as connection:
            vocabulary = Vocabulary(*connection.recv())
            connection.send(None)
        gc.freeze()  # A collection in a fork would copy every page.
        _limit_memory()
        while received := socket.recv_fds(parent, 1, 1)[1]:
            with Connection(received[0]) as connection, suppress(OSError):
                if os.fork() == 0:
                    parent.close()
                    _run_fork(connection, vocabulary)
    with suppress(ChildProcessError):
        os.wait()  # Returns when all forks have ended. In a container, nothing would reap an orphan.


def _limit_memory() -> None:
    wanted = psutil.Process().memory_info().vms + limits.MEMORY_BYTES
    inherited = [each for each in resource.getrlimit(resource.RLIMIT_AS) if each != resource.RLIM_INFINITY]
    with suppress(ValueError):  # macOS has no such limit. There the time limits bound the memory.
        resource.setrlimit(resource.RLIMIT_AS, (min([wanted, *inherited]),) * 2)


def _run_fork(connection: Connection, vocabulary: Vocabulary) -> NoReturn:
    try:
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # A crash would quote the client's form in the log.
        threading.Thread(target=_exit_on_hang_up, args=(connection,), daemon=True).start()
        _serve(connection, vocabulary)
    finally:
        os._exit(0)


def _exit_on_hang_up(connection: Connection) -> NoReturn:
    """Exit when the caller disconnects. This works during a compile, because llguidance releases the GIL."""
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    poll.poll()
    os._exit(0)


def _serve(connection: Connection, vocabulary: Vocabulary) -> None:
    """Compile one grammar, and then answer calls of its matcher's methods. A refusal is sent as a `ValueError`."""
    form, seconds = connection.recv()
    before = psutil.Process().memory_info().rss
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        matcher = Matcher(vocabulary, form)
        _send(connection, psutil.Process().memory_info().rss - before)
        reserve = limits.RESERVE_S
        while True:
            method, *arguments = connection.recv()
            reserve, began = min(reserve + limits.MEAN_TOKEN_S, limits.RESERVE_S), time.process_time()
            signal.setitimer(signal.ITIMER_PROF, reserve if method in _ONCE_A_REPLY else min(reserve, limits.TOKEN_S))
            _send(connection, getattr(matcher, method)(*arguments))
            reserve = max(reserve - (time.process_time() - began), 0)
    except ValueError as error:
        _send(connection, ValueError(str(error)))


def _send(connection: Connection, reply: object) -> None:
    signal.setitimer(signal.ITIMER_PROF, 0)
    connection.send(reply)


if __name__ == "__main__":
    main(int(sys.argv[1]))
