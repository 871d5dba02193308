"""Consecutive layers on one device, with their kernels and their part of the cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from ..forward_batch import AttentionLayout, ForwardBatch
from ..kernels.plain import PlainKernels
from ..kv_cache import KVCache
from ..layers.block import Block
from ..layers.rotary import query_scales
from ..offload import StreamedCache, WeightStream

PIECE_ROWS = 2048  # Outside CUDA graphs, operations other than attention run in chunks of this many tokens.


class PipelineStage:
    """Runs the parts of a layer for the model, which owns the loop over the layers."""

    kv_cache: KVCache
    window_cache: KVCache  # For the sliding layers.

    def __init__(
        self,
        blocks: Sequence[Block],
        kernels: PlainKernels,
        table: Tensor,
        weights: WeightStream | None = None,
        streams_cache: bool = False,
        window_table: Tensor | None = None,
    ) -> None:
        """`table` is the rotary table, on the stage's device, and `window_table` is that of the sliding layers."""
        self.blocks, self.kernels, self.table, self.device = list(blocks), kernels, table, table.device
        self.depth = len(blocks)  # How many of the blocks run.
        self._calls: dict[int, Callable[[], None]] = {}
        self.streams = weights is not None or streams_cache
        self._weights, self._cache_type = weights, StreamedCache if streams_cache else KVCache
        self._window_table, self._piece_rows = table if window_table is None else window_table, PIECE_ROWS
        self._query_scales = query_scales(blocks[0].config, len(table), self.device)
        self._sliding = [block for block in blocks if block.config.sliding_window]
        self._global = [block for block in blocks if not block.config.sliding_window]
        self._cache_layer = {block.layer: at for own in (self._sliding, self._global) for at, block in enumerate(own)}

    @property
    def weight_stream(self) -> WeightStream | None:
        return self._weights

    @property
    def last_block(self) -> Block:
        return self.blocks[self.depth - 1]

    def allocate_cache(self, scratch_slots: int, cache_slots: int) -> None:
        self.kv_cache = self._new_cache(self._global, scratch_slots, cache_slots)

    def allocate_window_cache(self, scratch_slots: int, cache_slots: int) -> None:
        self.window_cache = self._new_cache(self._sliding, scratch_slots, cache_slots)

    def on_device(self) -> AbstractContextManager[object]:
        """Make the stage's GPU the current one, since Triton always launches on the current GPU."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def running(self, batch: ForwardBatch) -> Iterator[ForwardBatch]:
        """Begin and end the stage's part of a pass. Yields the batch on the stage's device."""
        with self.on_device():
            batch = batch.to(self.device)
            self._piece_rows = PIECE_ROWS if batch.layout.spans else len(batch.ids)  # A captured pass has no spans.
            self.kv_cache.begin(batch)
            yield batch
            self.kv_cache.end(self.depth)

    @contextmanager
    def calling_before(self, layer: int, call: Callable[[], None]) -> Iterator[None]:
        """Make passes call this before one of the stage's layers."""
        self._calls[layer] = call
        try:
            yield
        finally:
            del self._calls[layer]

    def layers(self) -> Iterator[Block]:
        """Yield each block once its offloaded weights and cache are on the device."""
        for layer, block in enumerate(self.blocks[: self.depth]):
            if layer in self._calls:
                self._calls[layer]()
            if self._weights:
                self._weights.enter(layer, self.depth)
            self.kv_cache.enter(layer, self.depth)
            yield block

    def before_attention(
        self, block: Block, batch: ForwardBatch, residual: Tensor, update: Tensor | None
    ) -> Sequence[Tensor]:
        """Add the previous block's update, and store the keys and values. Returns the residual and the queries."""

        def run(rows: slice, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
            piece = batch.piece(rows)
            residual, qkv = block.begin(residual, update, self.kernels, piece.modes)
            return residual, self.store(block, qkv, piece)

        return self.in_pieces(run, residual.to(self.device), None if update is None else update.to(self.device))

    def store(self, block: Block, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        table = self._window_table if block.config.sliding_window else self.table
        queries = self.kernels.rotate_and_store(qkv, table, batch, *self._cache_of(block), block.head_norm)
        if self._query_scales is None:
            return queries
        return (queries * self._query_scales.index_select(0, batch.positions)).to(queries.dtype)

    def attend(self, block: Block, queries: Tensor, layout: AttentionLayout) -> Tensor:
        return self.kernels.attend(queries, layout, *self._cache_of(block))

    def after_attention(
        self, block: Block, residual: Tensor, mixed: Tensor, modes: Tensor | None = None
    ) -> Sequence[Tensor]:
        """Return the residual after attention, and the MLP's update."""
        return self.in_pieces(
            lambda rows, state, mixed, modes: block.end(state, mixed, self.kernels, modes), residual, mixed, modes
        )

    def in_pieces(
        self, run: Callable[..., Sequence[Tensor]], first: Tensor, *others: Tensor | None
    ) -> Sequence[Tensor]:
        """Call `run` with each slice of the rows and those rows of all tensors, and join its results."""
        if len(first) <= self._piece_rows:
            return run(slice(None), first, *others)
        results: list[Tensor] = []
        for start in range(0, len(first), self._piece_rows):
            rows = slice(start, start + self._piece_rows)
            parts = run(rows, first[rows], *(None if other is None else other[rows] for other in others))
            results = results or [part.new_empty(len(first), part.shape[1]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[rows] = part
        return results

    def _cache_of(self, block: Block) -> tuple[KVCache, int]:
        return self.window_cache if block.config.sliding_window else self.kv_cache, self._cache_layer[block.layer]

    def _new_cache(self, blocks: Sequence[Block], scratch_slots: int, cache_slots: int) -> KVCache:
        """Return the cache of these blocks, whose heads are alike. A stage may have no block of one kind."""
        heads = (blocks[0].config.n_kv_heads, blocks[0].config.head_size) if blocks else (1, 1)
        like = next(self.blocks[0].parameters())  # A norm's weight, which is never quantised.
        return self._cache_type(scratch_slots, cache_slots, len(blocks), *heads, like=like)
