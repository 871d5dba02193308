"""The server process: its port, signals, graceful shutdown and exit status."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from acdir_server.api.context import Context
from acdir_server.api.errors import ApiError
from acdir_server.api.options import ServerOptions
from acdir_server.errors import UsageError

log = logging.getLogger(__name__)

_BACKLOG = 4096
_IDLE_CONNECTION_S = 620  # Longer than clients' and proxies' keep-alive, so none reuses a closing connection.
_FAILURE_NOTICE_S = 1.0  # How long /health reports a failed engine before the process exits.
_LAST_REPLIES_S = 2.0
_EXIT_S = 60


def listen(options: ServerOptions) -> socket.socket:
    """Bind the port. This comes before the weights load, so that a port in use costs no time."""
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, ValueError) as error:
        raise UsageError(f"--host {options.host!r} is no address ({error}). Try 127.0.0.1.") from error
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    check_exposure(str(address[0]), options)
    # asyncio turns Nagle's delay off only for sockets that name TCP as their protocol.
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise UsageError(f"Port {options.port} is in use. Stop what holds it, or give another --port.") from error
        where = f"{options.host}:{options.port}"
        raise UsageError(f"Cannot listen on {where} ({error.strerror}). Give another --host or --port.") from error
    return listener


def check_exposure(address: str, options: ServerOptions) -> None:
    """Refuse an address beyond loopback, unless there is a key or the user has asked for none."""
    if ipaddress.ip_address(address).is_loopback or options.api_key:
        return
    if not options.allow_unauthenticated:
        raise UsageError(
            f"On {address}, other machines can reach the server, and it has no API key. Set $ACDIR_API_KEY or "
            "--api_key. To let anyone who reaches it use it, give --allow_unauthenticated."
        )
    log.warning("Listening on %s without an API key: anyone who can reach it may use it.", address)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Protocol(H11Protocol):
    def send_400_response(self, msg: str) -> None:
        """Send the 400 for invalid HTTP in OpenAI's error format."""
        body = bytes(ApiError(400, "The request is not valid HTTP, or its headers are too long.").response().body)
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        if self.cycle is None or not self.cycle.response_started or self.cycle.response_complete:
            self.transport.write(f"HTTP/1.1 400 Bad Request\r\n{head}\r\n\r\n".encode() + body)
        self.transport.close()


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers: Uvicorn's would kill the process before the last stats rows are written."""
        yield


def build_uvicorn(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Protocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_CONNECTION_S,
    )
    return _Uvicorn(config)


async def serve(app: FastAPI, listener: socket.socket, on_ready: Callable[[], None]) -> int:
    """Serve until a signal or the engine's failure, and return the exit status."""
    context: Context = app.state.context
    service, loop = context.service, asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()
    hurry: asyncio.Future[None] = loop.create_future()

    def stop_or_hurry() -> None:
        if not hurry.done():
            (hurry if stop.done() else stop).set_result(None)

    def on_failure(reason: str) -> None:
        log.critical("The server exits. %s", reason)
        signal.alarm(_EXIT_S)  # SIGALRM kills the process even if the GPU driver hangs at exit.
        for _ in (stop, hurry):  # There is nothing left to drain.
            loop.call_later(_FAILURE_NOTICE_S, stop_or_hurry)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop_or_hurry)
    server = build_uvicorn(app)
    await service.start(context.recorder.on_result, on_failure)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        on_ready()
        await asyncio.wait([serving, stop], return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        load, patience = service.load(), context.options.drain_timeout_s
        if left := load.running + load.waiting:
            log.info("Stopping. %d sequences get up to %g s to finish; a second signal cancels them.", left, patience)
        await asyncio.wait([serving, hurry], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await service.close()
    # Every request has its last event now. Only clients that have stalled while reading or sending remain.
    await asyncio.wait([serving], timeout=_LAST_REPLIES_S)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await serving
    return 1 if service.failure else 0
