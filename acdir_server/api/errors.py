"""Errors in OpenAI's format, and a rate-limited error log."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from acdir_server.api.wire import json_response
from acdir_server.errors import EngineAsleepError, EngineStoppedError, GenerationError, OverloadedError, RequestError

log = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that disconnected. Only the metrics record it.
_LONGEST_MESSAGE = 1000
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error with its HTTP status."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # Messages quote what the client sent, which can be megabytes.
        self.message = message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "..."
        super().__init__(self.message)
        self.status = status
        self.param = param and param[:100]
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        own = {}
        if self.status in (429, 503):
            own["retry-after"] = "1"
        elif self.status < 500 and self.status != 408:
            own["x-should-retry"] = "false"
        if self.status == 401:
            own["www-authenticate"] = "Bearer"
        return json_response(self.body(), self.status, {**own, **(headers or {})})


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(404 if error.code == "model_not_found" else 400, str(error), error.param, error.code)
        case ValidationError():
            problem = error.errors(include_url=False, include_input=False)[0]
            field = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                message = "no such field. Correct its name, or leave it out"
            return ApiError(400, f"{field or 'The request'}: {message}.", field or None, "invalid_value")
        case OverloadedError():
            return ApiError(429, str(error), code="too_many_waiting")
        case EngineStoppedError():
            return ApiError(503, str(error), code="engine_stopped")
        case EngineAsleepError():
            return ApiError(503, str(error), code="engine_asleep")
        case GenerationError():
            return ApiError(500, str(error), code="generation_failed")
        case ClientDisconnect():
            return ApiError(HUNG_UP, "The client hung up.")
        case HTTPException(status_code=404):
            return ApiError(404, "No such route. The base URL ends in /v1; /openapi.json lists the routes.")
        case HTTPException(status_code=405):
            return ApiError(405, f"Wrong method. This route takes {(error.headers or {}).get('Allow', 'another')}.")
        case HTTPException():
            return ApiError(error.status_code, str(error.detail))
    return ApiError(500, f"The server met an unexpected {type(error).__name__}. Its log has the details.")


class ErrorLog:
    """Logs an error once, and then at most once a minute with the number of its repeats."""

    QUIET_S = 60
    KINDS = 256

    def __init__(self) -> None:
        self._seen: dict[tuple[int, str | None, str | None], tuple[float, int]] = {}

    def note(self, error: ApiError, cause: Exception | None = None) -> None:
        if error.status == HUNG_UP:
            return
        kind = (error.status, error.code, error.param)
        if kind not in self._seen and len(self._seen) >= self.KINDS:
            kind = (error.status, error.code, None)
        now = time.monotonic()
        logged, repeats = self._seen.get(kind, (now - 2 * self.QUIET_S, 0))
        if now - logged < self.QUIET_S:
            self._seen[kind] = (logged, repeats + 1)
            return
        self._seen[kind] = (now, 0)
        unexpected = error.status == 500 and error.code is None
        log.log(
            logging.ERROR if error.status >= 500 else logging.WARNING,
            "Answered %d: %r%s",
            error.status,
            error.message,
            f" ({repeats} more like it since the last such line)" if repeats else "",
            exc_info=cause if unexpected else None,
        )
