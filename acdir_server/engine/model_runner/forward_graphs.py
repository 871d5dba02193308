"""Runs `Model.forward` from a CUDA graph where one fits the pass, and else operation by operation."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from acdir_server.engine.model_runner.batch_builder import BatchBuilder
from acdir_server.engine.model_runner.canvas_inputs import with_canvas_inputs
from acdir_server.engine.model_runner.cuda_graphs import capture
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch, Span
from acdir_server.networks.models.base import Model


class ForwardGraphs:
    """Every pass reads its inputs from two buffers at fixed addresses: the page table, and all the rest."""

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, max_tokens: int, max_pages: int) -> None:
        self.replayed = False  # Whether the last pass came from a graph.
        self._model, self._dtype = model, dtype
        self._sizes: list[int] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.outputs: list[Tensor] = []  # Where every graph leaves its states.
        on_gpu = device.type == "cuda"
        # Four fields for each token, and at worst a tile of four numbers.
        self._host = torch.zeros(8 * max_tokens + 64, dtype=torch.int32, pin_memory=on_gpu)
        self._host_pages = torch.zeros(max_pages, dtype=torch.int32, pin_memory=on_gpu)
        self._inputs, self.page_table = self._host.to(device), self._host_pages.to(device)
        self._sent = torch.cuda.Event() if on_gpu else None

    def capture(self, sizes: list[int]) -> None:
        """Capture a graph for each size. They share their memory and their outputs, so the largest goes first."""
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in sorted(sizes, reverse=True):
                batch = self._batch(size, [])  # The buffer is all zeros: valid ids, positions and slots, and no tile.
                self._graphs[size], _ = capture(partial(self._forward_into_outputs, batch), pool)
        stream.synchronize()
        self._sizes = sorted(sizes)

    def forward(self, builder: BatchBuilder, edit_ids: Callable[[Tensor], None] = lambda ids: None) -> Sequence[Tensor]:
        """Return the states, which may have more rows than the pass has tokens. `edit_ids` gets the device's ids."""
        fitting = bisect_left(self._sizes, builder.tokens)
        self.replayed = fitting < len(self._sizes)
        # Without a graph, a multiple of 4 keeps every input aligned as it was when the kernels compiled.
        size = self._sizes[fitting] if self.replayed else builder.tokens + -builder.tokens % 4
        self._send(builder, size)
        edit_ids(self._inputs)
        if not self.replayed:
            batch, card = self._batch(size, builder.spans, builder.tokens), self._model.card
            if card.canvas_length:
                batch = with_canvas_inputs(batch, builder, card, self._dtype)
            return self._model.forward(batch)
        self._graphs[size].replay()
        return self.outputs

    def _forward_into_outputs(self, batch: ForwardBatch) -> None:
        states = self._model.forward(batch)
        self.outputs = self.outputs or [torch.empty_like(state) for state in states]
        for output, state in zip(self.outputs, states, strict=True):
            output[: len(state)].copy_(state)

    def _send(self, builder: BatchBuilder, size: int) -> None:
        if self._sent and not self._sent.query():
            self._sent.synchronize()  # The last pass's inputs must have left the host.
        used = builder.write(self._host.numpy(), self._host_pages.numpy(), size, self._model.card.block_causal)
        if self._sent:
            pages = len(builder.page_table)
            self._inputs[:used].copy_(self._host[:used], non_blocking=True)
            self.page_table[:pages].copy_(self._host_pages[:pages], non_blocking=True)
            self._sent.record()

    def _batch(self, size: int, spans: list[Span], tokens: int | None = None) -> ForwardBatch:
        fields, tiles = self._inputs.tensor_split([(4 if self._model.card.block_causal else 3) * size])
        ids, positions, slots, *key_limits = fields.view(-1, size)[:, :tokens]
        return ForwardBatch(ids, positions, slots, AttentionLayout(spans, tiles, self.page_table, *key_limits))
