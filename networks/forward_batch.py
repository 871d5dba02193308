"""The inputs of a model's forward pass: the segments of many requests, packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .card import PAGE_SIZE

TILE_ROWS = 64


class Span(NamedTuple):
    """One segment of a pass: its rows among the packed tokens, and the pages of the keys that they attend to."""

    first_row: int
    rows: int
    first_page: int  # Where `pages` starts in the page table.
    keys: int
    pages: list[int]  # The first slot of each page.


def tile_table(spans: Sequence[Span]) -> list[int]:
    """Return the spans in tiles of at most `TILE_ROWS` rows, four numbers each. The first entry is the tile count."""
    table = [0, 0, 0, 0]
    for first_row, rows, first_page, keys, _ in spans:
        for offset in range(0, rows, TILE_ROWS):
            table += (first_row + offset, min(TILE_ROWS, rows - offset), first_page, keys)
    table[0] = len(table) // 4 - 1
    return table


@dataclass(frozen=True)
class AttentionLayout:
    """Which keys each row attends to. Captured kernels read the tensors, all int32; other kernels read `spans`."""

    spans: Sequence[Span]
    tiles: Tensor
    page_table: Tensor
    # Per row, how many leading keys of its span it attends to, at least 1. This sets each row's attention kind.
    # None means that all attention is bidirectional.
    key_limits: Tensor | None = None
    key_starts: Tensor | None = None  # Under a sliding window: per row, the first key that it attends to.

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device, key_limits: Tensor | None = None) -> "AttentionLayout":
        """Build the tensors from spans whose `first_page` values lay their pages end to end."""
        tables = (tile_table(spans), [page for span in spans for page in span.pages])
        tiles, page_table = (torch.tensor(table, dtype=torch.int32, device=device) for table in tables)
        return cls(spans, tiles, page_table, key_limits)

    def to(self, device: torch.device) -> "AttentionLayout":
        if device == self.tiles.device:
            return self
        bounds = (None if each is None else each.to(device) for each in (self.key_limits, self.key_starts))
        return AttentionLayout(self.spans, self.tiles.to(device), self.page_table.to(device), *bounds)

    @cached_property
    def key_slots(self) -> list[Tensor | None]:
        """The slots of each span's keys, or None where its pages are adjacent."""
        offsets, slots = torch.arange(PAGE_SIZE, device=self.tiles.device), list[Tensor | None]()
        for span in self.spans:
            first, count = span.pages[0], len(span.pages)
            if span.pages == list(range(first, first + count * PAGE_SIZE, PAGE_SIZE)):
                slots.append(None)
            else:
                slots.append(
                    (self.page_table.narrow(0, span.first_page, count)[:, None] + offsets).flatten()[: span.keys]
                )
        return slots


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of one pass, all [tokens]. Rows outside every span are padding, and nothing attends to them.

    A slot says where a token's keys and values go. The first slots are scratch, which lasts for one pass: a token that
    needs no cache takes the slot of its row. The other slots are the cache, in pages of `PAGE_SIZE`.
    """

    ids: Tensor
    positions: Tensor
    slots: Tensor
    layout: AttentionLayout
    windowed: "ForwardBatch | None" = None  # The same tokens for sliding layers, whose cache has other pages.
    modes: Tensor | None = None  # Twice the token's adapter slot, plus 1 in a draft or a canvas. None if all are 0.
    # For a model that denoises canvases, which always gets `modes`:
    conditioning: Tensor | None = None  # [tokens, width]; the last step's expected embeddings, or zeros.

    def to(self, device: torch.device) -> "ForwardBatch":
        return replace(self, **{name: value.to(device) for name, value in vars(self).items() if value is not None})

    def piece(self, rows: slice) -> "ForwardBatch":
        """Return the batch for storing the keys and values of these rows."""
        modes = None if self.modes is None else self.modes[rows]
        return replace(self, positions=self.positions[rows], slots=self.slots[rows], modes=modes)


def single_sequence(ids: Tensor, block_length: int = 0) -> ForwardBatch:
    """Return the batch of one sequence in scratch slots. Above 0, `block_length` makes its attention block-causal."""
    rows = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    span = Span(0, len(ids), 0, len(ids), list(range(0, len(ids), PAGE_SIZE)))
    key_limits = (rows // block_length + 1) * block_length if block_length else None
    return ForwardBatch(ids.int(), rows, rows, AttentionLayout.of([span], ids.device, key_limits))
