"""A server as the harnesses use it: blocking calls, each of which sends many requests at once."""

import asyncio
import itertools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from acdir_server.client import Client, Json

DEFAULT_URL = "http://127.0.0.1:23333/v1"
T = TypeVar("T")
Text = str | list[int]
Messages = list[dict[str, str]]

_RETRIES = 12  # With the client's growing pauses, that outlasts a server's restart of six minutes.
_ITEMS_PER_REQUEST = 16
_CLOSE_S = 2


class RemoteModel:
    def __init__(self, base_url: str | None, api_key: str | None, concurrency: int) -> None:
        client = Client(base_url or os.environ.get("ACDIR_URL") or DEFAULT_URL, api_key, retries=_RETRIES)
        self.card = client.model_card()
        # The loop has a thread of its own, so that connections stay open between calls, also in a notebook.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="acdir-client", daemon=True).start()
        connections = AsyncExitStack()
        self._http = self._start(connections.enter_async_context(client.connect(concurrency))).result()
        weakref.finalize(self, _close, connections, self._loop)
        self._slots = asyncio.Semaphore(concurrency)

    def generate(self, requests: Sequence[tuple[str | Messages, Mapping[str, Any]]]) -> Iterator[str]:
        """The text for each prompt and its request fields, in order. A string gets no chat template."""
        calls = [
            ("completions", {"prompt": prompt, **fields})
            if isinstance(prompt, str)
            else ("chat/completions", {"messages": prompt, **fields})
            for prompt, fields in requests
        ]
        for reply in self._post_all(calls):
            choice = reply["choices"][0]
            yield choice["text"] if "text" in choice else choice["message"]["content"]

    def score(self, pairs: Sequence[tuple[Text, Text]], **settings: Any) -> Iterator[Json]:
        """An entry of `/v1/loglikelihood` for each context and continuation, in order."""
        for entries in self._all([partial(self._http.loglikelihood, items, **settings) for items in _batches(pairs)]):
            yield from entries

    def tokenize(self, prompt: str | Messages) -> list[int]:
        [reply] = self._post_all([("/tokenize", {"prompt" if isinstance(prompt, str) else "messages": prompt})])
        return list(reply["tokens"])

    def render(self, messages: Messages) -> str:
        """The chat in the server's template. A final assistant message is left open."""
        [reply] = self._post_all([("/detokenize", {"tokens": self.tokenize(messages)})])
        return str(reply["prompt"])

    def _post_all(self, calls: Sequence[tuple[str, Json]]) -> Iterator[Json]:
        return self._all([partial(self._http.post, route, body) for route, body in calls])

    def _all(self, calls: Sequence[Callable[[], Awaitable[T]]]) -> Iterator[T]:
        futures = [self._start(self._in_a_slot(call)) for call in calls]
        try:
            for future in futures:
                yield future.result()
        finally:
            for future in reversed(futures):
                future.cancel()

    async def _in_a_slot(self, call: Callable[[], Awaitable[T]]) -> T:
        async with self._slots:
            return await call()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


def _close(connections: AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    closing = asyncio.run_coroutine_threadsafe(connections.aclose(), loop)
    wait([closing], _CLOSE_S)
    loop.call_soon_threadsafe(loop.stop)


def _batches(pairs: Sequence[tuple[Text, Text]]) -> Iterator[list[Json]]:
    """The options of one question go in one request, where they share their passes."""
    for context, same_context in itertools.groupby(pairs, key=lambda pair: pair[0]):
        items = [{"context": context, "continuation": continuation} for _, continuation in same_context]
        for start in range(0, len(items), _ITEMS_PER_REQUEST):
            yield items[start : start + _ITEMS_PER_REQUEST]
