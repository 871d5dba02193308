"""What the commands that take `--url` share: the address, the key, and what went wrong in words."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import httpx

from acdir_server.errors import UsageError
from acdir_server.metrics.tables import printable


def base_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except httpx.InvalidURL as error:
        raise UsageError(f"--url is not valid ({error}). Give one such as http://127.0.0.1:23333/v1.") from error
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise UsageError("--url is no HTTP address. Give one such as http://127.0.0.1:23333/v1.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")


def first_contact(shown: str, send: Callable[[], httpx.Response]) -> httpx.Response:
    """A request made before the work begins, when a server that is not there is a mistake, not an outage."""
    try:
        response = send()
    except httpx.HTTPError as error:
        raise UsageError(f"{shown} does not answer ({cause_of(error)}). Start it, or correct --url.") from error
    if response.status_code == 401:
        raise UsageError(f"{shown} refuses us ({refusal(response)}). Give --api_key or $ACDIR_API_KEY.")
    return response


def json_of(response: httpx.Response) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(body := response.json(), dict):
            return body
    return {}


def refusal(response: httpx.Response) -> str:
    error = json_of(response).get("error")
    message = error.get("message") if isinstance(error, dict) else error
    return f"status {response.status_code}, {printable(str(message or response.text)[:400]) or 'no body'}"


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def shown_url(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b"", query=None)).rstrip("/")  # Either may hold a secret.


def bearer(api_key: str | None = None) -> dict[str, str]:
    key = (api_key or os.environ.get("ACDIR_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key holds characters that a header cannot carry. Copy it again.")
    return {"Authorization": f"Bearer {key}"} if key else {}
