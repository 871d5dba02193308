"""An engine in this process, as a `Service`."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.remask import Rule
from acdir_server.engine.engine_thread import EngineThread
from acdir_server.engine.operation import AnyOperation
from acdir_server.engine.service import Load, OutputStream
from acdir_server.jobs import Event, Job, Result


class LocalService:
    def __init__(self, config: EngineConfig, rules: Mapping[str, Rule] | None = None) -> None:
        """Load the models; this blocks. `rules` replace built-in remask methods."""
        self.engine_thread = EngineThread(config, rules)
        core = self.engine_thread.core
        path = f"{core.models.kernels.name} kernels{' under CUDA graphs' if core.models.uses_graphs else ''}"
        devices, offload = " + ".join(map(str, core.models.devices)), " and ".join(config.options.offload)
        self.description = f"{devices}, {core.facts['dtype']}, {path}" + (f", {offload} offloaded" if offload else "")
        self.failure: str | None = None
        self._events: deque[tuple[OutputStream, Event]] = deque()
        self._wake_pending = False
        self._operating = asyncio.Lock()  # Waiting operations must not use up the event loop's threads.

    async def start(self, on_result: Callable[[Result], None], on_failure: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_result = on_result

        def fail(failure: str) -> None:
            self.failure = failure
            on_failure(failure)

        self.engine_thread.on_failure = lambda failure: self._call_soon(partial(fail, failure))

    def submit(self, jobs: Sequence[Job]) -> OutputStream:
        outputs = OutputStream(len(jobs), lambda: self.engine_thread.cancel(jobs[0].request_id))
        self.engine_thread.submit(jobs, partial(self._post, outputs))
        return outputs

    async def operate(self, operation: AnyOperation) -> AnyOperation:
        async with self._operating:
            return await asyncio.to_thread(self.engine_thread.operate, operation)

    def load(self) -> Load:
        return self.engine_thread.load()

    async def close(self) -> None:
        await asyncio.to_thread(self.engine_thread.close)
        self._deliver()

    def _post(self, outputs: OutputStream, event: Event) -> None:
        """Queue an event from the engine thread. One wake-up of the event loop delivers all queued events."""
        self._events.append((outputs, event))
        if not self._wake_pending:
            self._wake_pending = True
            self._call_soon(self._deliver)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The event loop has closed, so no listener is left.
            self._loop.call_soon_threadsafe(callback)

    def _deliver(self) -> None:
        self._wake_pending = False
        while self._events:
            outputs, event = self._events.popleft()
            try:
                if isinstance(event, Result):
                    self._on_result(event)
            except Exception as error:  # Deliver the reply even if recording it fails.
                self._loop.call_exception_handler({"message": "A result could not be recorded.", "exception": error})
            outputs.put(event)
