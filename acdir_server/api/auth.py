"""Middleware for every request: it checks the key, Host and Origin, formats errors and counts responses."""

import asyncio
import contextlib
import hashlib
import hmac

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acdir_server.api.browsers import BrowserChecks
from acdir_server.api.context import PROBES, Context
from acdir_server.api.errors import ApiError, as_api_error
from acdir_server.api.request_ids import HEADER, client_request_id

_LINGER_S = 10


class AuthMiddleware:
    """Plain ASGI middleware: `BaseHTTPMiddleware` would slow streams and hide disconnects."""

    def __init__(self, app: ASGIApp, context: Context) -> None:
        self._app = app
        self._context = context
        self._browser_checks = BrowserChecks(context.options)
        key = context.options.api_key
        self._key_digest = _digest(key.encode(errors="surrogateescape")) if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = _route_path(scope)
        if not path:  # The playground's relative addresses need the closing slash.
            return await RedirectResponse(scope["path"] + "/")(scope, receive, send)
        started = False
        body_is_read = False

        async def watching_receive() -> Message:
            nonlocal body_is_read
            message = await receive()
            body_is_read = not message.get("more_body")
            return message

        async def counting_send(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                route = getattr(scope.get("route"), "path_format", "other")
                self._context.metrics.responses.labels(route, message["status"]).inc()
                if request_id := client_request_id(scope):
                    MutableHeaders(scope=message)[HEADER.decode()] = request_id
            await send(message)

        try:
            scope["authorized"] = self._admit(scope, path)
            await self._app(scope, watching_receive, counting_send)
        except Exception as cause:
            if started:
                raise
            error = as_api_error(cause)
            self._context.error_log.note(error, cause)
            response = error.response(getattr(cause, "headers", None))
            await counting_send(
                {"type": "http.response.start", "status": error.status, "headers": response.raw_headers}
            )
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            # Drain the body: closing during an upload resets the connection before the client reads the error.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_S):
                    while not body_is_read:
                        await watching_receive()
            await send({"type": "http.response.body"})

    def _admit(self, scope: Scope, path: str) -> bool:
        """Raise an `ApiError` for a refused request. Return whether the request is authorised beyond the open paths."""
        headers = Headers(scope=scope)
        if refusal := self._browser_checks.host_refusal(headers):
            if path in PROBES:  # A probe may use any Host, and gets only the status.
                return False
            raise refusal
        if refusal := self._browser_checks.origin_refusal(scope["method"], headers):
            raise refusal
        has_key = self._has_key(scope)
        if not has_key and path not in self._context.open_paths:
            message = "The API key is missing or wrong. Send the server's key as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        return has_key

    def _has_key(self, scope: Scope) -> bool:
        if self._key_digest is None:
            return True
        header: bytes = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, key = header.partition(b" ")
        # Comparing digests in constant time leaks neither the key nor its length.
        return hmac.compare_digest(_digest(key.strip()), self._key_digest) and scheme.lower() == b"bearer"


def _route_path(scope: Scope) -> str:
    """Return the path without --root_path, which a proxy may or may not have stripped."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
