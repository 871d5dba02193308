"""The front end's connection to one replica, which reconnects when Ray Serve restarts the replica."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from acdir_server.cluster.messages import Cancel, Greeting, Key, News, Notice, Run, key_of
from acdir_server.engine.service import Load, OutputStream
from acdir_server.jobs import Job

log = logging.getLogger(__name__)

# Calls a `Replica` method by name.
Remote = Callable[..., Awaitable[Any]]
_PAUSE_S = 1.0


@dataclass(eq=False)
class PendingJob:
    """A job that was accepted and has no result yet."""

    job: Job
    outputs: OutputStream
    cancelled: bool = False
    heard: bool = False  # Output was already streamed, so the job cannot be retried.
    retries: int = 0

    @property
    def tokens(self) -> int:
        return len(self.job.prompt.ids) + len(self.job.prompt.suffix_ids) + self.job.settings.gen_length


class Owner(Protocol):
    def on_up(self, link: "Link") -> None: ...

    def on_notices(self, link: "Link", notices: list[Notice]) -> None: ...

    def on_down(self, link: "Link", lost: list[PendingJob]) -> None: ...


class Link:
    def __init__(self, index: int, remote: Remote, greeting: Greeting, timeout_s: float) -> None:
        self.index = index
        self.greeting = greeting
        self.is_up = False
        self._session_over = asyncio.Event()
        self.tasks: dict[Key, PendingJob] = {}
        self.tokens = self.tasks_given = 0
        self._remote = remote
        self._timeout_s = timeout_s
        self._orders: list[Run | Cancel] = []
        self._has_orders = asyncio.Event()
        self._load = Load()
        self._earlier = Load()  # The counters from before the replica's last restart, so that totals never fall.

    @property
    def has_room(self) -> bool:
        """Whether the replica takes another job. Beyond 1.25 batches, jobs wait for the first replica with room."""
        return self.is_up and len(self.tasks) <= self.greeting.batch_size * 5 // 4

    def give(self, task: PendingJob) -> None:
        self.tasks[key_of(task.job)] = task
        self.tokens += task.tokens
        self.tasks_given += 1
        self.order(Run(task.job, time.time() - task.job.received))

    def take_back(self, key: Key) -> PendingJob:
        task = self.tasks.pop(key)
        self.tokens -= task.tokens
        return task

    def order(self, order: Run | Cancel) -> None:
        self._orders.append(order)
        self._has_orders.set()

    def load(self) -> Load:
        running = min(self._load.running, len(self.tasks))
        return replace(
            self._load,
            running=running,
            waiting=len(self.tasks) - running,
            passes=self._earlier.passes + self._load.passes,
            graph_passes=self._earlier.graph_passes + self._load.graph_passes,
        )

    async def attend(self, owner: Owner) -> None:
        """Send orders and receive events until cancelled, reconnecting after each failure."""
        while True:
            session = uuid.uuid4().hex
            try:
                self.greeting = await self._call("open", session)
                self.is_up, self._session_over = True, asyncio.Event()
                owner.on_up(self)
                await self._exchange(session, owner)
            except Exception as cause:
                if (task := asyncio.current_task()) and task.cancelling():  # Cancellation surfaced as another error.
                    raise asyncio.CancelledError from cause
                log.debug("Replica %d does not answer.", self.index, exc_info=cause)
                if self.is_up:
                    log.warning(
                        "Replica %d is lost (%s), with %d sequences.", self.index, type(cause).__name__, len(self.tasks)
                    )
                    owner.on_down(self, self.drop())
            await asyncio.sleep(_PAUSE_S)

    async def call_while_up(self, method: str, *arguments: Any) -> Any:
        """Make a call that may take any time. Raise `ConnectionError` if the replica is lost first."""
        call, lost = asyncio.ensure_future(self._remote(method, *arguments)), self._session_over
        waiting = asyncio.create_task(lost.wait())
        try:
            await asyncio.wait([call, waiting], return_when=asyncio.FIRST_COMPLETED)
            cause = call.exception() if call.done() else None
            if cause or lost.is_set():
                raise ConnectionError(f"Replica {self.index} was lost.") from cause
            return call.result()
        finally:
            call.cancel()
            waiting.cancel()

    def drop(self) -> list[PendingJob]:
        """End the session, and return its unfinished jobs."""
        self.is_up = False
        self._session_over.set()
        self._earlier, self._load, self._orders = self.load(), Load(), []
        return [self.take_back(key) for key in list(self.tasks)]

    async def _exchange(self, session: str, owner: Owner) -> None:
        """Send and receive until a call fails, and raise its error.

        Before Python 3.13, a `TaskGroup` drops a cancellation that arrives just as one of its tasks fails.
        """
        loops = [
            asyncio.create_task(loop) for loop in (self._keep_sending(session), self._keep_receiving(session, owner))
        ]
        try:
            failed, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for loop in loops:
                loop.cancel()
            await asyncio.gather(*loops, return_exceptions=True)
        failed.pop().result()

    async def _keep_sending(self, session: str) -> None:
        # One call at a time, so that a cancellation cannot overtake its job.
        while await self._has_orders.wait():
            self._has_orders.clear()
            orders, self._orders = self._orders, []
            await self._call("send", session, orders)

    async def _keep_receiving(self, session: str, owner: Owner) -> None:
        while True:
            news: News = await self._call("receive", session)
            self._load = news.load
            owner.on_notices(self, news.notices)

    async def _call(self, method: str, *arguments: Any) -> Any:
        async with asyncio.timeout(self._timeout_s):
            return await self._remote(method, *arguments)
