"""The harnesses' interface to a server: blocking calls, each of which sends many requests concurrently."""

import asyncio
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from acdir_server.client import Client, Json
from acdir_server.client.left_cut import MAX_FRAME_TOKENS, Pair, as_items, score_with_left_cut
from acdir_server.client.responses import check_choice, json_of

log = logging.getLogger(__name__)

DEFAULT_URL = "http://127.0.0.1:23333/v1"
T = TypeVar("T")
Messages = list[dict[str, str]]

_RETRIES = 13  # With exponential backoff, this outlasts a server restart of six minutes.
_ITEMS_PER_REQUEST = 16
_CLOSE_S = 2


class RemoteModel:
    def __init__(self, base_url: str | None, api_key: str | None, concurrency: int) -> None:
        client = Client(base_url or os.environ.get("ACDIR_URL") or DEFAULT_URL, api_key, retries=_RETRIES)
        self._client = client
        self.card = client.model_card()
        self.cut_prompts = 0  # The number of prompts and contexts that were cut on the left to fit.
        # The loop runs in its own thread, so that connections stay open between calls, also in a notebook.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="acdir-client", daemon=True).start()
        connections = AsyncExitStack()
        self._http = self._start(connections.enter_async_context(client.connect(concurrency))).result()
        weakref.finalize(self, _close, connections, self._loop)
        self._slots = asyncio.Semaphore(concurrency)

    def generate(self, requests: Sequence[tuple[str | Messages, Mapping[str, Any]]]) -> Iterator[str]:
        """Yield the text for each prompt and its request fields, in order. A string gets no chat template."""
        return self._reporting_cuts(self._run_all([partial(self._generate, *request) for request in requests]))

    def score(self, pairs: Sequence[Pair], **settings: Any) -> Iterator[Json]:
        """Yield an entry of `/v1/loglikelihood` for each context and continuation, in order."""
        batches = self._run_all([partial(self._score, batch, settings) for batch in _batches(pairs)])
        return self._reporting_cuts(itertools.chain.from_iterable(batches))

    def tokenize(self, prompt: str | Messages) -> list[int]:
        [tokens] = self._run_all([partial(self._http.tokenize, prompt)])
        return tokens

    def render(self, messages: Messages) -> str:
        """Return the chat in the server's template. A final assistant message is left open."""
        [reply] = self._run_all([partial(self._http.post, "/detokenize", {"tokens": self.tokenize(messages)})])
        return str(reply["prompt"])

    def tokenizer_info(self) -> Json:
        return json_of(self._client.probe("/tokenizer_info"))

    async def _generate(self, prompt: str | Messages, fields: Mapping[str, Any]) -> str:
        if isinstance(prompt, str):
            reply = await self._http.post("completions", {"prompt": await self._fit_prompt(prompt, fields), **fields})
        else:
            reply = await self._http.post("chat/completions", {"messages": prompt, **fields})
        choice = reply["choices"][0]
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        check_choice(self._client.shown, choice, text)
        return text or ""

    async def _fit_prompt(self, prompt: str, fields: Mapping[str, Any]) -> str | list[int]:
        """Return the prompt, cut on the left if it leaves the reply too little of the context.

        `max_tokens` is only a limit, and may be huge, so at most half of the context is reserved for it.
        """
        context = self.card["max_model_len"]
        canvas = fields.get("gen_length") or fields.get("max_new_tokens")
        room = context - (canvas or min(fields.get("max_tokens") or context, context // 2))
        kept = room - MAX_FRAME_TOKENS
        if kept < 1 or len(prompt.encode(errors="replace")) <= kept:  # A token has at least one byte.
            return prompt
        ids = await self._http.tokenize(prompt)
        if len(ids) <= kept:
            return prompt
        self.cut_prompts += 1
        return ids[-kept:]

    async def _score(self, pairs: Sequence[Pair], settings: Mapping[str, Any]) -> list[Json]:
        async def score(fitted: Sequence[Pair]) -> list[Json]:
            return await self._http.loglikelihood(as_items(fitted), **settings)

        entries, cut = await score_with_left_cut(pairs, self.card["max_model_len"], self._http.tokenize, score)
        self.cut_prompts += cut
        return entries

    def _reporting_cuts(self, results: Iterator[T]) -> Iterator[T]:
        before = self.cut_prompts
        yield from results
        if cut := self.cut_prompts - before:
            log.warning("%d prompts were cut on the left to fit a context of %d.", cut, self.card["max_model_len"])

    def _run_all(self, calls: Sequence[Callable[[], Awaitable[T]]]) -> Iterator[T]:
        futures = [self._start(self._with_semaphore(call)) for call in calls]
        try:
            for future in futures:
                yield future.result()
        finally:
            for future in reversed(futures):
                future.cancel()

    async def _with_semaphore(self, call: Callable[[], Awaitable[T]]) -> T:
        async with self._slots:
            return await call()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


def _close(connections: AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    closing = asyncio.run_coroutine_threadsafe(connections.aclose(), loop)
    wait([closing], _CLOSE_S)
    loop.call_soon_threadsafe(loop.stop)


def _batches(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    """Yield batches of pairs with the same context, so that a question's options share their passes."""
    for _, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        same_context = list(group)
        for start in range(0, len(same_context), _ITEMS_PER_REQUEST):
            yield same_context[start : start + _ITEMS_PER_REQUEST]
