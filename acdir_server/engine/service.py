"""The one async interface through which the API and the offline commands see an engine."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from acdir_server.jobs import Event, Job, Result


@dataclass(frozen=True)
class Load:
    """How busy an engine is, and what it has done since it started."""

    waiting: int = 0
    running: int = 0
    cache_tokens_used: int = 0
    cache_tokens: int = 0
    passes: int = 0
    graph_passes: int = 0
    peak_memory_bytes: int = 0


class OutputStream:
    """The events of one request, in order. They queue here, so a slow reader holds nobody up."""

    def __init__(self, job_count: int, cancel: Callable[[], None]) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._unread_results = job_count
        self._cancel = cancel

    def put(self, event: Event) -> None:
        self._events.put_nowait(event)

    def cancel(self) -> None:
        """Stop what is left of the request; its jobs end with the status "cancelled". Harmless once it has ended."""
        if self._unread_results:
            self._cancel()

    def __aiter__(self) -> AsyncIterator[Event]:
        return self

    async def __anext__(self) -> Event:
        """The next event. Cancelling this wait, as a time-out does, loses nothing."""
        if not self._unread_results:
            raise StopAsyncIteration
        event = await self._events.get()
        self._unread_results -= isinstance(event, Result)
        return event


class Service(Protocol):
    """An engine at work. Call it from the event loop that started it."""

    description: str  # Device, dtype and code path, for the start-up line.
    failure: str | None  # Why the engine cannot go on.

    async def start(self, on_result: Callable[[Result], None], on_failure: Callable[[str], None]) -> None:
        """Begin to take jobs. `on_result` sees every job's result, read or not, before its ticket does."""

    def submit(self, jobs: Sequence[Job]) -> OutputStream:
        """Queue the jobs of one request, or raise `EngineStoppedError`."""

    def load(self) -> Load:
        """`waiting` counts a job from the moment that it was submitted."""

    async def close(self) -> None:
        """Cancel what is left, deliver its results and stop."""
