"""Sending an `OutputStream` to the client, and cancelling its jobs when the client disconnects."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from acdir_server.api.context import Context
from acdir_server.api.errors import ApiError, as_api_error
from acdir_server.api.replies import Reply, ReplyBuilder
from acdir_server.api.wire import encode_in_pieces, event, json_response
from acdir_server.engine.service import OutputStream
from acdir_server.errors import EngineStoppedError, GenerationError, RequestError
from acdir_server.jobs import Delta, Event, Result

_LARGE_REPLY_BYTES = 64 * 2**10  # Larger replies are rendered off the event loop.
_LONG_DELTA_TOKENS = 32
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Turns off nginx's response buffering.
]


class EventStream(Protocol):
    """Renders a streamed reply as server-sent events."""

    def opening(self) -> bytes: ...

    def render(self, each: Event, is_large: bool) -> bytes:
        """Return the events that tell of `each`. With `is_large` this runs in a thread, and must share the GIL."""

    def closing(self, results: Sequence[Result]) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """Return the events that end a stream which has failed."""


class Chunks:
    """The `EventStream` of chat and completions: a chunk for each event, and then `[DONE]`."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply = reply

    def opening(self) -> bytes:
        return b"".join(map(event, self._reply.opening_chunks()))

    def render(self, each: Event, is_large: bool) -> bytes:
        chunk = self._reply.chunk(each)
        if not is_large:
            return event(chunk)
        return b"data: %b\n\n" % encode_in_pieces(chunk | {"choices": iter(chunk["choices"])})

    def closing(self, results: Sequence[Result]) -> bytes:
        return (event(self._reply.usage_chunk(results)) if self._reply.wants_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return b"event: error\n" + event(error.body())


class Delivery(Response):
    """The response to an accepted request. When it ends for any reason, its unfinished jobs are cancelled."""

    def __init__(self, context: Context, outputs: OutputStream, reply: Reply, events: EventStream | None) -> None:
        super().__init__()
        self._events = events
        self._context = context
        self._outputs = outputs
        self._reply = reply
        self._request_id = reply.jobs[0].request_id
        self._hung_up = False
        self._is_large = reply.estimated_bytes > _LARGE_REPLY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._events:
                await self._stream(self._events, send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._outputs.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        self._outputs.cancel()

    async def _whole(self) -> Response:
        results = [await self._checked_result(each) async for each in self._outputs if isinstance(each, Result)]
        headers = {"x-request-id": self._request_id}
        if not self._is_large:
            return json_response(self._reply.whole(results), headers=headers)
        body = await asyncio.to_thread(lambda: encode_in_pieces(self._reply.whole(results)))
        return Response(body, headers=headers, media_type="application/json")

    async def _stream(self, events: EventStream, send: Send) -> None:
        headers = [*_STREAM_HEADERS, (b"x-request-id", self._request_id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b""
        try:
            async for chunk in self._chunks(events):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await asyncio.sleep(0)  # A backlog of events would otherwise block the event loop.
        except Exception as cause:
            error = as_api_error(cause)
            self._context.error_log.note(error, cause)
            last = events.failure(error)
        await send({"type": "http.response.body", "body": last})

    async def _chunks(self, events: EventStream) -> AsyncIterator[bytes]:
        results = list[Result]()
        yield await asyncio.to_thread(events.opening) if self._is_large else events.opening()
        while len(results) < len(self._reply.jobs):
            try:
                async with asyncio.timeout(self._context.options.stream_keepalive_s):
                    each = await anext(self._outputs)
            except TimeoutError:
                yield b": waiting\n\n"
                continue
            if isinstance(each, Result):
                results.append(await self._checked_result(each))
            yield await self._render(events, each)
        yield events.closing(results)

    async def _render(self, events: EventStream, each: Event) -> bytes:
        """Return an event's chunk. Only large chunks are rendered in a thread, which would delay small ones."""
        is_long_delta = isinstance(each, Delta) and len(each.logprobs) > _LONG_DELTA_TOKENS
        if self._is_large and (is_long_delta or isinstance(each, Result)):
            return await asyncio.to_thread(events.render, each, is_large=True)
        return events.render(each, is_large=False)

    async def _checked_result(self, result: Result) -> Result:
        """Wait for the result's stats row to be written. A failed or cancelled result raises its HTTP error."""
        await self._context.recorder.written()
        if result.status == "ok":
            return result
        if self._hung_up:
            raise ClientDisconnect
        if failure := self._context.service.failure:
            raise EngineStoppedError(failure)
        if result.status == "cancelled":
            raise EngineStoppedError("The server is shutting down. Send the request again once it is back.")
        if result.refused:
            raise RequestError(str(result.error))
        if result.too_large:
            raise RequestError(str(result.error), code="limit_exceeded")
        raise GenerationError(result.error or "Generation failed.")


def submit(context: Context, reply: Reply, events: EventStream | None = None) -> Response:
    """Queue the reply's jobs, and return its response. `events` streams a reply that is no `ReplyBuilder`."""
    if isinstance(reply, ReplyBuilder) and reply.body.stream:
        events = Chunks(reply)
    # Check again: other requests may have queued during tokenising. Do not await between the check and the submit.
    context.parser.check_room(len(reply.jobs), context.service.load().waiting)
    outputs = context.service.submit(reply.jobs)
    context.recorder.on_accepted(reply.jobs, reply.body.inputs())
    return Delivery(context, outputs, reply, events)
