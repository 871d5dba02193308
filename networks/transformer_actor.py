"""The transformer behind the actor interface."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .actor import Layout, PackedBatch, Reading
from .kernels.plain import PlainKernels
from .kv_cache import KVCache
from .layers.rotary import rotary_table
from .layers.transformer import Transformer
from .transformer_config import TransformerConfig


class TransformerActor:
    kv_cache: KVCache

    def __init__(self, model: Transformer, kernels: PlainKernels, context: int, rope_scaling: float = 1.0) -> None:
        config, weight = model.config, model.wte.weight
        self.model = model
        self.kernels = kernels
        self.card = config.card
        self.capturable = kernels.capturable
        self.cache_bytes_per_token = 2 * config.n_layers * config.n_kv_heads * config.head_size * weight.element_size()
        self.work_bytes_per_token = _work_numbers_per_token(config) * weight.element_size()
        self.table = rotary_table(context, config.rotary_size, config.rope_theta * rope_scaling, weight.device)

    @property
    def slots(self) -> KVCache:
        """The released name of `kv_cache`."""
        return self.kv_cache

    def reserve(self, scratch_slots: int, cache_slots: int) -> None:
        config = self.model.config
        sizes = (config.n_layers, config.n_kv_heads, config.head_size)
        self.kv_cache = KVCache(scratch_slots, cache_slots, *sizes, like=self.model.ln_f)

    def copy_cache(self, source: int, target: int, length: int) -> None:
        self.kv_cache.copy(source, target, length)

    def encode(self, batch: PackedBatch) -> tuple[Tensor, ...]:
        return batch.ids, *self.model.encode(batch.ids, _PackedAttention(self, batch.layout, batch), self.kernels)

    def read(self, states: Sequence[Tensor], layout: Layout, with_hidden: bool) -> Reading:
        ids, residual, queries, middle = states
        features = self.model.finish(residual, queries, _PackedAttention(self, layout), self.kernels)
        return Reading(features, self.model.hidden(ids, middle, features) if with_hidden else None)

    def logits(self, features: Tensor) -> Tensor:
        return self.kernels.head(features, self.model.head)


def _work_numbers_per_token(config: TransformerConfig) -> int:
    mlp = 3 * config.mlp_hidden_size
    if experts := config.experts:
        routed = experts.per_token * (experts.width + config.d_model) + 4 * experts.count
        mlp = max(mlp, routed + 3 * experts.shared_width)
    return mlp + 12 * max(config.d_model, config.qkv_widths[0])


@dataclass(frozen=True)
class _PackedAttention:
    actor: TransformerActor
    layout: Layout
    batch: PackedBatch | None = None  # None while reading, which stores nothing.

    def store(self, layer: int, qkv: Tensor) -> Tensor:
        assert self.batch is not None
        actor, norm = self.actor, self.actor.model.blocks[layer].head_norm
        return actor.kernels.rotate_and_store(qkv, actor.table, self.batch, actor.kv_cache, layer, norm)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self.actor.kernels.attend(queries, self.layout, self.actor.kv_cache, layer)
