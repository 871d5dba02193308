"""Sending an `OutputStream` to the client, and cancelling its jobs when the client disconnects."""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from acdir_server.api.context import Context
from acdir_server.api.errors import as_api_error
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


class Delivery(Response):
    """The response to an accepted request. When it ends for any reason, its unfinished jobs are cancelled."""

    def __init__(self, context: Context, outputs: OutputStream, reply: Reply) -> None:
        super().__init__()
        self._context = context
        self._outputs = outputs
        self._reply = reply
        self._request_id = reply.jobs[0].request_id
        self._hung_up = False
        self._is_large = reply.estimated_bytes > _LARGE_REPLY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if isinstance(self._reply, ReplyBuilder) and self._reply.body.stream:
                await self._stream(self._reply, send)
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
        body = await asyncio.to_thread(lambda: encode_in_pieces(self._reply.whole_lazily(results)))
        return Response(body, headers=headers, media_type="application/json")

    async def _stream(self, reply: ReplyBuilder, send: Send) -> None:
        headers = [*_STREAM_HEADERS, (b"x-request-id", self._request_id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b"data: [DONE]\n\n"
        try:
            async for chunk in self._chunks(reply):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await asyncio.sleep(0)  # A backlog of events would otherwise block the event loop.
        except Exception as cause:
            error = as_api_error(cause)
            self._context.error_log.note(error, cause)
            last = b"event: error\n" + event(error.body())
        await send({"type": "http.response.body", "body": last})

    async def _chunks(self, reply: ReplyBuilder) -> AsyncIterator[bytes]:
        results = list[Result]()

        def opening() -> bytes:
            return b"".join(map(event, reply.opening_chunks()))

        yield await asyncio.to_thread(opening) if self._is_large else opening()
        while len(results) < len(reply.jobs):
            try:
                async with asyncio.timeout(self._context.options.stream_keepalive_s):
                    each = await anext(self._outputs)
            except TimeoutError:
                yield b": waiting\n\n"
                continue
            if isinstance(each, Result):
                results.append(await self._checked_result(each))
            yield await self._render(reply, each)
        if reply.wants_usage:
            yield event(reply.usage_chunk(results))

    async def _render(self, reply: ReplyBuilder, each: Event) -> bytes:
        """Return an event's chunk. Only large chunks are rendered in a thread, which would delay small ones."""
        is_long_delta = isinstance(each, Delta) and len(each.logprobs) > _LONG_DELTA_TOKENS
        if not (self._is_large and (is_long_delta or isinstance(each, Result))):
            return event(reply.chunk(each))

        def render() -> bytes:
            chunk = reply.chunk(each)
            return b"data: %b\n\n" % encode_in_pieces(chunk | {"choices": iter(chunk["choices"])})

        return await asyncio.to_thread(render)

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
        if result.too_large:
            raise RequestError(str(result.error), code="limit_exceeded")
        raise GenerationError(result.error or "Generation failed.")


def submit(context: Context, reply: Reply) -> Response:
    # Check again: other requests may have queued during tokenising. Do not await between the check and the submit.
    context.parser.check_room(len(reply.jobs), context.service.load().waiting)
    outputs = context.service.submit(reply.jobs)
    context.recorder.on_accepted(reply.jobs, reply.body.inputs())
    return Delivery(context, outputs, reply)
