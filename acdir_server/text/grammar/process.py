"""Starting and calling the child processes of `host`. A child exits when its socket is closed."""

import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from acdir_server.text.tokenizer import Tokenizer

_REPLY_TIMEOUT_S = 120  # Wall time. The CPU limits end a child long before this, unless the child was suspended.
_ROOT = str(Path(__file__).parents[3])


class ProcessEndedError(Exception):
    """The child exceeded a limit, crashed or was cancelled."""


class Process:
    """The connection to one child. The child exits when this object is cancelled or dropped, or the parent exits."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(True)  # The program may have set a default timeout.
        self.far_end.setblocking(True)
        self._connection = Connection(self._socket.fileno())
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._connection, self._socket, self.far_end)

    def call(self, *message: Any) -> Any:
        with self._lock:
            try:
                self._connection.send(message)
                if not self._poll.poll(1000 * _REPLY_TIMEOUT_S):
                    raise TimeoutError
                return self._connection.recv()
            except (EOFError, OSError):
                self.cancel()
                raise ProcessEndedError from None
            except BaseException:  # After a KeyboardInterrupt, the next call would get this one's reply.
                self.cancel()
                raise

    def cancel(self) -> None:
        """End the child, and with it a `call` that another thread is waiting for."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def hand_over(self, other: "Process") -> None:
        """Send the other process's socket to this child, which forks to serve that socket."""
        socket.send_fds(self._socket, [b"."], [other.far_end.fileno()])


def _close(connection: Connection, own: socket.socket, far_end: socket.socket) -> None:
    own.detach()  # The connection closes the descriptor that they share.
    connection.close()
    far_end.close()


class ForkServer:
    """A child that indexes the vocabulary once, and forks for each grammar. It starts when the first one comes.

    The child is a fresh interpreter: forking with threads and a GPU is unsafe, and `multiprocessing` would run the
    user's script again.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int], mask_id: int) -> None:
        self._tokenizer = tokenizer
        self._ids = (vocab_size, list(end_ids), [mask_id, *end_ids, *tokenizer.special_ids])
        self._lock = threading.Lock()
        self._process: Process | None = None

    def fork(self, process: Process) -> None:
        """Fork a child for `process`."""
        with self._lock, process.far_end:
            if server := self._process:
                with suppress(OSError):  # If the fork server was killed, start a new one.
                    return server.hand_over(process)
            self._process = server = self._start()
            server.hand_over(process)

    def close(self) -> None:
        """End the child once its forks have ended. A later grammar starts another."""
        self._process = None

    def _start(self) -> Process:
        process = Process()
        with process.far_end as far_end:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.host", str(far_end.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join([*filter(None, map(str, sys.path)), _ROOT])},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # Ctrl-C must not end the grammars of requests that are still draining.
            )
        threading.Thread(target=child.wait, name="acdir-grammar-reaper", daemon=True).start()
        try:
            process.call(self._tokenizer.as_json(), *self._ids)
        except ProcessEndedError:
            raise RuntimeError("The process for grammars could not start. Its error is on standard error.") from None
        return process
