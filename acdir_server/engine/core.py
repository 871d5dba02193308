"""The engine's step: schedule, run, update. One thread owns it."""

import gc
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from acdir_server.decoding.sequence import Outcome, Sequence
from acdir_server.engine.loading.memory import plan_capacity
from acdir_server.engine.loading.models import Models
from acdir_server.engine.report import Listener, Reporter
from acdir_server.engine.running.runner import Runner
from acdir_server.engine.scheduler import Scheduler
from acdir_server.identity import identity
from acdir_server.jobs import Job, Status
from acdir_server.setup import Setup

log = logging.getLogger(__name__)


class Core:
    def __init__(self, setup: Setup, models: Models) -> None:
        self.setup = setup
        self.models, self.device = models, models.device
        self.capacity = capacity = plan_capacity(setup, models)
        self.runner = Runner(models, capacity, setup.special)
        self.scheduler = Scheduler[Sequence](capacity.batch_size, capacity.batch_tokens, capacity.cache_slots)
        self.passes = self.graph_passes = 0
        self.facts = {
            "model": setup.model_id,
            "backend": models.backend,
            "device": str(models.device),
            "dtype": str(models.dtype).removeprefix("torch."),
            "quantization": setup.options.quantization,
            **identity(setup),
        }
        self._reporters: dict[Sequence, Reporter] = {}
        # Decoding text and waking callers wait here until the device has its next pass.
        self._reports: deque[Callable[[], None]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._reporters or self._reports)

    def add(self, job: Job, listener: Listener) -> None:
        rule = self.models.rules.get(job.settings.remask_method)
        sequence = Sequence(job, self.setup.special, self.setup.tokenizer, rule.safe_confidence if rule else None)
        self._reporters[sequence] = Reporter(sequence, self.setup.tokenizer, listener)
        if sequence.cache_slots <= self.capacity.cache_slots:
            self.scheduler.add(sequence, job.request_id)
            return
        self._end(
            sequence,
            "failed",
            f"The request needs a cache of {sequence.cache_slots} tokens; memory holds {self.capacity.cache_slots}. "
            "Use llada_fast_mode full_window, shorten it, or give the server more memory.",
            too_large=True,
        )

    def cancel(self, request_id: str) -> None:
        for sequence in self.scheduler.remove_request(request_id):
            self._end(sequence, "cancelled")

    def abort(self, status: Status, error: str | None = None) -> None:
        """End every job at once. The core is of no use afterwards."""
        for sequence in list(self._reporters):
            self._end(sequence, status, error)
        self._flush()

    def release(self) -> None:
        """Give back the memory of the models, the cache and the graphs."""
        del self.runner, self.models
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def step(self) -> None:
        batch = self.scheduler.schedule()
        if not batch or self.device.type != "cuda":  # A CPU has nothing to overlap the reports with.
            self._flush()
        outcomes = self._run(batch) if batch else None
        if outcomes:
            self.passes += 1
            self.graph_passes += self.runner.encoder.replayed
            self.scheduler.succeeded(batch)
            for sequence, outcome in zip(batch, outcomes, strict=True):
                self._update(sequence, outcome)

    def _run(self, batch: list[Sequence]) -> list[Outcome] | None:
        """A pass changes no sequence, so after a failure the same work can be tried again in smaller batches."""
        began = time.time()
        try:
            decision = self.runner.launch(batch, [self.scheduler.running[each].first_slot for each in batch])
            for sequence in batch:
                self._reporters[sequence].started = self._reporters[sequence].started or began
            self._flush()
            return decision.outcomes()
        except Exception as error:
            out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
            log.warning("A pass of %d sequences failed: %s", len(batch), error, exc_info=not out_of_memory)
            cause = "The device ran out of memory" if out_of_memory else f"A pass failed ({type(error).__name__})"
        self.runner.recover()  # Only here has the traceback let go of the pass's tensors.
        self._flush()
        self.scheduler.failed(batch)
        if len(batch) == 1:
            self._fail(batch[0], f"{cause} with this request alone. Shorten it, or see the server's log.")
        return None

    def _update(self, sequence: Sequence, outcome: Outcome) -> None:
        if not outcome.finite:
            self._fail(
                sequence,
                "The model computed NaN or infinite values for this request. Check the weights, and use bfloat16 or "
                "float32 rather than float16.",
            )
            return
        self._reports.append(partial(self._reporters[sequence].progress, sequence.update(outcome)))
        if sequence.finished:
            self.scheduler.remove(sequence)
            self._end(sequence, "ok")

    def _fail(self, sequence: Sequence, error: str) -> None:
        self.scheduler.remove(sequence)
        self._end(sequence, "failed", error)

    def _end(self, sequence: Sequence, status: Status, error: str | None = None, too_large: bool = False) -> None:
        self._reports.append(partial(self._reporters.pop(sequence).finish, status, self.facts, error, too_large))

    def _flush(self) -> None:
        while self._reports:
            self._reports.popleft()()
