"""A server's address and key, as users give them."""

import os

import httpx

from acdir_server.errors import UsageError


def base_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except httpx.InvalidURL as error:
        raise UsageError(f"--url is not valid ({error}). Give one such as http://127.0.0.1:23333/v1.") from error
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise UsageError("--url is no HTTP address. Give one such as http://127.0.0.1:23333/v1.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1")


def shown_url(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b"", query=None)).rstrip("/")  # Either may hold a secret.


def bearer(api_key: str | None = None) -> dict[str, str]:
    key = (api_key or os.environ.get("ACDIR_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key holds characters that a header cannot carry. Copy it again.")
    return {"Authorization": f"Bearer {key}"} if key else {}
