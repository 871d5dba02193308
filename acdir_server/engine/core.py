"""The engine's step: schedule, run, update. One thread owns it."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import cast

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import identity
from acdir_server.decoding.algorithms.base import Change, StepOutput
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.blame import blamed
from acdir_server.decoding.drafts import Draft, propose_drafts
from acdir_server.engine.adapter_slots import AdapterSlots
from acdir_server.engine.kv_cache.manager import KVCacheManager
from acdir_server.engine.kv_cache.window_pool import WindowPool
from acdir_server.engine.loading.devices import free_unused_memory
from acdir_server.engine.loading.memory import plan_capacity
from acdir_server.engine.loading.methods import build_algorithm, default_methods
from acdir_server.engine.loading.models import Models
from acdir_server.engine.model_runner.runner import ModelRunner
from acdir_server.engine.output_processor import Ending, Listener, OutputProcessor, empty_result
from acdir_server.engine.request import Request
from acdir_server.engine.scheduler import Scheduler
from acdir_server.errors import RequestError, SamplerError
from acdir_server.jobs import Job, Status
from acdir_server.networks.card import PAGE_SIZE
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.networks.models.base import CanvasModel
from acdir_server.networks.parking import Parking

log = logging.getLogger(__name__)

# Reading the weights takes as long as computing about this many tokens. Beyond it, drafts take time from real work.
_NEARLY_FREE_TOKENS = 160
_NOT_FINITE = (
    "The model computed NaN or infinite values for this request. Check the weights, and use bfloat16 or float32 rather "
    "than float16."
)


class EngineCore:
    def __init__(self, config: EngineConfig, models: Models) -> None:
        self.config = config
        self.models, self.device = models, models.device
        self.adapters = AdapterSlots(config, models)
        self.capacity = plan_capacity(config, models)
        self.start_runner()
        self.warmed_methods: list[str] = []  # The remask methods that warm-up runs, again after sleep.
        self.parking = Parking()  # Holds the weights during sleep.
        self.passes = self.graph_passes = 0
        self.facts = {
            "model": config.model_id,
            "backend": models.backend,
            "device": str(models.device),
            "devices": [str(device) for device in models.devices],
            "offload": config.options.offload,
            "dtype": str(models.dtype).removeprefix("torch."),
            "quantization": config.options.quantization,
            "adapters": self.adapters.identities,
            **identity(config, models.rules),
        }
        self._outputs = OutputProcessor(self.facts)

    @property
    def busy(self) -> bool:
        return self._outputs.busy

    @property
    def has_runner(self) -> bool:
        """False while the engine is asleep."""
        return hasattr(self, "runner")

    def start_runner(self) -> None:
        """Allocate the KV cache, and capture the graphs of `forward`."""
        config, models = self.config, self.models
        self.runner = ModelRunner(models, self.capacity, config.special, default_methods(config, models.policies))
        self.clear_cache()

    def stop_runner(self) -> None:
        """Free the KV cache and the graphs of an idle engine."""
        if self.has_runner:
            del self.runner
        self.models.actor.allocate_cache(0, 0)
        if self.config.card.canvas_length:
            cast(CanvasModel, self.models.actor).allocate_window_cache(0, 0)

    def clear_cache(self) -> None:
        """Forget every cached prefix. The engine must be idle."""
        card, capacity, windows = self.config.card, self.capacity, None
        if card.sliding_window:
            windows = WindowPool(card, capacity.scratch_slots, capacity.window_slots, self._copy_window_cache)
        self.cache = KVCacheManager(capacity.scratch_slots, capacity.cache_slots, self._copy_cache, windows)
        self.scheduler = Scheduler(capacity.batch_size, capacity.batch_tokens, self.cache)

    def add(self, job: Job, listener: Listener) -> None:
        room = self.capacity.cache_slots // job.copies // PAGE_SIZE * PAGE_SIZE
        try:
            # Half a pass, so that a long prefill or many masks leave room for the requests that are decoding.
            chunk = max(self.capacity.batch_tokens // 2, 1)
            adapter = self.adapters.find(job.settings.model)
            algorithm = build_algorithm(self.config, self.models.rules, job, chunk, room, self.capacity.window_slots)
        except Exception as error:
            self._refuse(job, listener, error)
            return
        request = Request(algorithm, job.request_id, adapter.slot, adapter.version, added_at=self.passes)
        self._outputs.add(request, listener)
        if algorithm.cache.keeps_cache and algorithm.max_length > room:
            needed, held = algorithm.max_length * job.copies, self.capacity.cache_slots
            remedy = "Shorten" if self.config.card.block_causal else "Use llada_fast_mode full_window, shorten"
            problem = f"The request needs a cache of {needed} tokens; memory holds {held}."
            self._end(request, Ending("failed", f"{problem} {remedy} it, or give the server more memory.", True))
        elif (needed := algorithm.window_tokens) > (held := self.capacity.window_slots):
            problem = f"Judging this reply needs a cache of {needed} tokens in the sliding layers; memory holds {held}."
            self._end(request, Ending("failed", f"{problem} Lower max_tokens, or give the server more memory.", True))
        else:
            self.scheduler.add(request)

    def cancel(self, request_id: str) -> None:
        for request in self.scheduler.remove_group(request_id):
            self._end(request, Ending("cancelled"))

    def abort(self, status: Status, error: str | None = None) -> None:
        """End every job at once. The core is of no use afterwards."""
        for request in self._outputs.unfinished():
            self._end(request, Ending(status, error))
        self._outputs.flush()

    def release(self) -> None:
        """Free the memory of the models, the cache and the graphs."""
        if self.has_runner:
            del self.runner
        del self.models, self.parking
        self.config.grammars.fork_server.close()
        if self.device.type == "cuda":
            free_unused_memory()

    def step(self) -> None:
        if self.scheduler.waiting_count:  # The scheduler then gives the drafts' pages away.
            self.runner.drop_guessed_drafts()
        batch = self.scheduler.schedule()
        if not batch or self.device.type != "cuda":  # A CPU has no device work to overlap the outputs with.
            self._outputs.flush()
        # If the next pass has already started for some requests, run only those and turn look-ahead off, so that the
        # rest join the following pass.
        started = self.runner.already_started(batch)
        look_ahead = len(started) in (0, len(batch))
        batch = started or batch
        drafts = self._plan_drafts(batch)
        outputs = self._run(batch, [draft for own in drafts.values() for draft in own], look_ahead) if batch else None
        if outputs:
            self.passes += 1
            self.graph_passes += self.runner.replayed
            self.scheduler.succeeded(batch)
            draft_outputs = iter(outputs[len(batch) :])
            for request, output in zip(batch, outputs, strict=False):
                drafted = [(draft, next(draft_outputs)) for draft in drafts.get(request, ()) if draft.algorithm]
                self._update(request, output, drafted)

    def _copy_cache(self, source: int, target: int, length: int) -> None:
        if length:
            self.models.actor.copy_cache(source, target, length)

    def _copy_window_cache(self, source: int, target: int, length: int) -> None:
        cast(CanvasModel, self.models.actor).copy_window_cache(source, target, length)

    def _refuse(self, job: Job, listener: Listener, error: Exception) -> None:
        reason, refused = str(error), isinstance(error, RequestError)
        if not refused:
            log.error("Request %s could not be started.", job.request_id, exc_info=error)
            reason = f"The request could not be started ({type(error).__name__}). See the server's log."
        with suppress(Exception):
            listener(replace(empty_result(job, "failed", self.facts, reason), refused=refused))

    def _plan_drafts(self, batch: list[Request]) -> dict[Request, list[Draft]]:
        """Share the pass's spare tokens among the requests that speculate. There are no drafts while any waits."""
        speculating = [request for request in batch if request.algorithm.speculates]
        if not speculating:
            return {}
        scheduler, drafts = self.scheduler, dict[Request, list[Draft]]()
        budget = scheduler.max_batch_tokens
        budget = budget if len(scheduler.running) == 1 else min(budget, _NEARLY_FREE_TOKENS)
        room = 0 if scheduler.waiting_count else max(budget - sum(request.algorithm.cost for request in batch), 0)
        for done, request in enumerate(speculating):
            if isinstance(algorithm := request.algorithm, MaskedDiffusion):
                most = min(algorithm.settings.speculate, room // algorithm.cost)
                share = -(-most // (len(speculating) - done))
                proposed = list(
                    islice(propose_drafts(algorithm, self.models.policies[algorithm.context.policy.name]), share)
                )
                for draft, tables in zip(proposed, self.cache.draft_page_tables(request, len(proposed)), strict=False):
                    draft.page_tables, draft.adapter_slot = tables, request.adapter_slot
                    drafts.setdefault(request, []).append(draft)
                    room -= algorithm.cost
        return drafts

    def _run(self, batch: list[Request], drafts: list[Draft], look_ahead: bool) -> list[StepOutput] | None:
        """Run one pass. It changes no request, so after a failure the same work can be tried in smaller batches."""
        began = time.time()
        try:
            pending = self.runner.launch(batch, look_ahead, drafts)
            for request in batch:
                request.started, request.batch_size = request.started or began, len(batch)
            self._outputs.flush()
            outputs, duration = pending.wait(), time.time() - began
            for request in batch:
                request.running_s += duration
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
        self.runner.recover()  # Outside the handler, where the traceback no longer holds the pass's tensors.
        self._outputs.flush()
        if drafts:  # They may have been the cause, so the same batch runs again without any.
            for request in batch:
                request.algorithm.speculates = False
                self.cache.free_drafts(request)
            return None
        self.scheduler.failed(batch)
        if len(batch) == 1:
            self._remove(batch[0], Ending("failed", reason))
        return None

    def _update(self, request: Request, output: StepOutput, drafted: list[tuple[Draft, StepOutput]]) -> None:
        if (failure := self._outputs.failure_of(request)) or not output.finite:
            self._remove(request, Ending("failed", failure or _NOT_FINITE))
            return
        try:
            changes = self._take_steps(request, output, drafted) if drafted else [request.algorithm.update(output)]
        except RequestError as error:  # Its grammar or its sampler has failed, and would fail again.
            self._remove(request, Ending("failed", str(error), too_large=not isinstance(error, SamplerError)))
            return
        except Exception as error:
            log.exception("Request %s could not take its step.", request.group)
            self._remove(request, Ending("failed", f"A step failed ({type(error).__name__}). See the server's log."))
            return
        self.cache.publish_prefix(request)
        for change in filter(None, changes):
            self._outputs.put(request, change)
        if request.algorithm.finished:
            self._remove(request, Ending("ok"))

    def _take_steps(
        self, request: Request, output: StepOutput, drafted: list[tuple[Draft, StepOutput]]
    ) -> list[Change | None]:
        """Take the request's own step, and then each draft's for as long as the drafts are accepted."""
        changes = [request.algorithm.update(output)]
        for draft, draft_output in drafted:
            edited = bool(changes[-1] and changes[-1].edits)
            if not (draft_output.finite and draft.is_accepted(output, edited)):
                break
            changes.append(request.algorithm.update(output := draft_output))
        request.drafts += len(drafted)
        if accepted := len(changes) - 1:
            request.accepted_drafts += accepted
            # A next pass over the same tokens writes their keys anew, and may have begun on the present pages.
            if request.algorithm.segments[0][:3] != drafted[0][0].segments[0][:3]:
                self.cache.accept_draft(request, accepted - 1)
        return changes

    def _remove(self, request: Request, ending: Ending) -> None:
        self.scheduler.remove(request)
        self._end(request, ending)

    def _end(self, request: Request, ending: Ending) -> None:
        own_passes = request.forward_passes + request.algorithm.prefill_passes
        request.waited_passes = self.passes - request.added_at - own_passes
        self._outputs.put(request, ending)
