"""The async interface through which the API and the offline commands use an engine."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from acdir_server.engine.operation import AnyOperation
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
    """The events of one request, in order. The queue is unbounded, so a slow reader never blocks the engine."""

    def __init__(self, job_count: int, cancel: Callable[[], None]) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._unread_results = job_count
        self._cancel = cancel

    def put(self, event: Event) -> None:
        self._events.put_nowait(event)

    def cancel(self) -> None:
        """End the request's unfinished jobs with the status "cancelled". Does nothing once all have ended."""
        if self._unread_results:
            self._cancel()

    def __aiter__(self) -> AsyncIterator[Event]:
        return self

    async def __anext__(self) -> Event:
        """Return the next event. Cancelling the wait, as a time-out does, loses no event."""
        if not self._unread_results:
            raise StopAsyncIteration
        event = await self._events.get()
        self._unread_results -= isinstance(event, Result)
        return event


class Service(Protocol):
    """A running engine. Call it only from the event loop that started it."""

    description: str  # Device, dtype and code path, for the start-up line.
    failure: str | None  # Set once the engine has failed for good.

    async def start(self, on_result: Callable[[Result], None], on_failure: Callable[[str], None]) -> None:
        """Start accepting jobs. `on_result` gets every job's result, read or not, before its `OutputStream` does."""

    def submit(self, jobs: Sequence[Job]) -> OutputStream:
        """Queue the jobs of one request, or raise `EngineStoppedError` or `EngineAsleepError`."""

    async def operate(self, operation: AnyOperation) -> AnyOperation:
        """Finish the accepted jobs, run the operation on every engine, and return it as prepared. Later jobs wait."""

    def load(self) -> Load:
        """Return the current load. `waiting` counts a job as soon as it is submitted."""

    async def close(self) -> None:
        """Cancel the unfinished jobs, deliver their results and stop."""
