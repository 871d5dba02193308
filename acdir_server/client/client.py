"""Requests to an OpenAI server, one at a time or many at once.

Bodies and replies are plain dictionaries: building a typed object for each chunk would show in `acdir bench`.
A route is relative to the base URL, as `chat/completions` is; one that begins with a slash lies beside /v1.
"""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Generator, Sequence
from typing import Any

import httpx

from acdir_server.client.address import base_url, bearer, shown_url
from acdir_server.client.responses import ChunkReader, Json, RefusalError, cause_of, first_contact, json_of, refusal
from acdir_server.errors import GenerationError, UsageError

log = logging.getLogger(__name__)

_CONNECT_S = 30
_FIRST_CONTACT_S = 900  # A server takes its port before it loads its weights.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60


class Client:
    """A server's address and key, and the requests that block. `connect` gives the concurrent ones."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        timeout_s: float | None = None,
        retries: int = 0,
        use_proxy: bool = True,
    ) -> None:
        """`retries` is for `AsyncClient.post`. `use_proxy` follows the environment's proxy variables."""
        self._base = base_url(url)
        self.shown = shown_url(self._base)  # The address without secrets, for messages and records.
        self.retries = retries
        self._timeout_s = timeout_s
        self._http: dict[str, Any] = {
            "headers": {**bearer(api_key), "content-type": "application/json"},
            "timeout": httpx.Timeout(timeout_s, connect=_CONNECT_S),
            "trust_env": use_proxy,
        }

    def url_of(self, route: str) -> httpx.URL:
        path = self._base.path.rstrip("/")
        return self._base.copy_with(path=path.removesuffix("/v1") + route if route[0] == "/" else f"{path}/{route}")

    def probe(self, route: str, body: Json | None = None) -> httpx.Response:
        """A GET, or a POST of `body`, before the work begins. No server or a wrong key is a `UsageError`."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        timeout = httpx.Timeout(self._timeout_s or _FIRST_CONTACT_S, connect=_CONNECT_S)
        options: dict[str, Any] = {**self._http, "timeout": timeout}
        return first_contact(self.shown, lambda: httpx.request(method, self.url_of(route), content=content, **options))

    def model_card(self, model: str | None = None) -> Json:
        """The entry of `model` in the server's list, or the first entry."""
        response = self.probe("models")
        listed = json_of(response).get("data")
        cards = [card for card in listed if isinstance(card, dict) and "id" in card] if isinstance(listed, list) else []
        if model:
            return next((card for card in cards if card["id"] == model), {"id": model})
        if not cards:
            raise UsageError(
                f"{self.shown}/models lists no model (status {response.status_code}). Correct --url, or give --model."
            )
        if len(cards) > 1:
            log.warning("The server lists %d models. Asking for %r; choose with --model.", len(cards), cards[0]["id"])
        return cards[0]

    def stream(self, route: str, body: Json) -> Generator[Json, None, None]:
        """The chunks of a streamed reply. Closing the generator hangs up, which cancels the request."""
        reader = ChunkReader(self.shown)
        try:
            with httpx.stream("POST", self.url_of(route), content=_streamed(body), **self._http) as response:
                if not response.is_success:
                    response.read()
                    raise RefusalError(self.shown, response)
                yield from filter(None, map(reader.read, response.iter_lines()))
        except httpx.HTTPError as error:
            raise reader.broken(cause_of(error)) from error
        reader.check_done()

    @contextlib.asynccontextmanager
    async def connect(self, concurrency: int) -> AsyncIterator["AsyncClient"]:
        """Keeps `concurrency` connections open between requests. The caller limits how many are under way."""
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
        """The reply's JSON object. Lost connections and temporary errors are tried again."""
        response = await self._post_with_retries(self._client.url_of(route), json.dumps(body))
        if not response.is_success:
            raise RefusalError(self._client.shown, response)
        if not (reply := json_of(response)):
            raise GenerationError(f"{self._client.shown} sent no JSON object: {refusal(response)}")
        return reply

    async def loglikelihood(self, items: Sequence[Json], **settings: Any) -> list[Json]:
        """An entry for each `context` and `continuation`, in order. Only ACDiR has this route."""
        entries = (await self.post("loglikelihood", {"items": list(items), **settings})).get("data")
        if not isinstance(entries, list) or len(entries) != len(items):
            raise GenerationError(f"{self._client.shown} did not score every item. Check that it is an ACDiR server.")
        return entries

    async def stream(self, route: str, body: Json) -> AsyncIterator[Json]:
        """The chunks of a streamed reply. It is never tried again."""
        reader = ChunkReader(self._client.shown)
        try:
            async with self._http.stream("POST", self._client.url_of(route), content=_streamed(body)) as response:
                if not response.is_success:
                    await response.aread()
                    raise RefusalError(self._client.shown, response)
                async for line in response.aiter_lines():
                    if chunk := reader.read(line):
                        yield chunk
        except httpx.HTTPError as error:
            raise reader.broken(cause_of(error)) from error
        reader.check_done()

    async def _post_with_retries(self, url: httpx.URL, content: str) -> httpx.Response:
        pause_s = _FIRST_PAUSE_S
        for retries_left in range(self._client.retries, -1, -1):
            retry_after = ""
            try:
                response = await self._http.post(url, content=content)
            except httpx.HTTPError as error:
                cause = cause_of(error)
            else:
                if not (retries_left and _is_temporary(response)):
                    return response
                cause, retry_after = refusal(response), response.headers.get("retry-after", "")
            if retries_left:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("A request failed (%s). Such requests are tried again.", cause)
                await asyncio.sleep(min(int(retry_after) if retry_after.isdecimal() else pause_s, _LONGEST_PAUSE_S))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        raise GenerationError(f"{self._client.shown}: {cause}")


def _is_temporary(response: httpx.Response) -> bool:
    may_pass = response.status_code in (408, 429) or response.status_code >= 500
    return may_pass and response.headers.get("x-should-retry") != "false"


def _streamed(body: Json) -> str:
    return json.dumps({**body, "stream": True})
