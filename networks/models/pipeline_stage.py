"""Consecutive layers on one device, with their kernels and their part of the cache."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..forward_batch import AttentionLayout, ForwardBatch
from ..kernels.plain import PlainKernels
from ..kv_cache import KVCache
from ..layers.block import Block
from ..offload import StreamedCache, WeightStream

PIECE_ROWS = 2048  # Outside CUDA graphs, all but attention takes this many tokens at a time, which bounds its memory.


class PipelineStage:
    """Layers count from the stage's first."""

    kv_cache: KVCache

    def __init__(
        self,
        blocks: Sequence[Block],
        kernels: PlainKernels,
        table: Tensor,
        weights: WeightStream | None = None,
        streams_cache: bool = False,
    ) -> None:
        """`table` is the rotary table, on the stage's device."""
        self.blocks, self.kernels, self.table, self.device = blocks, kernels, table, table.device
        self.depth = len(blocks)  # How many of them run.
        self.streams = weights is not None or streams_cache
        self._weights, self._cache_type = weights, StreamedCache if streams_cache else KVCache

    def current(self) -> AbstractContextManager[object]:
        """Triton launches on the current GPU, wherever the tensors are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def reserve(self, scratch_slots: int, cache_slots: int) -> None:
        config, like = self.blocks[0].config, self.blocks[0].attn_norm
        sizes = (len(self.blocks), config.n_kv_heads, config.head_size)
        self.kv_cache = self._cache_type(scratch_slots, cache_slots, *sizes, like=like)

    def run(self, batch: ForwardBatch, states: dict[str, Tensor], is_last: bool) -> None:
        """Move on the `residual` and the `update` that it still lacks, and note the model's `middle` state.

        The last stage stops short of its last attention, and leaves the `queries`. Each state is taken out of `states`
        when it is used, so that none outlives its use: for a long sequence they are most of a pass's memory.
        """
        batch = batch.to(self.device)
        states |= {name: states[name].to(self.device) for name in states.keys() & {"residual", "update"}}
        in_pieces = partial(_in_pieces, PIECE_ROWS if batch.layout.spans else len(batch.ids))
        self.kv_cache.begin(batch)
        for layer, block in enumerate(self.blocks[: self.depth]):
            if self._weights:
                self._weights.enter(layer, self.depth)
            self.kv_cache.enter(layer, self.depth)
            begin = partial(self._begin, layer, batch)
            states["residual"], states["queries"] = in_pieces(begin, states.pop("residual"), states.pop("update", None))
            if block.layer == block.config.n_layers // 2:
                states["middle"] = states["residual"]
            if not is_last or layer < self.depth - 1:
                states["mixed"] = self.kernels.attend(states.pop("queries"), batch.layout, self.kv_cache, layer)
                end = partial(self._end, layer)
                states["residual"], states["update"] = in_pieces(end, states.pop("residual"), states.pop("mixed"))
        self.kv_cache.end(self.depth)

    def finish(self, residual: Tensor, queries: Tensor, layout: AttentionLayout) -> tuple[Tensor, Tensor]:
        """The rest of the last layer, for some rows: the residual, and the update that it lacks."""
        layer = self.depth - 1
        mixed = self.kernels.attend(queries.to(self.device), layout.to(self.device), self.kv_cache, layer)
        return self.blocks[layer].end(residual.to(self.device), mixed, self.kernels)

    def _begin(
        self, layer: int, batch: ForwardBatch, rows: slice, residual: Tensor, update: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        block, own = self.blocks[layer], replace(batch, positions=batch.positions[rows], slots=batch.slots[rows])
        residual, qkv = block.begin(residual, update, self.kernels)
        return residual, self.kernels.rotate_and_store(qkv, self.table, own, self.kv_cache, layer, block.head_norm)

    def _end(self, layer: int, rows: slice, residual: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        return self.blocks[layer].end(residual, mixed, self.kernels)


def _in_pieces(size: int, work: Callable[..., Sequence[Tensor]], first: Tensor, second: Tensor | None) -> list[Tensor]:
    """`work` takes a slice of the rows, and those rows of both tensors."""
    if len(first) <= size:
        return list(work(slice(None), first, second))
    results: list[Tensor] = []
    for start in range(0, len(first), size):
        rows = slice(start, start + size)
        parts = work(rows, first[rows], None if second is None else second[rows])
        results = results or [part.new_empty(len(first), part.shape[1]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[rows] = part
    return results
