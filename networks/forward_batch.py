"""The actor interface: packed tokens in; hidden states, and logits for the rows asked for, out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .card import ActorCard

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


class Reading(NamedTuple):
    features: Tensor  # [rows, width]; `logits` is affine in them, so guidance can mix features instead of logits.
    hidden: Tensor | None  # [rows, len(card.hidden_layers), width]


class Actor(Protocol):
    card: ActorCard
    capturable: bool  # Whether `encode`, `read` and `logits` can be replayed as CUDA graphs.
    cache_bytes_per_token: int
    work_bytes_per_token: int  # An upper estimate of what a pass allocates.

    def reserve(self, scratch_slots: int, cache_slots: int) -> None:
        """Allocate the slots. Called once, before any pass."""

    def copy_cache(self, source: int, target: int, length: int) -> None:
        """Copy the keys and values of `length` cache slots, between passes. The ranges may overlap."""

    def encode(self, batch: ForwardBatch) -> tuple[Tensor, ...]:
        """The work that every token needs. Each tensor returned has one row for each token."""

    def read(self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool) -> Reading:
        """The rest, for some rows of what `encode` has just returned. The layout's spans count those rows only."""

    def logits(self, features: Tensor) -> Tensor: ...
