"""The inputs of a model's forward pass: the segments of many requests, packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

TILE_ROWS = 64


class Span(NamedTuple):
    """One sequence of a pass: its rows among the packed tokens, and the slots of the keys that they attend to."""

    first_row: int
    rows: int
    first_slot: int
    slots: int


def tile_table(spans: Sequence[Span]) -> list[int]:
    """The spans cut into tiles of at most `TILE_ROWS` rows. Four numbers each; the first four hold the count."""
    table = [0, 0, 0, 0]
    for first_row, rows, first_slot, slots in spans:
        for offset in range(0, rows, TILE_ROWS):
            table += (first_row + offset, min(TILE_ROWS, rows - offset), first_slot, slots)
    table[0] = len(table) // 4 - 1
    return table


@dataclass(frozen=True)
class AttentionLayout:
    """Who attends to what. Captured kernels read `tiles`, the `tile_table` on the device; others read `spans`.

    `key_limits` is int32, with an entry for each row: the row attends only to its span's keys below that index, which
    must be at least 1. It makes attention block-causal. Without it, a row attends to all keys of its span.

    `originals` is a hint, which changes no result: [rows, 3] in int32, and the same for all rows of a span. A row of
    `distance, start, stop` says that the span's cache, but for its keys from `start` to `stop`, is a copy of the one
    `distance` slots further on, which this pass reads too. Reading that one for both saves bandwidth.
    """

    spans: Sequence[Span]
    tiles: Tensor
    key_limits: Tensor | None = None
    originals: Tensor | None = None

    @classmethod
    def empty(cls, device: torch.device) -> "AttentionLayout":
        return cls([], torch.empty(0, device=device))

    def to(self, device: torch.device) -> "AttentionLayout":
        optional = (None if each is None else each.to(device) for each in (self.key_limits, self.originals))
        return AttentionLayout(self.spans, self.tiles.to(device), *optional)


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of one pass, all [tokens]. Rows outside every span are padding, and nothing attends to them.

    A slot says where a token's keys and values go. The first slots are scratch, which lasts for one pass: a token that
    needs no cache takes the slot of its row. The rest are the cache, where they stay until they are written again.
    """

    ids: Tensor
    positions: Tensor
    slots: Tensor
    layout: AttentionLayout

    def to(self, device: torch.device) -> "ForwardBatch":
        ids, positions, slots = (each.to(device) for each in (self.ids, self.positions, self.slots))
        return ForwardBatch(ids, positions, slots, self.layout.to(device))


def single_sequence(ids: Tensor, block_length: int = 0) -> ForwardBatch:
    """Return the batch of one sequence in scratch slots. Above 0, `block_length` makes its attention block-causal."""
    rows, spans = torch.arange(len(ids), dtype=torch.int32, device=ids.device), [Span(0, len(ids), 0, len(ids))]
    key_limits = (rows // block_length + 1) * block_length if block_length else None
    return ForwardBatch(ids.int(), rows, rows, AttentionLayout(spans, rows.new_tensor(tile_table(spans)), key_limits))
