"""The further inputs of a model that denoises canvases: self-conditioning, and sliding windows."""

from dataclasses import replace

import numpy as np
import torch

from acdir_server.engine.model_runner.batch_builder import BatchBuilder
from acdir_server.networks.card import PAGE_SIZE, ActorCard, pages_for
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch, Span, tile_table

_FIELDS = 3  # Each token's slot, key limit and first key.


class CanvasInputs:
    """Input buffers at fixed addresses, for CUDA graphs. `ForwardGraphs` waits for one upload before the next."""

    def __init__(
        self, card: ActorCard, device: torch.device, dtype: torch.dtype, max_tokens: int, max_pages: int
    ) -> None:
        self._window, self._spans = card.sliding_window, list[Span]()
        self._conditioning = torch.zeros(0, card.width, dtype=dtype, device=device)
        self._captured_conditioning = self._conditioning
        sizes = (_FIELDS + 4) * max_tokens + 64, max_pages
        self._host, self._host_pages = (
            torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda") for size in sizes
        )
        self._inputs, self._pages = self._host.to(device), self._host_pages.to(device)

    def prepare_capture(self, max_tokens: int) -> None:
        self._conditioning = self._conditioning.new_zeros(max_tokens, self._conditioning.shape[1])
        self._captured_conditioning = self._conditioning

    def send(self, builder: BatchBuilder, size: int) -> None:
        self._conditioning = self._captured_conditioning
        if size > len(self._conditioning):
            self._conditioning = self._conditioning.new_empty(size, self._conditioning.shape[1])
        if size > builder.tokens or any(segment.conditioning is None for segment in builder.segments):
            self._conditioning[:size].zero_()
        for segment, span in zip(builder.segments, builder.spans, strict=True):
            if segment.conditioning is not None:
                self._conditioning[span.first_row : span.first_row + span.rows] = segment.conditioning
        if self._window:
            used, pages = self._write_windows(builder, size)
            self._inputs[:used].copy_(self._host[:used], non_blocking=True)
            self._pages[:pages].copy_(self._host_pages[:pages], non_blocking=True)

    def add_to(self, batch: ForwardBatch, size: int) -> ForwardBatch:
        tokens, windowed = len(batch.ids), None
        if self._window:
            fields, tiles = self._inputs.tensor_split([_FIELDS * size])
            slots, *bounds = fields.view(_FIELDS, size)[:, :tokens]
            layout = AttentionLayout(self._spans if batch.layout.spans else [], tiles, self._pages, *bounds)
            windowed = ForwardBatch(batch.ids, batch.positions, slots, layout)
        return replace(batch, windowed=windowed, conditioning=self._conditioning[:tokens])

    def _write_windows(self, builder: BatchBuilder, size: int) -> tuple[int, int]:
        """Write the inputs of the sliding layers, and return how much of each buffer they use.

        A span's keys count from the first page that its window reaches. A token sees its own block, which is itself or
        its canvas, and the `window - 1` tokens before that.
        """
        out, window, page_table = self._host.numpy(), self._window, list[int]()
        fields, self._spans = out[: _FIELDS * size].reshape(_FIELDS, size), []
        fields[0], fields[1:] = np.arange(size), 0  # Padding keeps the scratch slots of its own rows.
        for segment, span, held in zip(builder.segments, builder.spans, builder.window_pages, strict=True):
            first = max(segment.start - window + 1, 0) // PAGE_SIZE
            pages = [(span.pages if held is None else held)[index] for index in range(first, pages_for(segment.seen))]
            self._spans.append(
                Span(span.first_row, span.rows, len(page_table), segment.seen - first * PAGE_SIZE, pages)
            )
            page_table += pages
            rows = np.arange(span.rows)
            places = segment.start - first * PAGE_SIZE + rows
            block_starts = places - rows % segment.block_length
            slots = np.array(pages)[places // PAGE_SIZE] + places % PAGE_SIZE
            own = slots, block_starts + segment.block_length, np.maximum(block_starts - window + 1, 0)
            fields[:, span.first_row : span.first_row + span.rows] = own
        tiles = tile_table(self._spans)
        out[fields.size : fields.size + len(tiles)] = tiles
        self._host_pages.numpy()[: len(page_table)] = page_table
        return fields.size + len(tiles), len(page_table)
