"""Replicas as one `Service`: routing, cancellation, and retrying the jobs of a lost replica."""

import asyncio
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace

from acdir_server.cluster.link import Link, PendingJob, Remote
from acdir_server.cluster.messages import Cancel, Greeting, Notice, key_of
from acdir_server.cluster.operation_log import OperationLog
from acdir_server.cluster.options import ClusterOptions
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.operation import AnyOperation
from acdir_server.engine.output_processor import empty_result
from acdir_server.engine.service import Load, OutputStream
from acdir_server.errors import EngineStoppedError
from acdir_server.jobs import Job, Result, Status

log = logging.getLogger(__name__)

MAX_RETRIES = 3  # A job that crashes its replica must not crash every replica in turn.
_LAST_RESULTS_S = 10
_POLL_S = 0.02


class ClusterService:
    """A pending job is either in the queue or in one link, and ends only through `_finish`."""

    def __init__(
        self, config: EngineConfig, replicas: Sequence[tuple[Remote, Greeting]], options: ClusterOptions
    ) -> None:
        self.failure: str | None = None
        self._config, self._options = config, options
        self._links = [Link(index, *replica, options.replica_timeout_s) for index, replica in enumerate(replicas)]
        self._queue: OrderedDict[str, deque[PendingJob]] = OrderedDict()  # By request, served round-robin.
        self._queued = 0
        self._log = OperationLog(self._on_change)
        self._operating = asyncio.Lock()
        self._is_falling_asleep = False
        self._earlier: set[str] | None = None  # During an operation, the requests that finish first. The rest wait.
        self._closed = False
        self._link_loops: list[asyncio.Task[None]] = []
        self._outage: asyncio.TimerHandle | None = None
        self._missing: set[Link] = set()
        self._describe()

    async def start(self, on_result: Callable[[Result], None], on_failure: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_result, self._on_failure = on_result, on_failure
        self._link_loops = [asyncio.create_task(link.attend(self)) for link in self._links]
        for link_loop in self._link_loops:
            link_loop.add_done_callback(self._on_link_loop_done)
        self._watch_for_outage()

    def submit(self, jobs: Sequence[Job]) -> OutputStream:
        self._check_running()
        self._config.state.check_awake(self._is_falling_asleep)
        outputs = OutputStream(len(jobs), lambda: self._cancel(tasks))
        tasks = [PendingJob(job, outputs) for job in jobs]
        for task in tasks:
            self._enqueue(task)
        self._dispatch()
        return outputs

    async def operate(self, operation: AnyOperation) -> AnyOperation:
        async with self._operating:
            for earlier in operation.prerequisites(self._config):
                await self._run_operation(earlier)
            return await self._run_operation(operation)

    def load(self) -> Load:
        loads = [link.load() for link in self._links]
        total = Load(*map(sum, zip(*map(astuple, loads), strict=True)))
        peak = max(load.peak_memory_bytes for load in loads)
        return replace(total, waiting=total.waiting + self._queued, peak_memory_bytes=peak)

    async def close(self) -> None:
        self._closed = True
        queued = [task for tasks in self._queue.values() for task in tasks]
        self._cancel([*queued, *(task for link in self._links for task in link.tasks.values())])
        deadline = time.monotonic() + _LAST_RESULTS_S
        while any(link.tasks for link in self._links) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        self._log.close()
        for link_loop in self._link_loops:
            link_loop.cancel()
        await asyncio.gather(*self._link_loops, return_exceptions=True)
        for link in self._links:
            self.on_down(link, link.drop())
        if self._outage:
            self._outage.cancel()

    def on_up(self, link: Link) -> None:
        if link in self._missing:
            log.info("Replica %d is back.", link.index)
            self._missing.remove(link)
        self._log.catch_up(link)
        self._on_change()

    def on_notices(self, link: Link, notices: list[Notice]) -> None:
        for notice in notices:
            task = link.tasks[notice.key]
            event = notice.event(task.job)
            if isinstance(event, Result):
                self._finish(link.take_back(notice.key), event, link.index)
            else:
                task.heard = True
                task.outputs.put(event)
        self._dispatch()

    def on_down(self, link: Link, lost: list[PendingJob]) -> None:
        self._missing.add(link)
        for task in lost:
            if task.cancelled:
                self._end(task, "cancelled", link)
            elif task.heard:
                self._end(task, "failed", link, "The replica behind this stream was lost. Send the request again.")
            elif task.retries == MAX_RETRIES:
                error = f"{MAX_RETRIES + 1} replicas were lost while they ran this request. See the server's log."
                self._end(task, "failed", link, error)
            else:
                task.retries += 1
                self._enqueue(task)
                self._queue.move_to_end(task.job.request_id, last=False)
        self._on_change()

    def _on_change(self) -> None:
        self._describe()
        self._watch_for_outage()
        self._dispatch()

    def _check_running(self) -> None:
        if self._closed:
            raise EngineStoppedError(self.failure or "The server is shutting down.")

    async def _run_operation(self, operation: AnyOperation) -> AnyOperation:
        """Drain all replicas together, since the choices of one request may be on several."""
        operation = await asyncio.to_thread(operation.admit, self._config)
        await self._log.check(self._links, operation)
        running = (task.job.request_id for link in self._links for task in link.tasks.values())
        self._earlier = earlier = {*self._queue, *running}
        self._is_falling_asleep = operation.refuses_later_jobs
        try:
            await self._drain(earlier)
            await self._log.run(self._links, operation)
            operation.record(self._config)
        finally:
            self._earlier, self._is_falling_asleep = None, False
            self._on_change()
        return operation

    async def _drain(self, earlier: set[str]) -> None:
        while any(link.tasks for link in self._links) or not earlier.isdisjoint(self._queue):
            if any(link.is_up for link in self._links) and not any(map(self._log.may_serve_soon, self._links)):
                for request_id in earlier:  # Only the operation can bring a replica back.
                    self._end_queued(request_id, "failed", "No replica had the current model. Send the request again.")
            await asyncio.sleep(_POLL_S)
        self._check_running()

    def _enqueue(self, task: PendingJob) -> None:
        self._queue.setdefault(task.job.request_id, deque()).append(task)
        self._queued += 1

    def _dispatch(self) -> None:
        """Give each queued job to the least loaded replica, by tokens."""
        while self._queue and (free := [link for link in self._links if link.has_room and self._log.serves(link)]):
            request_id = next((each for each in self._queue if self._earlier is None or each in self._earlier), None)
            if request_id is None:
                return
            tasks = self._queue.pop(request_id)
            min(free, key=lambda link: (link.tokens, link.tasks_given)).give(tasks.popleft())
            self._queued -= 1
            if tasks:
                self._queue[request_id] = tasks

    def _cancel(self, tasks: list[PendingJob]) -> None:
        for task in tasks:
            self._end_queued(task.job.request_id, "cancelled")
            key = key_of(task.job)
            if not task.cancelled and (link := next((link for link in self._links if key in link.tasks), None)):
                link.order(Cancel(key))
            task.cancelled = True

    def _end_queued(self, request_id: str, status: Status, error: str | None = None) -> None:
        for task in self._queue.pop(request_id, ()):
            self._queued -= 1
            self._end(task, status, None, error)

    def _end(self, task: PendingJob, status: Status, link: Link | None, error: str | None = None) -> None:
        """Finish a job that is queued or whose replica is lost, with an empty result."""
        facts = (link or self._links[0]).greeting.facts
        self._finish(task, empty_result(task.job, status, facts, error), link.index if link else None)

    def _finish(self, task: PendingJob, result: Result, replica: int | None) -> None:
        now = time.time()
        times = {"timestamp": now, "elapsed_s": max(now - task.job.received, 0.0)}
        result.stats.update(times, replica=replica, replica_retries=task.retries)
        try:
            self._on_result(result)
        except Exception:  # A failure to record the result must not lose the reply.
            log.exception("A result could not be recorded.")
        task.outputs.put(result)

    def _describe(self) -> None:
        count, kinds = len(self._links), dict.fromkeys(link.greeting.description for link in self._links)
        serving = sum(link not in self._missing and self._log.is_current(link) for link in self._links)
        self.description = f"{serving} of {count} replicas on Ray Serve; {'; '.join(kinds)}"

    def _watch_for_outage(self) -> None:
        if not any(map(self._log.serves, self._links)):
            timeout_s = self._options.outage_timeout_s
            failure = f"No replica has answered for {timeout_s:g} s (--outage_timeout_s). See Ray's logs."
            self._outage = self._outage or self._loop.call_later(timeout_s, self._give_up, failure)
        elif self._outage:
            self._outage.cancel()
            self._outage = None

    def _on_link_loop_done(self, link_loop: asyncio.Task[None]) -> None:
        """Stop the server if a link's loop crashed, because the link's requests would otherwise wait for ever."""
        if not link_loop.cancelled():
            log.error("A replica's link has failed.", exc_info=link_loop.exception())
            self._give_up("The front end has failed. See the log, and start it again.")

    def _give_up(self, failure: str) -> None:
        self._closed, self.failure = True, failure
        self._on_failure(failure)
        for request_id in list(self._queue):
            self._end_queued(request_id, "failed", failure)
