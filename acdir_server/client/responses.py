"""Reading a server's responses: their JSON and their error messages."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import httpx

from acdir_server.errors import GenerationError, UsageError
from acdir_server.metrics.printable import printable

Json = dict[str, Any]
_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum model length|prompt is too long", re.IGNORECASE)
# Finish reasons, as vLLM, SGLang, LMDeploy, OpenRouter and others spell them.
_FAILED = ("error", "abort", "aborted", "cancelled", "canceled", "timeout", "insufficient_system_resource")


class NoServerError(UsageError):
    """Nothing answers at the address."""


class RefusalError(GenerationError):
    """The server answered with an error status."""

    def __init__(self, server: str, response: httpx.Response) -> None:
        self.reason = refusal(response)
        self.is_bad_request = response.status_code in (400, 413, 422)
        self.exceeds_context = self.is_bad_request and bool(_TOO_LONG.search(response.text))
        super().__init__(f"{server} refuses the request: {self.reason}")


def broken_off(server: str, cause: str) -> GenerationError:
    return GenerationError(f"The answer from {server} broke off ({cause}). Check the server, and ask again.")


def check_choice(server: str, choice: Json, text: str | None) -> None:
    """Raise a `GenerationError` if a choice failed although the status was 200. Its text is not an answer."""
    reason = choice.get("finish_reason")
    if str(reason).lower() in _FAILED or choice.get("error") or (text is None and not reason):
        told = message_of(choice, f"finish_reason is {reason!r}")
        raise GenerationError(f"{server} did not finish a reply: {told}")


def first_contact(shown: str, send: Callable[[], httpx.Response]) -> httpx.Response:
    """Send a set-up request. At this stage a missing server is a usage error, not an outage to retry."""
    try:
        response = send()
    except httpx.HTTPError as error:
        raise NoServerError(f"{shown} does not answer ({cause_of(error)}). Start it, or correct --url.") from error
    if response.status_code == 401:
        raise UsageError(
            f"{shown} refuses us ({refusal(response)}). Give --api_key, or $ACDIR_API_KEY, which is sent only to "
            "loopback and to the server in $ACDIR_URL."
        )
    return response


def json_of(response: httpx.Response) -> Json:
    with contextlib.suppress(ValueError):
        if isinstance(body := response.json(), dict):
            return body
    return {}


def usage_of(body: Json) -> dict[str, int]:
    """Return a reply's token counts. Third-party servers may give none."""
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    return {name: usage[name] for name in ("prompt_tokens", "completion_tokens") if isinstance(usage.get(name), int)}


def refusal(response: httpx.Response) -> str:
    return f"status {response.status_code}, {message_of(json_of(response), response.text) or 'no body'}"


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def message_of(body: Json, raw: str) -> str:
    error = body.get("error")
    message = error.get("message") if isinstance(error, dict) else error
    return printable(str(message or raw)[:400])
