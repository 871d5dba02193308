"""Reading a server's responses: their JSON, the chunks of a stream, and what went wrong in words."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

import httpx

from acdir_server.errors import GenerationError, UsageError
from acdir_server.metrics.tables import printable

Json = dict[str, Any]
_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum model length|prompt is too long", re.IGNORECASE)


class RefusalError(GenerationError):
    """The server answered with an error status."""

    def __init__(self, server: str, response: httpx.Response) -> None:
        self.reason = refusal(response)
        self.is_bad_request = response.status_code in (400, 413, 422)
        self.exceeds_context = self.is_bad_request and bool(_TOO_LONG.search(response.text))
        super().__init__(f"{server} refuses the request: {self.reason}")


class ChunkReader:
    """Reads the lines of an OpenAI stream, which has one JSON object on each `data:` line and ends with [DONE]."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._is_done = False

    def read(self, line: str) -> Json | None:
        """The line's chunk, if it has one."""
        if not line.startswith("data:"):
            return None
        data = line.removeprefix("data:").strip()
        if data == "[DONE]":
            self._is_done = True
            return None
        try:
            chunk = json.loads(data)
        except ValueError as error:
            raise self.broken(cause_of(error)) from error
        if not isinstance(chunk, dict):
            raise self.broken("a chunk is no JSON object")
        if chunk.get("error"):
            raise GenerationError(f"A request to {self._server} failed: {_message(chunk, data)}")
        return chunk

    def check_done(self) -> None:
        if not self._is_done:
            raise self.broken("the stream ended early")

    def broken(self, cause: str) -> GenerationError:
        return GenerationError(f"The answer from {self._server} broke off ({cause}). Check the server, and ask again.")


def first_contact(shown: str, send: Callable[[], httpx.Response]) -> httpx.Response:
    """A request made before the work begins, when a server that is not there is a mistake, not an outage."""
    try:
        response = send()
    except httpx.HTTPError as error:
        raise UsageError(f"{shown} does not answer ({cause_of(error)}). Start it, or correct --url.") from error
    if response.status_code == 401:
        raise UsageError(f"{shown} refuses us ({refusal(response)}). Give --api_key or $ACDIR_API_KEY.")
    return response


def json_of(response: httpx.Response) -> Json:
    with contextlib.suppress(ValueError):
        if isinstance(body := response.json(), dict):
            return body
    return {}


def usage_of(body: Json) -> dict[str, int]:
    """The token counts that a reply gives. Other makers' servers may give none."""
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    return {name: usage[name] for name in ("prompt_tokens", "completion_tokens") if isinstance(usage.get(name), int)}


def refusal(response: httpx.Response) -> str:
    return f"status {response.status_code}, {_message(json_of(response), response.text) or 'no body'}"


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _message(body: Json, raw: str) -> str:
    error = body.get("error")
    message = error.get("message") if isinstance(error, dict) else error
    return printable(str(message or raw)[:400])
