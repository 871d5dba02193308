"""The transformer behind the actor interface, on one device or as a pipeline over several."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ..forward_batch import AttentionLayout, ForwardBatch, Reading
from ..kernels.plain import PlainKernels
from ..kv_cache import KVCache
from ..loader.footprint import pass_footprint
from ..loader.placement import Placement, Share
from .transformer import Transformer


class TransformerActor:
    """Its inputs and results are on the first stage's device."""

    def __init__(
        self,
        model: Transformer,
        kernels: PlainKernels,
        context: int,
        rope_scaling: float = 1.0,
        placement: Placement | None = None,
    ) -> None:
        """`placement` is the one that has placed the model. Without it, all layers lie with the head."""
        config, one_pass = model.config, pass_footprint(model.config, model.ln_f.dtype)
        placement = placement or Placement([Share(model.ln_f.device, kernels, range(config.n_layers))])
        self.model = model
        self.card = config.card
        self.stages = placement.stages(model, context, rope_scaling)
        self.capturable = kernels.capturable and len(self.stages) == 1 and not self.stages[0].streams
        self.cache_bytes_per_token = config.n_layers * one_pass.scratch_per_token
        self.work_bytes_per_token = one_pass.work_per_token
        self.table = self.stages[0].table

    @property
    def kernels(self) -> PlainKernels:
        return self.stages[0].kernels

    @kernels.setter
    def kernels(self, kernels: PlainKernels) -> None:
        self.stages[0].kernels = kernels

    @property
    def kv_cache(self) -> KVCache:
        return self.stages[0].kv_cache

    def reserve(self, scratch_slots: int, cache_slots: int) -> None:
        for stage in self.stages:
            stage.reserve(scratch_slots, cache_slots)

    def copy_cache(self, source: int, target: int, length: int) -> None:
        for stage in self.stages:
            stage.kv_cache.copy(source, target, length)

    def encode(self, batch: ForwardBatch) -> tuple[Tensor, ...]:
        states = {"residual": self.model.wte(batch.ids)}
        for stage in self.stages:
            with stage.current():
                stage.run(batch, states, is_last=stage is self.stages[-1])
        states.setdefault("middle", states["residual"])  # An abridged pass may not get there.
        return batch.ids, *(states[name].to(batch.ids.device) for name in ("residual", "queries", "middle"))

    def read(self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool) -> Reading:
        model, (ids, residual, queries, middle) = self.model, states
        with self.stages[-1].current():
            residual, update = (each.to(ids.device) for each in self.stages[-1].finish(residual, queries, layout))
        features = self.kernels.final_norm(residual, update, model.ln_f, model.config.rms_norm_eps)
        return Reading(features, model.hidden(ids, middle, features) if with_hidden else None)

    def logits(self, features: Tensor) -> Tensor:
        return self.kernels.head(features, self.model.head)

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """For warming up: two layers on each GPU meet every kernel, and wait for neither the bus nor a CPU."""
        stages = self.stages
        self.stages = [stage for stage in stages if stage.device.type == "cuda"] or stages
        for stage in stages:
            stage.depth = min(stage.depth, 2)
        try:
            yield
        finally:
            self.stages = stages
            for stage in stages:
                stage.depth = len(stage.blocks)
