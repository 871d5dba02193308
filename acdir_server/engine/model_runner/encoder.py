"""Running `Model.forward` on a packed pass: from a CUDA graph where one fits, else operation by operation."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from acdir_server.engine.model_runner.batch_builder import BatchBuilder
from acdir_server.engine.model_runner.cuda_graphs import capture
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch, Span
from acdir_server.networks.models.base import Model


class Encoder:
    """Every pass reads its inputs from one buffer on the device, which one copy fills."""

    def __init__(self, actor: Model, device: torch.device, max_tokens: int) -> None:
        self.replayed = False  # Whether the last pass came from a graph.
        self._actor = actor
        self._sizes: list[int] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.outputs: list[Tensor] = []  # Where every graph leaves its states.
        self._fields = 4 if actor.card.block_causal else 3  # Ids, positions, slots and key limits.
        # The originals, the fields, and at worst a tile for each token.
        self._host = torch.zeros(11 * max_tokens + 64, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._inputs = self._host.to(device)
        self._sent = torch.cuda.Event() if device.type == "cuda" else None

    def capture(self, sizes: list[int]) -> None:
        """Capture a graph for each size. They share their memory and their outputs, so the largest goes first."""
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in sorted(sizes, reverse=True):
                batch = self._batch(size, [])  # The buffer is all zeros: valid ids, positions and slots, and no tile.
                self._graphs[size], _ = capture(partial(self._encode_into_outputs, batch), pool)
        stream.synchronize()
        self._sizes = sorted(sizes)

    def encode(self, builder: BatchBuilder, edit_ids: Callable[[Tensor], None] = lambda ids: None) -> Sequence[Tensor]:
        """The states, which may have more rows than the pass has tokens. `edit_ids` gets the ids on the device."""
        fitting = bisect_left(self._sizes, builder.tokens)
        self.replayed = fitting < len(self._sizes)
        if self.replayed:
            size = self._sizes[fitting]
            self._send(builder, size)
            edit_ids(self._inputs[3 * size :])
            self._graphs[size].replay()
            return self.outputs
        size = builder.tokens + -builder.tokens % 4  # Keeps every input aligned as it was when the kernels compiled.
        self._send(builder, size)
        edit_ids(self._inputs[3 * size :])
        return self._actor.forward(self._batch(size, builder.spans, builder.tokens))

    def _encode_into_outputs(self, batch: ForwardBatch) -> None:
        states = self._actor.forward(batch)
        self.outputs = self.outputs or [torch.empty_like(state) for state in states]
        for output, state in zip(self.outputs, states, strict=True):
            output[: len(state)].copy_(state)

    def _send(self, builder: BatchBuilder, size: int) -> None:
        if self._sent and not self._sent.query():
            self._sent.synchronize()  # The last pass's inputs must have left the host.
        host = self._host.numpy()
        builder.write_originals(host[: 3 * size].reshape(size, 3))
        used = 3 * size + builder.write(host[3 * size :], size)
        if self._sent:
            self._inputs[:used].copy_(self._host[:used], non_blocking=True)
            self._sent.record()

    def _batch(self, size: int, spans: list[Span], tokens: int | None = None) -> ForwardBatch:
        originals, fields, tiles = self._inputs.tensor_split([3 * size, (3 + self._fields) * size])
        ids, positions, slots, *key_limits = fields.view(-1, size)[:, :tokens]
        layout = AttentionLayout(spans, tiles, key_limits[0] if key_limits else None, originals.view(size, 3)[:tokens])
        return ForwardBatch(ids, positions, slots, layout)
