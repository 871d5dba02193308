"""The thread that loads the models and steps the engine. Other threads reach it through a queue."""

import logging
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import NamedTuple

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.remask import Rule
from acdir_server.engine.core import EngineCore
from acdir_server.engine.cpu_threads import CpuThreads
from acdir_server.engine.loading.memory import peak_memory_bytes
from acdir_server.engine.loading.models import load_models
from acdir_server.engine.loading.warmup import warm_up
from acdir_server.engine.operation import AnyOperation, Operation
from acdir_server.engine.output_processor import Listener, empty_result
from acdir_server.engine.residency import restore_memory
from acdir_server.engine.service import Load
from acdir_server.errors import EngineStoppedError, UsageError
from acdir_server.jobs import Job
from acdir_server.networks.offload import PinningError

log = logging.getLogger(__name__)

_GPU_STALL_S = 300
_STALL_POLLS = 10
_CLOSED = "The engine is closed. Start a new one."


class _Submitted(NamedTuple):
    job: Job
    listener: Listener


class _Scheduled(NamedTuple):
    operation: Operation
    done: Future[None]


class EngineThread:
    """Listeners and `on_failure` run on the engine or watchdog thread, and must neither block nor raise."""

    def __init__(self, config: EngineConfig, rules: Mapping[str, Rule] | None = None) -> None:
        """Start the thread, and block until the engine is ready."""
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda failure: None
        self._inbox: queue.SimpleQueue[list[_Submitted] | _Scheduled | str | None] = queue.SimpleQueue()
        self._scheduled: _Scheduled | None = None  # Waits for the core to drain, or is running.
        self._held: deque[_Submitted] = deque()  # The jobs that came after `_scheduled`.
        self._applying = self._is_falling_asleep = False
        self._operating = threading.Lock()
        self._no_operation = threading.Event()
        self._no_operation.set()
        self._lock = threading.Lock()  # Nothing enters the inbox once `_stopped` is set.
        self._stopped = False
        self._submitted = self._received = self._steps = 0
        ready: Future[EngineCore] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(config, rules, ready), name="acdir-engine", daemon=True
        )
        self._thread.start()
        self.core = ready.result()
        on_gpus = all(device.type == "cuda" for device in self.core.models.devices)
        timeout_s = config.options.stall_timeout_s or (_GPU_STALL_S if on_gpus else None)
        self._watchdog = threading.Thread(target=self._watch, args=(timeout_s,), name="acdir-watch", daemon=True)
        self._watchdog.start()

    def submit(self, jobs: Sequence[Job], listener: Listener) -> None:
        with self._lock:
            self._check_running()
            self.core.config.state.check_awake(self._is_falling_asleep)
            self._submitted += len(jobs)
            # One message, so that the jobs share their passes in the same way under any load, and so round alike.
            self._inbox.put([_Submitted(job, listener) for job in jobs])

    def operate(self, operation: AnyOperation, prepared: bool = False) -> AnyOperation:
        """Block until the earlier jobs have finished and the operation has run. Later jobs wait for it."""
        with self._operating:
            self._no_operation.wait()  # Ctrl-C ends a caller's wait, and not its operation.
            if prepared:
                return self._run_operation(operation)
            config = self.core.config
            for earlier in operation.prerequisites(config):
                self._run_operation(earlier.admit(config))
            return self._run_operation(operation.admit(config))

    def cancel(self, request_id: str) -> None:
        self._inbox.put(request_id)

    def load(self) -> Load:
        core, scheduler = self.core, self.core.scheduler
        return Load(
            waiting=self._submitted - self._received + scheduler.waiting_count,
            running=len(scheduler.running),
            cache_tokens_used=scheduler.cache.used,
            cache_tokens=scheduler.cache.size,
            passes=core.passes,
            graph_passes=core.graph_passes,
            peak_memory_bytes=peak_memory_bytes(core.device),
        )

    def close(self) -> None:
        """Cancel the unfinished jobs, wait until their results are delivered, and free the memory."""
        with self._lock:
            self._stopped = True
            self._inbox.put(None)
        if threading.current_thread() not in (self._thread, self._watchdog):
            self._watchdog.join()

    def _run_operation(self, operation: AnyOperation) -> AnyOperation:
        scheduled = _Scheduled(operation, Future())
        with self._lock:
            self._check_running()
            self._is_falling_asleep = operation.refuses_later_jobs
            self._no_operation.clear()
            self._inbox.put(scheduled)
        scheduled.done.result()
        return operation

    def _check_running(self) -> None:
        if self._stopped:
            raise EngineStoppedError(self.failure or _CLOSED)

    def _main(self, config: EngineConfig, rules: Mapping[str, Rule] | None, ready: Future[EngineCore]) -> None:
        try:
            core = _start(config, rules)
        except PinningError as error:
            ready.set_exception(UsageError(f"{error}. Free some, or use --quantization in place of --offload."))
            return
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(core)
        try:
            with torch.inference_mode(), closing(CpuThreads(core.device, core.models.dtype)) as threads:
                while not self.failure and self._read_inbox(core, wait=not (core.busy or self._scheduled)):
                    threads.adapt()
                    if self._scheduled and not core.busy:
                        self._apply(core, self._scheduled)
                    elif core.busy:
                        core.step()
                    self._steps += 1
            self._release_held(core, EngineStoppedError(_CLOSED))
            core.abort("cancelled")
            core.release()
        except BaseException as error:
            log.exception("The engine cannot go on.")
            self._fail(core, f"The engine has failed ({type(error).__name__}). See the log, and start it again.")

    def _apply(self, core: EngineCore, scheduled: _Scheduled) -> None:
        self._applying, failure = True, None
        try:
            # A Ray replica that catches up may have missed the call that woke the weights.
            if scheduled.operation.needs_weights:
                restore_memory(core, with_cache=False)
            scheduled.operation.apply(core)
            scheduled.operation.record(core.config)
        except EngineStoppedError:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # The frames may hold a copy of the weights.
            failure = error
        self._applying = False
        self._release_held(core, failure)

    def _release_held(self, core: EngineCore, failure: Exception | None) -> None:
        """Report how the scheduled operation ended, and hand the jobs that waited for it to the core."""
        if scheduled := self._scheduled:
            with self._lock:
                self._scheduled, self._is_falling_asleep = None, False
            self._no_operation.set()
            scheduled.done.set_exception(failure) if failure else scheduled.done.set_result(None)
        while self._held:
            self._add(core, self._held.popleft())

    def _watch(self, timeout_s: float | None) -> None:
        """Wait for the engine thread to end. Fail the engine if a step hangs, as it can with a faulty driver."""
        # Count polls instead of elapsed time, so that a suspended process is not reported as hung.
        steps, polls = 0, 0
        while self._thread.is_alive() and polls < _STALL_POLLS:
            self._thread.join(timeout_s and timeout_s / _STALL_POLLS)
            is_stalled = self.core.busy and self._steps == steps and not self._applying
            steps, polls = self._steps, polls + 1 if is_stalled else 0
        if self._thread.is_alive():
            self._fail(self.core, f"A pass has hung for {timeout_s:g} s (--stall_timeout_s). Start the engine again.")

    def _fail(self, core: EngineCore, failure: str) -> None:
        with self._lock:
            if self.failure:  # Already reported, as when a hung step returns late.
                return
            self._stopped, self.failure = True, failure
        self.on_failure(failure)  # Before the results, so that listeners can tell that the engine failed.
        self._read_inbox(core, wait=False)
        self._release_held(core, EngineStoppedError(failure))
        core.abort("failed", failure)

    def _read_inbox(self, core: EngineCore, wait: bool) -> bool:
        """Hand all queued messages to the core. Returns False if the thread should stop."""
        with suppress(queue.Empty):
            while (message := self._inbox.get(block=wait)) is not None:
                wait = False
                if isinstance(message, str):
                    self._cancel(core, message)
                elif isinstance(message, _Scheduled):
                    self._scheduled = message
                elif self._scheduled:
                    self._held.extend(message)
                else:
                    for submitted in message:
                        self._add(core, submitted)
            return False
        return True

    def _add(self, core: EngineCore, submitted: _Submitted) -> None:
        core.add(*submitted)
        self._received += 1

    def _cancel(self, core: EngineCore, request_id: str) -> None:
        core.cancel(request_id)
        for submitted in [each for each in self._held if each.job.request_id == request_id]:
            self._held.remove(submitted)
            self._received += 1
            submitted.listener(empty_result(submitted.job, "cancelled", core.facts, None))


def _start(config: EngineConfig, rules: Mapping[str, Rule] | None) -> EngineCore:
    began = time.monotonic()
    models = load_models(config, rules)
    loaded = time.monotonic()
    try:
        with torch.inference_mode():
            core = EngineCore(config, models)
            if models.device.type == "cuda":
                # A caller's rule may keep state, so warm it up only if it is capturable.
                given = [rule for rule in (rules or {}).values() if rule and not rule.capturable]
                core.warmed_methods = [name for name, rule in models.rules.items() if rule not in given]
                warm_up(core, core.warmed_methods)
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"The weights fit on {models.device}, but the buffers for passes do not. Lower --max_memory_gib, "
            "--max_batch_tokens or --max_model_len, or stop what else runs there."
        ) from error
    log.info(
        "Weights loaded in %.1f s, engine ready %.1f s later: batches of %d sequences and %d tokens, a cache of %d.",
        loaded - began,
        time.monotonic() - loaded,
        core.capacity.batch_size,
        core.capacity.batch_tokens,
        core.capacity.cache_slots,
    )
    return core
