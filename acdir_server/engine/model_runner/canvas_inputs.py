"""The further inputs of a model that denoises canvases: each token's mode, self-conditioning, and sliding windows."""

from dataclasses import replace

import numpy as np
import torch

from acdir_server.engine.model_runner.batch_builder import BatchBuilder
from acdir_server.engine.model_runner.upload import upload
from acdir_server.networks.card import PAGE_SIZE, ActorCard, pages_for
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch, Span, tile_table


def with_canvas_inputs(batch: ForwardBatch, builder: BatchBuilder, card: ActorCard, dtype: torch.dtype) -> ForwardBatch:
    device, counts = batch.ids.device, [span.rows for span in builder.spans]
    modes = np.repeat([segment.denoising for segment in builder.segments], counts)
    conditioning = torch.zeros(builder.tokens, card.width, dtype=dtype, device=device)
    for segment, span in zip(builder.segments, builder.spans, strict=True):
        if segment.conditioning is not None:
            conditioning[span.first_row : span.first_row + span.rows] = segment.conditioning
    windowed = _windowed(batch, builder, card.sliding_window) if card.sliding_window else None
    return replace(batch, windowed=windowed, denoising=upload(device, modes=modes)["modes"], conditioning=conditioning)


def _windowed(batch: ForwardBatch, builder: BatchBuilder, window: int) -> ForwardBatch:
    """Return the batch of the sliding layers. A span's keys count from the first page that its window reaches.

    A token sees its own block, which is itself or its canvas, and the `window - 1` tokens before that.
    """
    spans, page_table, columns = list[Span](), list[int](), []
    for segment, span, held in zip(builder.segments, builder.spans, builder.window_pages, strict=True):
        first = max(segment.start - window + 1, 0) // PAGE_SIZE
        pages = [(span.pages if held is None else held)[index] for index in range(first, pages_for(segment.seen))]
        spans.append(Span(span.first_row, span.rows, len(page_table), segment.seen - first * PAGE_SIZE, pages))
        page_table += pages
        rows = np.arange(span.rows)
        places = segment.start - first * PAGE_SIZE + rows
        block_starts = places - rows % segment.block_length
        slots = np.array(pages)[places // PAGE_SIZE] + places % PAGE_SIZE
        columns.append((slots, block_starts + segment.block_length, np.maximum(block_starts - window + 1, 0)))
    slots, limits, starts = np.concatenate(columns, axis=1).astype(np.int32)
    tiles, table = np.array(tile_table(spans), np.int32), np.array(page_table, np.int32)
    given = upload(batch.ids.device, slots=slots, tiles=tiles, table=table, limits=limits, starts=starts)
    layout = AttentionLayout(spans, given["tiles"], given["table"], given["limits"], given["starts"])
    return ForwardBatch(batch.ids, batch.positions, given["slots"], layout)
