"""One replica's engine, behind the methods that the front end calls."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from acdir_server.cluster.messages import Cancel, Entry, Greeting, Key, News, Notice, Run, key_of
from acdir_server.engine.local import LocalService
from acdir_server.engine.operation import Operation
from acdir_server.engine.service import OutputStream
from acdir_server.errors import EngineStoppedError
from acdir_server.jobs import Job, Result
from acdir_server.text.grammar.compiler import Grammar
from acdir_server.version import __version__

_HEARTBEAT_S = 1.0


class Replica:
    """Serves one front-end session. After a restart the old session id is rejected, and the front end retries."""

    def __init__(self, service: LocalService) -> None:
        self._service = service
        self._session: str | None = None
        self._streams: dict[Key, OutputStream] = {}
        self._cancelled_early: dict[Key, bool] = {}  # Has an entry for each job whose grammar is compiling.
        self._forwarding: set[asyncio.Task[None]] = set()
        self._notices: list[Notice] = []
        self._has_news = asyncio.Event()
        self._applied = 0
        self._is_retired = False
        self._operating = threading.Lock()

    async def open(self, session: str) -> Greeting:
        """Begin a session, and cancel the previous session's jobs, which the front end has retried elsewhere."""
        if self._session is None:
            await self._service.start(lambda result: None, lambda failure: self._has_news.set())
        self._session = session
        self.check_engine()
        for outputs in self._streams.values():
            outputs.cancel()
        for task in self._forwarding:
            task.cancel()
        self._streams, self._cancelled_early, self._notices = {}, {}, []
        return await asyncio.to_thread(self._greet)

    async def check(self, operation: Operation) -> Exception | None:
        """Return why this replica cannot run the operation. Ray would put a traceback into a raised error's text."""
        try:
            await asyncio.to_thread(operation.check, self._service.engine_thread.core.config)
        except Exception as error:
            return error
        return None

    async def operate(self, entries: list[Entry]) -> tuple[Greeting, Exception | None]:
        """Run the operations that this replica has not run. Return its new state, and the error that stopped it."""
        failure = await asyncio.to_thread(self._operate, entries)
        return await asyncio.to_thread(self._greet), failure

    async def retire(self) -> None:
        """Fail the next health check, so that Ray Serve restarts the replica."""
        self._is_retired = True

    def _operate(self, entries: list[Entry]) -> Exception | None:
        with self._operating:
            try:
                for entry in (each for each in entries if each.serial > self._applied):
                    self._service.engine_thread.operate(entry.operation, prepared=True)
                    self._applied = entry.serial
            except Exception as error:
                return error
        return None

    def _greet(self) -> Greeting:
        core = self._service.engine_thread.core
        with self._operating:
            facts, batch_size = dict(core.facts), core.capacity.batch_size
            return Greeting(self._service.description, facts, batch_size, __version__, self._applied)

    async def send(self, session: str, orders: list[Run | Cancel]) -> None:
        self._check(session)
        compiling: dict[Grammar, asyncio.Task[None]] = {}
        for order in orders:
            if isinstance(order, Run):
                job = replace(order.job, received=time.time() - order.age_s)
                if job.grammar is None:
                    self._start(self._forward(self._submit(job)))
                    continue
                if job.grammar not in compiling:
                    compiling[job.grammar] = self._start(asyncio.to_thread(self._compile, job.grammar))
                self._cancelled_early[key_of(job)] = False
                self._start(self._submit_when_compiled(job, compiling[job.grammar]))
            elif order.key in self._streams:
                self._streams[order.key].cancel()
            elif order.key in self._cancelled_early:
                self._cancelled_early[order.key] = True

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._forwarding.add(task)
        task.add_done_callback(self._forwarding.discard)
        return task

    def _submit(self, job: Job) -> OutputStream:
        self._streams[key_of(job)] = outputs = self._service.submit([job])
        return outputs

    def _compile(self, grammar: Grammar) -> None:
        with contextlib.suppress(Exception):  # The job then fails, or compiles again, at its first pass.
            self._service.engine_thread.core.config.grammars.compile(grammar)

    async def _submit_when_compiled(self, job: Job, compiled: asyncio.Task[None]) -> None:
        """Submit the job once its grammar has compiled, without blocking other jobs or cancellations."""
        await compiled
        with contextlib.suppress(EngineStoppedError):  # `receive` reports the failure.
            outputs = self._submit(job)
            if self._cancelled_early.pop(key_of(job)):
                outputs.cancel()
            await self._forward(outputs)

    async def receive(self, session: str) -> News:
        """Return the events since the last call. This long poll returns after a second at most, as a heartbeat."""
        self._check(session)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _HEARTBEAT_S)
        # A dying engine fails all its jobs. Withhold those results, so that the front end retries the jobs elsewhere.
        self._check(session)
        self._has_news.clear()
        notices, self._notices = self._notices, []
        return News(notices, self._service.load())

    def check_engine(self) -> None:
        if failure := self._service.engine_thread.failure:
            raise EngineStoppedError(failure)
        if self._is_retired:
            raise EngineStoppedError("The replica's model differs from the others'.")

    def _check(self, session: str) -> None:
        self.check_engine()
        if session != self._session:
            raise EngineStoppedError("The replica has started again.")

    async def _forward(self, outputs: OutputStream) -> None:
        async for event in outputs:
            if isinstance(event, Result):
                del self._streams[key_of(event.job)]
            elif not event.job.streamed:
                continue
            self._notices.append(Notice.of(event))
            self._has_news.set()
