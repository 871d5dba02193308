"""The chunks of an OpenAI stream: server-sent events that each hold a JSON object, and end with [DONE]."""

import json
from collections.abc import AsyncIterator, Iterator

import httpx
from httpx_sse import EventSource

from acdir_server.client.responses import Json, broken_off, cause_of, message_of
from acdir_server.errors import GenerationError

_DONE = "[DONE]"


def chunks(server: str, response: httpx.Response) -> Iterator[Json]:
    is_done = False
    for event in EventSource(response).iter_sse():  # Reading to the end lets the connection be used again.
        is_done |= event.data == _DONE
        if event.data and not is_done:
            yield _chunk(server, event.data)
    if not is_done:
        raise broken_off(server, "the stream ended early")


async def async_chunks(server: str, response: httpx.Response) -> AsyncIterator[Json]:
    is_done = False
    async for event in EventSource(response).aiter_sse():
        is_done |= event.data == _DONE
        if event.data and not is_done:
            yield _chunk(server, event.data)
    if not is_done:
        raise broken_off(server, "the stream ended early")


def _chunk(server: str, data: str) -> Json:
    try:
        chunk = json.loads(data)
    except ValueError as error:
        raise broken_off(server, cause_of(error)) from error
    if not isinstance(chunk, dict):
        raise broken_off(server, "a chunk is no JSON object")
    if chunk.get("error"):
        raise GenerationError(f"A request to {server} failed: {message_of(chunk, data)}")
    return chunk
