"""Runs `Model.forward` from a CUDA graph where one fits the pass, and else operation by operation."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from acdir_server.engine.model_runner.batch_builder import BatchBuilder
from acdir_server.engine.model_runner.canvas_inputs import CanvasInputs
from acdir_server.engine.model_runner.cuda_graphs import capture, on_capture_stream
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch, Span
from acdir_server.networks.models.base import Model
from acdir_server.networks.models.transformer import Transformer

# Up to this size, reading the weights takes most of a pass, and the pass is captured as two graphs.
MOST_GUESSED_TOKENS = 128
# The first graph's share of the layers, which takes about as long as the host's work between two passes.
_FIRST_PART = 1 / 3


class ForwardGraphs:
    """Every pass reads its inputs from two buffers at fixed addresses: the page table, and all the rest.

    A model with a drafter or adapter slots has a third for the tokens' modes, and a second set of graphs that read it.
    So a pass that uses no adapter does not pay for any.
    """

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, max_tokens: int, max_pages: int) -> None:
        self.replayed = False  # Whether the last pass came from a graph.
        self._model = model
        self._sizes: list[int] = []
        self._graphs: dict[tuple[int, bool], list[torch.cuda.CUDAGraph]] = {}  # By size, and whether they read modes.
        self._remaining: list[torch.cuda.CUDAGraph] = []
        self.outputs: list[Tensor] = []  # Where every graph leaves its states.
        on_gpu = device.type == "cuda"
        # Four fields for each token, and at worst a tile of four numbers.
        self._host = torch.zeros(8 * max_tokens + 64, dtype=torch.int32, pin_memory=on_gpu)
        self._host_pages = torch.zeros(max_pages, dtype=torch.int32, pin_memory=on_gpu)
        self._inputs, self.page_table = self._host.to(device), self._host_pages.to(device)
        self._canvases = (
            CanvasInputs(model.card, device, dtype, max_tokens, max_pages) if model.card.canvas_length else None
        )
        self._switches_adapters = bool(self._canvases) or (isinstance(model, Transformer) and model.switches_adapters)
        if self._switches_adapters:
            self._host_modes = torch.zeros(max_tokens + 4, dtype=torch.int32, pin_memory=on_gpu)
            self._modes = self._host_modes.to(device)
        self._sent = torch.cuda.Event() if on_gpu else None

    def capture(self, sizes: list[int]) -> None:
        """Capture a graph for each size. They share their memory and their outputs, so the largest goes first."""
        if self._canvases:
            self._canvases.prepare_capture(max(sizes))
        pool = torch.cuda.graph_pool_handle()
        with on_capture_stream(self._inputs.device):
            for size in sorted(sizes, reverse=True):
                for with_modes in [True] * self._switches_adapters + [False] * (not self._canvases):
                    # The buffer is all zeros: valid ids, positions and slots, and no tile.
                    batch = self._batch(size, [], with_modes)
                    self._graphs[size, with_modes], _ = capture(partial(self._forward_into_outputs, batch), pool)
        self._sizes = sorted(sizes)

    def forward(self, builder: BatchBuilder, edit_ids: Callable[[Tensor], None] = lambda ids: None) -> Sequence[Tensor]:
        """Return the states, which may have more rows than the pass has tokens. `edit_ids` gets the device's ids."""
        states = self.begin(builder, edit_ids)
        self.resume()
        return states

    def can_guess(self, tokens: int) -> bool:
        """Return whether a pass of this size costs little if it is begun and never resumed."""
        return tokens <= max(MOST_GUESSED_TOKENS, self._model.card.canvas_length) and isinstance(
            self._model, Transformer
        )

    def begin(self, builder: BatchBuilder, edit_ids: Callable[[Tensor], None]) -> Sequence[Tensor]:
        """As `forward`, but the states are complete only after `resume`."""
        fitting = bisect_left(self._sizes, builder.tokens)
        self.replayed = fitting < len(self._sizes)
        # Without a graph, a multiple of 4 keeps every input aligned as it was when the kernels compiled.
        size = self._sizes[fitting] if self.replayed else builder.tokens + -builder.tokens % 4
        with_modes = self._switches_adapters and self._needs_modes(builder)
        self._send(builder, size, with_modes)
        edit_ids(self._inputs[: builder.tokens])
        self._remaining = []
        if not self.replayed:
            return self._model.forward(self._batch(size, builder.spans, with_modes, builder.tokens))
        first, *self._remaining = self._graphs[size, with_modes]
        first.replay()
        return self.outputs

    def resume(self) -> None:
        while self._remaining:
            self._remaining.pop(0).replay()

    def _needs_modes(self, builder: BatchBuilder) -> bool:
        """On a GPU without graphs, every pass gets them, so that the warm-up compiles the adapters' kernels."""
        always = bool(self._canvases) or (self._sent is not None and not self._sizes)
        return always or any(builder.adapter_slots) or any(segment.mode for segment in builder.segments)

    def _forward_into_outputs(self, batch: ForwardBatch, end_part: Callable[[], None]) -> None:
        model = self._model
        if isinstance(model, Transformer) and self.can_guess(len(batch.ids)):
            with model.stages[0].calling_before(int(model.config.n_layers * _FIRST_PART), end_part):
                states = model.forward(batch)
        else:
            states = model.forward(batch)
        self.outputs = self.outputs or [torch.empty_like(state) for state in states]
        for output, state in zip(self.outputs, states, strict=True):
            output[: len(state)].copy_(state)

    def _send(self, builder: BatchBuilder, size: int, with_modes: bool) -> None:
        if self._sent and not self._sent.query():
            self._sent.synchronize()  # The last pass's inputs must have left the host.
        used = builder.write(self._host.numpy(), self._host_pages.numpy(), size, self._model.card.block_causal)
        if with_modes:
            builder.write_modes(self._host_modes.numpy()[:size], bool(self._canvases))
        if self._canvases:
            self._canvases.send(builder, size)
        if self._sent:
            if with_modes:
                self._modes[:size].copy_(self._host_modes[:size], non_blocking=True)
            pages = len(builder.page_table)
            self._inputs[:used].copy_(self._host[:used], non_blocking=True)
            self.page_table[:pages].copy_(self._host_pages[:pages], non_blocking=True)
            self._sent.record()

    def _batch(self, size: int, spans: list[Span], with_modes: bool, tokens: int | None = None) -> ForwardBatch:
        fields, tiles = self._inputs.tensor_split([(4 if self._model.card.block_causal else 3) * size])
        ids, positions, slots, *key_limits = fields.view(-1, size)[:, :tokens]
        layout = AttentionLayout(spans, tiles, self.page_table, *key_limits)
        batch = ForwardBatch(ids, positions, slots, layout, modes=self._modes[: len(ids)] if with_modes else None)
        return self._canvases.add_to(batch, size) if self._canvases else batch
