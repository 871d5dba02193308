"""LLaDA behind the actor interface."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .actor import Layout, PackedBatch, Reading
from .kernels.plain import PlainKernels
from .kv_cache import KVCache
from .llada import LLaDA
from .rotary import rotary_table


class LLaDAActor:
    slots: KVCache

    def __init__(self, model: LLaDA, kernels: PlainKernels, context: int, rope_scaling: float = 1.0) -> None:
        config, weight = model.config, model.wte.weight
        self.model = model
        self.kernels = kernels
        self.card = config.card
        self.capturable = kernels.capturable
        self.cache_bytes_per_token = 2 * config.n_layers * config.d_model * weight.element_size()
        self.work_bytes_per_token = (3 * config.mlp_hidden_size + 12 * config.d_model) * weight.element_size()
        self.table = rotary_table(context, config.head_size, config.rope_theta * rope_scaling, weight.device)

    def reserve(self, scratch_slots: int, cache_slots: int) -> None:
        config = self.model.config
        self.slots = KVCache(
            scratch_slots, cache_slots, config.n_layers, config.n_heads, config.head_size, self.model.ln_f
        )

    def copy_cache(self, source: int, target: int, length: int) -> None:
        self.slots.copy(source, target, length)

    def encode(self, batch: PackedBatch) -> tuple[Tensor, ...]:
        return batch.ids, *self.model.encode(batch.ids, _SlotAttention(self, batch.layout, batch), self.kernels)

    def read(self, states: Sequence[Tensor], layout: Layout, with_hidden: bool) -> Reading:
        ids, residual, queries, middle = states
        features = self.model.finish(residual, queries, _SlotAttention(self, layout), self.kernels)
        return Reading(features, self.model.hidden(ids, middle, features) if with_hidden else None)

    def logits(self, features: Tensor) -> Tensor:
        return self.model.head(features)


@dataclass(frozen=True)
class _SlotAttention:
    actor: LLaDAActor
    layout: Layout
    batch: PackedBatch | None = None  # None while reading, which stores nothing.

    def store(self, layer: int, qkv: Tensor) -> Tensor:
        assert self.batch is not None
        return self.actor.kernels.rotate_and_store(qkv, self.actor.table, self.batch, self.actor.slots, layer)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self.actor.kernels.attend(queries, self.layout, self.actor.slots, layer)
