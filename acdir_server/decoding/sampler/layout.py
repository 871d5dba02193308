"""Turns a sampler's queries into the segments and logit rows of one pass.

A segment attends to one run of adjacent rows, and keys are rotated before they are stored, so their order is free. A
`Shadow` uses that in place of an attention mask. Its rows are:

    the block | the rest of the sequence | the extra masks | the block again

The sequence and the repeated block attend to the first two parts. Extra mask j attends from the block's token j + 1 to
the repeated block's token j - 1, which is every key once, except token j's.

Under a logit shift, the token before a mask predicts it. So those tokens follow once more, each with its mask's keys.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from acdir_server.decoding.algorithms.base import DecodingContext
from acdir_server.decoding.cache import Segment
from acdir_server.decoding.canvas import Canvas
from acdir_server.decoding.sampler.queries import Predict, Query, Shadow, indices
from acdir_server.networks.card import pages_for


class PassLayout(NamedTuple):
    segments: list[Segment]
    asked: np.ndarray  # As in `LogitsRequest`. A pass needs a row, so there is a spare one if no query has any.
    rows_of_queries: list[np.ndarray]  # Indices into `asked`.
    cost: int  # Tokens, logit rows or page table entries, whichever are the most. Memory bounds all three alike.


def lay_out(queries: Sequence[Query], canvas: Canvas, offset: int, context: DecodingContext) -> PassLayout:
    """Raises a built-in exception for a bad query."""
    if not all(isinstance(query, Query) for query in queries):
        raise TypeError("a sampler must yield a Predict, a Shadow, or a list of those")
    sequence, shift = canvas.sequence.copy(), context.card.logit_shift
    blocks = [_block(query, len(canvas), context) for query in queries if isinstance(query, Shadow)]
    if len(blocks) > 1:
        raise ValueError("a pass can have only one Shadow")
    segments, block_start = [], offset + blocks[0].start if blocks else 0
    if blocks:
        segments = _shadow_segments(sequence, block_start, len(blocks[0]), shift, context.special.mask)
        first_predicting = len(segments) - len(blocks[0]) if shift else 1 + (block_start > 0)
    elif not queries or any(isinstance(query, Predict) and query.tokens is None for query in queries):
        segments = [Segment(0, len(sequence), len(sequence), sequence)]
    parts = []
    for query in queries:
        if isinstance(query, Shadow):
            positions = np.asarray(query.block)
            parts.append((first_predicting + np.arange(len(positions)), positions, canvas.tokens[positions]))
            continue
        positions, tokens = indices(query.positions, len(canvas), "positions"), canvas.tokens
        if query.tokens is None:
            owners = (np.maximum(offset + positions - shift, 0) < block_start).astype(int)
        else:
            tokens, other = indices(query.tokens, context.card.vocab_size, "tokens"), sequence.copy()
            if len(tokens) != len(canvas):
                raise ValueError(f"tokens has {len(tokens)} ids, and the canvas has {len(canvas)}")
            other[offset : offset + len(canvas)] = tokens
            owners = np.full_like(positions, len(segments))
            segments.append(Segment(0, len(other), len(other), other))
        scored = tokens[positions] if query.scored is None else indices(query.scored, context.card.vocab_size, "scored")
        parts.append((owners, positions, np.broadcast_to(scored, positions.shape)))
    return _sorted_by_segment(segments, [np.stack(part, axis=1) for part in parts], len(canvas), context)


def _block(shadow: Shadow, length: int, context: DecodingContext) -> range:
    if not context.card.supports_cache:
        raise ValueError(f"a {context.card.architecture} actor has its own attention, and cannot compute a Shadow")
    block = shadow.block
    if not (isinstance(block, range) and block.step == 1 and 0 <= block.start < block.stop <= length):
        raise ValueError(f"a Shadow needs a range of adjacent positions within the canvas of {length}")
    return block


def _shadow_segments(sequence: np.ndarray, start: int, size: int, shift: int, mask_id: int) -> list[Segment]:
    """Return the rows that the module's docstring describes, for the block of `size` tokens from `start`."""
    length, masks = len(sequence), np.full_like(sequence, mask_id)

    def blind_rows(tokens: np.ndarray, back: int) -> list[tuple[range, np.ndarray, int, int]]:
        positions = (max(start + index - back, 0) for index in range(size))
        return [(range(at, at + 1), tokens, index + 1, length + size - 1) for index, at in enumerate(positions)]

    runs = [  # Positions, tokens, and the first row and number of the keys.
        (range(start, length), sequence, 0, length),
        (range(start), sequence, 0, length),
        *blind_rows(masks, 0),
        (range(start, start + size - 1), sequence, 0, length),
        *(blind_rows(sequence, shift) if shift else ()),
    ]
    segments, row = [], 0
    for positions, tokens, first_key, keys in runs:
        if positions:
            segment = Segment(positions.start, positions.stop, keys, tokens, unstored=len(positions))
            segments.append(segment._replace(key_shift=first_key - row + positions.start))
            row += len(positions)
    return segments


def _sorted_by_segment(
    segments: list[Segment], parts: list[np.ndarray], length: int, context: DecodingContext
) -> PassLayout:
    counts = [len(part) for part in parts]
    asked = np.concatenate(parts) if any(counts) else np.array([(0, length - 1, 0)])
    order = np.argsort(asked[:, 0], kind="stable")
    tokens = sum(segment.stop - segment.start for segment in segments)
    cost = max(tokens, len(asked), sum(pages_for(segment.seen) for segment in segments))
    if cost > (most := 2 * context.sequence_tokens):
        raise ValueError(f"the pass needs room for {cost} tokens, and twice --max_model_len is {most}")
    return PassLayout(segments, asked[order], np.split(np.argsort(order), np.cumsum(counts))[:-1], cost)
