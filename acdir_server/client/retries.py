"""The retry policy for failed requests. The statuses and headers are those of the OpenAI SDK."""

import contextlib
import email.utils
import random
import time
from collections.abc import Callable

import httpx
import tenacity

from acdir_server.errors import MODEL_LOADING

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60
_LONGEST_RETRY_AFTER_S = 600
_JITTER = 0.25  # A fraction of the pause, so that requests that failed together do not retry together.


def retrying(retries: int, on_retry: Callable[[tenacity.RetryCallState], None]) -> tenacity.AsyncRetrying:
    """Return the retry policy for one request. After the last try, its response is returned or its error raised."""
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(httpx.HTTPError) | tenacity.retry_if_result(_is_temporary),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=_pause_s,
        before_sleep=on_retry,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )


def while_loading(patience_s: float) -> tenacity.Retrying:
    """Return the policy for a set-up request, which is repeated while an ACDiR server loads its model."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda response: response.status_code == 503 and MODEL_LOADING in response.text),
        stop=tenacity.stop_after_delay(patience_s),
        wait=tenacity.wait_fixed(_FIRST_PAUSE_S),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )


def _is_temporary(response: httpx.Response) -> bool:
    if response.is_success or _retry_after_s(response.headers) > _LONGEST_RETRY_AFTER_S:
        return False
    if (advice := response.headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    return response.status_code in (408, 409, 429) or response.status_code >= 500


def _pause_s(state: tenacity.RetryCallState) -> float:
    outcome = state.outcome
    asked = _retry_after_s(outcome.result().headers) if outcome and not outcome.failed else 0
    if asked > 0:
        return asked * random.uniform(1, 1 + _JITTER)
    doubling = tenacity.wait_exponential(_FIRST_PAUSE_S, max=_LONGEST_PAUSE_S)
    return doubling(state) * random.uniform(1 - _JITTER, 1)


def _retry_after_s(headers: httpx.Headers) -> float:
    """Return the pause that the server asks for, in milliseconds, in seconds or by a date. 0 means none."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / per_second) >= 0:
                return seconds
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        if date := email.utils.parsedate_tz(headers["retry-after"]):
            return email.utils.mktime_tz(date) - time.time()
    return 0
