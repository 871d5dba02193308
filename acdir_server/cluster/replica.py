"""One engine, as the front end calls it."""

import asyncio
import contextlib
import time
from dataclasses import replace

from acdir_server.cluster.messages import Cancel, Greeting, Key, News, Notice, Run, key_of
from acdir_server.engine.local import LocalService
from acdir_server.errors import EngineStoppedError
from acdir_server.jobs import Result
from acdir_server.service import Ticket
from acdir_server.version import __version__

_HEARTBEAT_S = 1.0


class Replica:
    """Each call carries a session id. A restarted replica rejects the old one, so the front end retries its jobs."""

    def __init__(self, service: LocalService) -> None:
        self._service = service
        self._session: str | None = None
        self._tickets: dict[Key, Ticket] = {}
        self._forwarding: set[asyncio.Task[None]] = set()
        self._notices: list[Notice] = []
        self._has_news = asyncio.Event()

    async def open(self, session: str) -> Greeting:
        """Begin a session. The last session's jobs are cancelled, since the front end has retried them elsewhere."""
        if self._session is None:
            await self._service.start(lambda result: None, lambda failure: self._has_news.set())
        self._session = session
        self.check_engine()
        for ticket in self._tickets.values():
            ticket.cancel()
        for task in self._forwarding:
            task.cancel()
        self._tickets, self._notices = {}, []
        core = self._service.worker.core
        return Greeting(self._service.description, core.facts, core.capacity.batch_size, __version__)

    async def send(self, session: str, orders: list[Run | Cancel]) -> None:
        for grammar in {order.job.grammar for order in orders if isinstance(order, Run) and order.job.grammar}:
            await asyncio.to_thread(self._service.worker.core.setup.grammars.compile, grammar)
        self._check(session)
        for order in orders:
            if isinstance(order, Run):
                job = replace(order.job, received=time.time() - order.age_s)
                self._tickets[key_of(job)] = ticket = self._service.submit([job])
                task = asyncio.create_task(self._forward(ticket))
                self._forwarding.add(task)
                task.add_done_callback(self._forwarding.discard)
            elif order.key in self._tickets:
                self._tickets[order.key].cancel()

    async def receive(self, session: str) -> News:
        """The events since the last call. A long poll: without events it returns after a second, as a heartbeat."""
        self._check(session)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _HEARTBEAT_S)
        # A dying engine fails all its jobs. Those results stay here, so that the jobs run again elsewhere.
        self._check(session)
        self._has_news.clear()
        notices, self._notices = self._notices, []
        return News(notices, self._service.load())

    def check_engine(self) -> None:
        if failure := self._service.worker.failure:
            raise EngineStoppedError(failure)

    def _check(self, session: str) -> None:
        self.check_engine()
        if session != self._session:
            raise EngineStoppedError("The replica has started again.")

    async def _forward(self, ticket: Ticket) -> None:
        async for event in ticket:
            if isinstance(event, Result):
                del self._tickets[key_of(event.job)]
            elif not event.job.streamed:
                continue
            self._notices.append(Notice.of(event))
            self._has_news.set()
