"""The client's `x-request-id`. The reply's header repeats it, and the request's own id begins with it."""

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

from starlette.types import Scope

from acdir_server.jobs import Job

HEADER = b"x-request-id"
_MAX_CHARS = 128


def client_request_id(scope: Scope) -> str:
    """Return the client's id or "". Percent-encoding keeps it one printable word in headers, logs and rows."""
    given: bytes = next((value for name, value in scope["headers"] if name == HEADER), b"")
    return quote(given[:_MAX_CHARS], safe="/:=+@,;%")[:_MAX_CHARS]


def with_client_id(jobs: Sequence[Job], scope: Scope) -> list[Job]:
    """Prefix the jobs' id with the client's. The random rest keeps apart two requests that bring the same id."""
    if not (prefix := client_request_id(scope)):
        return list(jobs)
    return [replace(job, request_id=f"{prefix}-{job.request_id}") for job in jobs]
