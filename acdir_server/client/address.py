"""A server's address and key, as users give them."""

import ipaddress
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
    return str(url.copy_with(userinfo=b"", query=None)).rstrip("/")  # User info and query may hold a secret.


def is_loopback(url: httpx.URL) -> bool:
    try:
        address = ipaddress.ip_address(url.host)
    except ValueError:
        return url.host == "localhost"
    return address.is_loopback or address.is_unspecified  # A connection to 0.0.0.0 stays on this machine too.


def is_own_server(url: httpx.URL) -> bool:
    """Return whether $ACDIR_API_KEY is meant for `url`: it is on loopback, or has the origin of $ACDIR_URL."""
    if is_loopback(url):
        return True
    try:
        own = base_url(os.environ.get("ACDIR_URL", ""))
    except UsageError:
        return False
    return (url.scheme, url.host, url.port) == (own.scheme, own.host, own.port)


def bearer(url: httpx.URL, api_key: str | None = None) -> dict[str, str]:
    key = (api_key or (os.environ.get("ACDIR_API_KEY", "") if is_own_server(url) else "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key holds characters that a header cannot carry. Copy it again.")
    return {"Authorization": f"Bearer {key}"} if key else {}
