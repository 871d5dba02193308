"""Reading request bodies within a bound on the bytes that are held, and noticing a client that hangs up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from acdir_server.api.errors import ApiError
from acdir_server.errors import OverloadedError

T = TypeVar("T")

LARGE_BODY = 128 * 2**10
_HELD_BODIES = 16
_MIN_HELD_BYTES = 128 * 2**20
_SILENCE_S = 60


class BodyReader:
    """Counts the bytes of all bodies that are being received or wait to be parsed. Only the event loop uses it."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_held = max(_HELD_BODIES * max_body_bytes, _MIN_HELD_BYTES)
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request, limit: int, flag: str) -> AsyncIterator[bytearray]:
        """Yield the body, and empty it afterwards, since a traceback or a cancelled task may still refer to it."""
        too_large = f"The body is larger than {limit} bytes (--{flag})."
        if float(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large, code="limit_exceeded")
        body, chunks = bytearray(), request.stream()
        try:
            while chunk := await _next_chunk(chunks):
                if len(body) + len(chunk) > limit:
                    raise ApiError(413, too_large, code="limit_exceeded")
                # Small bodies get twice the budget, so that large bodies cannot starve them.
                if self._held + len(chunk) > self._max_held * (1 if len(body) + len(chunk) > LARGE_BODY else 2):
                    raise OverloadedError(
                        f"{self._max_held // 2**20} MiB of request bodies are waiting to be read. Try again soon."
                    )
                body += chunk
                self._held += len(chunk)
            yield body
        finally:
            self._held -= len(body)
            body.clear()


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        async with asyncio.timeout(_SILENCE_S):
            return await anext(chunks, b"")
    except TimeoutError:
        raise ApiError(408, f"No more of the body came for {_SILENCE_S} s. Send the request again.") from None


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the client hangs up. The body must have been read."""
    task, hang_up = asyncio.ensure_future(work), asyncio.create_task(_hang_up(request))
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hang_up.cancel()


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
