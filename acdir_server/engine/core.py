"""The engine's step: schedule, run, update. One thread owns it."""

import gc
import logging
import time
from contextlib import suppress
from dataclasses import replace

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import identity
from acdir_server.decoding.algorithms.base import Change, DecodingAlgorithm, StepOutput
from acdir_server.decoding.algorithms.constrained import ConstrainedDiffusion
from acdir_server.decoding.algorithms.likelihood import Scorer
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.blame import blamed
from acdir_server.engine.kv_cache.prefix_cache import PrefixCache
from acdir_server.engine.loading.memory import plan_capacity
from acdir_server.engine.loading.methods import decoding_context, default_methods
from acdir_server.engine.loading.models import Models
from acdir_server.engine.model_runner.runner import ModelRunner
from acdir_server.engine.outbox import Ending, Outbox
from acdir_server.engine.output_processor import Listener, Reporter, ScoreReporter, WorkReporter, empty_result
from acdir_server.engine.scheduler import Scheduler
from acdir_server.engine.speculator import Rider, Speculator
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Status
from acdir_server.networks.loader.checkpoint import first_line

log = logging.getLogger(__name__)


class EngineCore:
    def __init__(self, config: EngineConfig, models: Models) -> None:
        self.config = config
        self.models, self.device = models, models.device
        self.capacity = capacity = plan_capacity(config, models)
        self.runner = ModelRunner(models, capacity, config.special, default_methods(config, models.policies))
        self.scheduler = Scheduler[DecodingAlgorithm](
            capacity.batch_size, capacity.batch_tokens, capacity.cache_slots, rotate=config.card.block_causal
        )
        self.passes = self.graph_passes = 0
        self.facts = {
            "model": config.model_id,
            "backend": models.backend,
            "device": str(models.device),
            "devices": [str(device) for device in models.devices],
            "offload": config.options.offload,
            "dtype": str(models.dtype).removeprefix("torch."),
            "quantization": config.options.quantization,
            **identity(config, models.rules),
        }
        self._reporters: dict[DecodingAlgorithm, WorkReporter] = {}
        self._added_at: dict[DecodingAlgorithm, int] = {}  # By the count of passes.
        self._outbox = Outbox(self.facts)
        self._prefixes = PrefixCache(self.runner.copy_cache)
        self._without_prefix: set[DecodingAlgorithm] = set()  # Those that the prefix cache has yet to see.
        self._speculator = Speculator(self.scheduler, models.policies, self.runner.copy_cache, self._prefixes.forget)

    @property
    def busy(self) -> bool:
        return bool(self._reporters or self._outbox)

    def add(self, job: Job, listener: Listener) -> None:
        try:
            work, reporter = self._work_for(job, listener)
        except Exception as error:
            self._refuse(job, listener, error)
            return
        self._reporters[work], self._added_at[work] = reporter, self.passes
        if (needed := work.most_cache_slots) > self.capacity.cache_slots:
            remedy = "Shorten" if self.config.card.block_causal else "Use llada_fast_mode full_window, shorten"
            problem = f"The request needs a cache of {needed} tokens; memory holds {self.capacity.cache_slots}."
            self._end(work, Ending("failed", f"{problem} {remedy} it, or give the server more memory.", too_large=True))
            return
        self.scheduler.add(work, job.request_id)
        if self.config.card.block_causal:
            self._without_prefix.add(work)

    def cancel(self, request_id: str) -> None:
        for work in self.scheduler.remove_request(request_id):
            self._end(work, Ending("cancelled"))

    def abort(self, status: Status, error: str | None = None) -> None:
        """End every job at once. The core is of no use afterwards."""
        for work in list(self._reporters):
            self._end(work, Ending(status, error))
        self._flush()

    def release(self) -> None:
        """Give back the memory of the models, the cache and the graphs."""
        del self.runner, self.models, self._prefixes, self._speculator
        self.config.grammars.fork_server.close()
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def step(self) -> None:
        self._speculator.make_room()
        batch = self.scheduler.schedule(self._is_ready if self._without_prefix else None)
        if not batch or self.device.type != "cuda":  # A CPU has nothing to overlap the reports with.
            self._flush()
        # Others wait for one pass while that which is under way ends. Then nothing is encoded ahead, so they get in.
        begun = self.runner.already_encoded(batch, self._cache_starts(batch))
        look_ahead = len(begun) in (0, len(batch))
        batch = begun or batch
        riders = self._speculator.riders(batch)
        outputs = self._run(batch, [each for own in riders.values() for each in own], look_ahead) if batch else None
        if outputs:
            self.passes += 1
            self.graph_passes += self.runner.replayed
            self.scheduler.succeeded(batch)
            drafted = iter(outputs[len(batch) :])
            for work, output in zip(batch, outputs, strict=False):
                self._update(
                    work, output, [(each, next(drafted)) for each in riders.get(work, ()) if each.draft.sequence]
                )

    def _work_for(self, job: Job, listener: Listener) -> tuple[DecodingAlgorithm, WorkReporter]:
        config, rules = self.config, self.models.rules
        # Half a pass, so that a long prefill or many masks leave room for the requests that are decoding.
        context = decoding_context(config, rules, job, max(self.capacity.batch_tokens // 2, 1))
        context = replace(context, cache_slots=self.capacity.cache_slots)
        if job.scoring:
            scorer = Scorer(job, job.scoring, config.special, context)
            return scorer, ScoreReporter(scorer, listener)
        rule = rules.get(job.settings.remask_method)
        shared = (config.special, config.tokenizer, rule.safe_confidence if rule else None, context)
        sequence = ConstrainedDiffusion(job, job.grammar, *shared) if job.grammar else MaskedDiffusion(job, *shared)
        return sequence, Reporter(sequence, config.tokenizer, listener)

    def _refuse(self, job: Job, listener: Listener, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, RequestError):
            log.error("Request %s could not be started.", job.request_id, exc_info=error)
            reason = f"The request could not be started ({type(error).__name__}). See the server's log."
        with suppress(Exception):
            listener(empty_result(job, "failed", self.facts, reason))

    def _is_ready(self, work: DecodingAlgorithm) -> bool:
        running = self.scheduler.running
        if work in self._without_prefix and self._prefixes.begin(work, running[work].first_slot, running):
            self._without_prefix.remove(work)
        return work not in self._without_prefix

    def _cache_starts(self, batch: list[DecodingAlgorithm]) -> list[int]:
        return [self.scheduler.running[work].first_slot for work in batch]

    def _run(self, batch: list[DecodingAlgorithm], riders: list[Rider], look_ahead: bool) -> list[StepOutput] | None:
        """A pass changes no sequence, so after a failure the same work can be tried again in smaller batches."""
        began = time.time()
        try:
            starts = self._cache_starts(batch) + [each.first_slot for each in riders]
            pending = self.runner.launch(batch, starts, look_ahead, [each.draft for each in riders])
            reporters = [self._reporters[work] for work in batch]
            for reporter in reporters:
                reporter.started, reporter.batch_size = reporter.started or began, len(batch)
            self._flush()
            outputs, duration = pending.wait(), time.time() - began
            for reporter in reporters:
                reporter.running_s += duration
            return outputs
        except Exception as error:
            out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
            log.warning("A pass of %d sequences failed: %s", len(batch), error, exc_info=not out_of_memory)
            cause = "The device ran out of memory" if out_of_memory else f"A pass failed ({type(error).__name__})"
            reason = f"{cause} with this request alone. Shorten it, or see the server's log."
            if isinstance(error, RequestError):
                reason = str(error)
            elif blamed(error) and not out_of_memory:
                reason = f"The {blamed(error)} raised {type(error).__name__}: {first_line(error)}. Correct its code."
        self.runner.recover()  # Only here has the traceback let go of the pass's tensors.
        self._flush()
        if riders:  # The guesses may have been the cause, so the same batch runs again without any.
            for work in batch:
                work.speculates = False
                self._speculator.end(work)
            return None
        self.scheduler.failed(batch)
        if len(batch) == 1:
            self._fail(batch[0], reason)
        return None

    def _update(self, work: DecodingAlgorithm, output: StepOutput, drafted: list[tuple[Rider, StepOutput]]) -> None:
        reporter = self._reporters[work]
        if reporter.failure or not output.finite:
            self._fail(
                work,
                reporter.failure
                or "The model computed NaN or infinite values for this request. Check the weights, and use bfloat16 or "
                "float32 rather than float16.",
            )
            return
        try:
            changes = self._take_steps(work, output, drafted) if drafted else [work.update(output)]
        except RequestError as error:  # Its grammar has failed, and would again.
            self.scheduler.remove(work)
            self._end(work, Ending("failed", str(error), too_large=True))
            return
        except Exception as error:
            log.exception("Request %s could not take its step.", work.job.request_id)
            self._fail(work, f"A step failed ({type(error).__name__}). See the server's log.")
            return
        for change in filter(None, changes):
            self._outbox.put(reporter, change)
        if work.finished:
            self.scheduler.remove(work)
            self._end(work, Ending("ok"))
        elif work.outgrew_cache:
            self._grow_cache(work)

    def _grow_cache(self, work: DecodingAlgorithm) -> None:
        """Give up the work's range of the cache. It waits for a larger one, and computes its keys there again."""
        self._speculator.end(work)
        self._prefixes.end(work)
        self.scheduler.preempt(work)
        work.grow_cache()
        self._without_prefix.add(work)

    def _take_steps(
        self, work: DecodingAlgorithm, output: StepOutput, drafted: list[tuple[Rider, StepOutput]]
    ) -> list[Change | None]:
        """The work's own step, and then that of each guess for as long as they come true."""
        changes, accepted = [work.update(output)], None
        for rider, own in drafted:
            edited = bool(changes[-1] and changes[-1].edits)
            if not (own.finite and rider.draft.came_true(output, edited)):
                break
            changes.append(work.update(own))
            output, accepted = own, rider
        work.drafts += len(drafted)
        work.accepted_drafts += len(changes) - 1
        if accepted:
            self._speculator.adopt(work, accepted)
        return changes

    def _fail(self, work: DecodingAlgorithm, error: str) -> None:
        self.scheduler.remove(work)
        self._end(work, Ending("failed", error))

    def _end(self, work: DecodingAlgorithm, ending: Ending) -> None:
        reporter = self._reporters.pop(work)
        own_passes = work.passes - work.accepted_drafts + work.prefill_passes
        reporter.waited_passes = self.passes - self._added_at.pop(work) - own_passes
        self._speculator.end(work)
        self._without_prefix.discard(work)
        self._prefixes.end(work)
        self._outbox.put(reporter, ending)

    def _flush(self) -> None:
        self._outbox.flush()
