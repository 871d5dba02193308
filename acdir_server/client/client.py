"""Requests to an OpenAI server, one at a time or many at once.

Bodies and replies are plain dictionaries: building a typed object for each chunk would slow `acdir bench`.
A route such as `chat/completions` is relative to the base URL. A route with a leading slash is outside /v1.
"""

import contextlib
import json
import logging
from collections.abc import AsyncIterator, Generator, Sequence
from typing import Any
from urllib.parse import quote

import httpx
from tenacity import RetryCallState

from acdir_server.client.address import base_url, bearer, is_loopback, shown_url
from acdir_server.client.responses import Json, RefusalError, broken_off, cause_of, first_contact, json_of, refusal
from acdir_server.client.retries import retrying, while_loading
from acdir_server.errors import GenerationError, UsageError
from acdir_server.metrics.printable import printable

log = logging.getLogger(__name__)

_CONNECT_S = 30
_FIRST_CONTACT_S = 900  # A server binds its port before it loads its weights.
_NAMED_MODELS = 10


class UnknownModelError(UsageError):
    """The server lists its models, and does not know this name."""


class Client:
    """A synchronous client for one server. `connect` returns an `AsyncClient` for concurrent requests."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        timeout_s: float | None = None,
        retries: int = 0,
        use_proxy: bool = True,
    ) -> None:
        """Configure the client. `retries` is for `AsyncClient.post`; `use_proxy` obeys the proxy variables."""
        self._base = base_url(url)
        self.shown = shown_url(self._base)  # The address without secrets, for messages and records.
        self.retries = retries
        self._timeout_s = timeout_s
        self._http: dict[str, Any] = {
            "headers": {**bearer(self._base, api_key), "content-type": "application/json"},
            "timeout": httpx.Timeout(timeout_s, connect=_CONNECT_S),
            # A proxy would read the key, and could not reach this machine's loopback.
            "trust_env": use_proxy and not (self._base.scheme == "http" and is_loopback(self._base)),
        }

    def url_of(self, route: str) -> httpx.URL:
        path = self._base.path.rstrip("/")
        return self._base.copy_with(path=path.removesuffix("/v1") + route if route[0] == "/" else f"{path}/{route}")

    def probe(self, route: str, body: Json | None = None, query: Json | None = None) -> httpx.Response:
        """Send a GET, or POST `body`, during set-up. Raise a `UsageError` if no server answers or the key is wrong."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        timeout = httpx.Timeout(self._timeout_s or _FIRST_CONTACT_S, connect=_CONNECT_S)
        options: dict[str, Any] = {**self._http, "timeout": timeout}
        send = while_loading(self._timeout_s or _FIRST_CONTACT_S).wraps(httpx.request)
        url = self.url_of(route).copy_merge_params(query) if query else self.url_of(route)
        return first_contact(self.shown, lambda: send(method, url, content=content, **options))

    def model_card(self, model: str | None = None) -> Json:
        """Return the entry of `model`, or the first entry. A name that the server does not know is refused."""
        response = self.probe("models")
        listed = json_of(response).get("data")
        cards = [card for card in listed if isinstance(card, dict) and "id" in card] if isinstance(listed, list) else []
        if model:
            return next((card for card in cards if card["id"] == model), None) or self._unlisted_card(model, cards)
        if not cards:
            raise UsageError(
                f"{self.shown}/models lists no model (status {response.status_code}). Correct --url, or give --model."
            )
        if len(cards) > 1:
            log.warning("The server lists %d models. Asking for %r; choose with --model.", len(cards), cards[0]["id"])
        return cards[0]

    def _unlisted_card(self, model: str, cards: list[Json]) -> Json:
        """Return the entry of an unlisted name, which may be an alias. A server that lists no models takes any name."""
        response = self.probe(f"models/{quote(model, safe='/:@')}")
        if response.is_success and "id" in (card := json_of(response)):
            return card
        if not cards:
            return {"id": model}
        names = ", ".join(repr(card["id"]) for card in cards[:_NAMED_MODELS]) + ", ..." * (len(cards) > _NAMED_MODELS)
        raise UnknownModelError(
            printable(f"{self.shown} has no model {model!r}. It serves {names}. Correct --model, or leave it out.")
        )

    def stream(self, route: str, body: Json) -> Generator[Json, None, None]:
        """Yield the chunks of a streamed reply. Closing the generator disconnects, which cancels the request."""
        from acdir_server.client.streams import chunks  # The harnesses never stream, and may lack httpx-sse.

        try:
            with httpx.stream("POST", self.url_of(route), content=_streamed(body), **self._http) as response:
                if not response.is_success:
                    response.read()
                    raise RefusalError(self.shown, response)
                yield from chunks(self.shown, response)
        except httpx.HTTPError as error:
            raise broken_off(self.shown, cause_of(error)) from error

    @contextlib.asynccontextmanager
    async def connect(self, concurrency: int) -> AsyncIterator["AsyncClient"]:
        """Yield a client that keeps `concurrency` connections alive. The caller limits the requests in flight."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=concurrency)
        async with httpx.AsyncClient(limits=limits, **self._http) as http:
            yield AsyncClient(self, http)


class AsyncClient:
    """Concurrent requests. A failure is a `GenerationError`; an error status is a `RefusalError`, its subclass."""

    def __init__(self, client: Client, http: httpx.AsyncClient) -> None:
        self._client = client
        self._http = http
        self._has_warned = False

    async def post(self, route: str, body: Json) -> Json:
        """Return the reply's JSON object. Lost connections and temporary errors are tried again."""
        send = retrying(self._client.retries, self._warn_of_retry)
        try:
            response: httpx.Response = await send(self._http.post, self._client.url_of(route), content=json.dumps(body))
        except httpx.HTTPError as error:
            raise GenerationError(f"{self._client.shown}: {cause_of(error)}") from error
        if not response.is_success:
            raise RefusalError(self._client.shown, response)
        if not (reply := json_of(response)):
            raise GenerationError(f"{self._client.shown} sent no JSON object: {refusal(response)}")
        return reply

    async def loglikelihood(self, items: Sequence[Json], **settings: Any) -> list[Json]:
        """Return an entry for each `context` and `continuation`, in order. Only ACDiR has this route."""
        entries = (await self.post("loglikelihood", {"items": list(items), **settings})).get("data")
        if not isinstance(entries, list) or len(entries) != len(items):
            raise GenerationError(f"{self._client.shown} did not score every item. Check that it is an ACDiR server.")
        return entries

    async def tokenize(self, prompt: str | Sequence[Json]) -> list[int]:
        """Return the ids of a text or of a chat."""
        reply = await self.post("/tokenize", {"prompt" if isinstance(prompt, str) else "messages": prompt})
        return list(reply["tokens"])

    async def stream(self, route: str, body: Json) -> AsyncIterator[Json]:
        """Yield the chunks of a streamed reply. The request is never retried."""
        from acdir_server.client.streams import async_chunks  # As in `Client.stream`.

        try:
            async with self._http.stream("POST", self._client.url_of(route), content=_streamed(body)) as response:
                if not response.is_success:
                    await response.aread()
                    raise RefusalError(self._client.shown, response)
                async for chunk in async_chunks(self._client.shown, response):
                    yield chunk
        except httpx.HTTPError as error:
            raise broken_off(self._client.shown, cause_of(error)) from error

    def _warn_of_retry(self, state: RetryCallState) -> None:
        if state.outcome and not self._has_warned:
            self._has_warned = True
            error = state.outcome.exception()
            cause = cause_of(error) if error else refusal(state.outcome.result())
            log.warning("A request failed (%s). Such requests are tried again.", cause)


def _streamed(body: Json) -> str:
    return json.dumps({**body, "stream": True})
