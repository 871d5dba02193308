"""Answering 503 from a thread of its own while the main thread loads the model."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from acdir_server.api.errors import ApiError
from acdir_server.api.server import build_uvicorn
from acdir_server.api.wire import json_response
from acdir_server.errors import MODEL_LOADING

_UPLOAD_S = 10
_LAST_REPLIES_S = 1.0
_POLL_S = 0.02


@contextlib.contextmanager
def answering_503(listener: socket.socket) -> Iterator[None]:
    """Answer every request on `listener` with 503. Afterwards connections wait in its backlog for the real server."""
    is_loaded = threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(_serve(listener.dup(), is_loaded),), name="acdir-loading")
    thread.start()
    try:
        yield
    finally:
        is_loaded.set()
        thread.join()


async def _serve(listener: socket.socket, is_loaded: threading.Event) -> None:
    server = build_uvicorn(_refuse)
    serving = asyncio.create_task(server.serve([listener]))
    while not (serving.done() or (server.started and is_loaded.is_set())):
        await asyncio.sleep(_POLL_S)
    # Uvicorn's shutdown would drop a client that has connected and is about to send, so first stop accepting and wait.
    for accepting in server.servers:
        asyncio.get_running_loop().remove_reader(accepting.sockets[0])
    await asyncio.sleep(_POLL_S)
    connections = server.server_state.connections
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LAST_REPLIES_S):
            while connections:
                await asyncio.sleep(_POLL_S)
    for connection in list(connections):
        connection.transport.abort()
    server.should_exit = True
    await serving


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    # Drain the body: closing during an upload resets the connection before the client reads the error.
    with contextlib.suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_UPLOAD_S):
            async for _ in Request(scope, receive).stream():
                pass
    error = ApiError(503, "The model is still loading. Try again once /health answers 200.", code=MODEL_LOADING)
    headers = {"retry-after": "1", "connection": "close"}  # A kept connection would never reach the real server.
    await json_response({"status": "loading", **error.body()}, 503, headers)(scope, receive, send)
