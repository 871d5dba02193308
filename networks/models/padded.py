"""The transformer with ordinary attention and no tuned kernels: the reference, and the benchmark's plain loop."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from ..forward_batch import AttentionLayout, ForwardBatch
from ..kernels.plain import PlainKernels
from ..layers.block import Block
from .base import ModelOutput
from .pipeline_stage import PipelineStage
from .transformer import Transformer


class EagerStage(PipelineStage):
    """Runs all layers on a rectangular batch. Cached keys and values lie in tensors that grow, as in transformers."""

    def __init__(self, model: Transformer, table: Tensor) -> None:
        super().__init__(model.blocks, PlainKernels(), table)
        self.cached_tokens = 0
        self._model = model
        self._cached: dict[int, list[Tensor]] = {}  # By layer: keys and values, [batch, key heads, tokens, head_size]
        self._visible: dict[int, list[Tensor]] = {}  # The same, with the present pass's tokens.

    def run(self, ids: Tensor, mask: Tensor | None, keep: bool = False) -> ModelOutput:
        """Run ids [batch, length] after the cached tokens. With `keep`, they join the cache."""
        stop = self.cached_tokens + ids.shape[1]
        self._mask, self._table_rows, self._piece_rows = mask, self.table[self.cached_tokens : stop], len(ids)
        batch = ForwardBatch(ids, ids, ids, AttentionLayout([], ids, ids))  # Only the ids are read.
        output = self._model.finish(self._model.forward(batch, [self]), batch.layout, True, [self])
        if keep:
            self.cached_tokens, self._cached = stop, dict(self._visible)
        return output

    @contextmanager
    def running(self, batch: ForwardBatch) -> Iterator[ForwardBatch]:
        yield batch

    def layers(self) -> Iterator[Block]:
        return iter(self.blocks)

    def store(self, block: Block, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        queries, *new = block.heads(qkv, self._table_rows)
        states = [each.transpose(1, 2) for each in new]
        if self._cached:
            states = [torch.cat(pair, dim=2) for pair in zip(self._cached[block.layer], states, strict=True)]
        self._visible[block.layer] = states
        if self._query_scales is None:
            return queries
        return (queries * self._query_scales.narrow(0, self.cached_tokens, queries.shape[1])[..., None]).to(qkv.dtype)

    def attend(self, block: Block, queries: Tensor, layout: AttentionLayout) -> Tensor:
        query, (key, value) = queries.transpose(1, 2), self._visible[block.layer]
        grouped = query.shape[1] > key.shape[1]
        mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=self._mask, enable_gqa=grouped)
        return mixed.transpose(1, 2).flatten(2)
