"""Unmerged LoRA adapters that each token switches on or off by its mode, a small number.

A mode's lowest bit is the token's phase: 1 in a draft or a denoised canvas. The other bits are the slot of its
request's adapter, or 0 for none. All adapters of a layer are stacked along the rank, so any mix takes two products.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .linear import Scaled
from .lora import LoraUpdate

RANK_STEP = 16  # Ranks are padded with zeros to a multiple of this, the shortest sum of a tensor core.
SPLIT_WIDTH = 512  # The fused kernels sum `A x` in pieces of this many inputs, side by side.


class Selector(NamedTuple):
    """Selects the tokens for which `mode & mask == value`."""

    mask: int
    value: int

    @classmethod
    def of(cls, slot: int | None = None, phase: int | None = None) -> "Selector":
        """None matches every slot, or both phases."""
        return cls((0 if slot is None else -2) + (phase is not None), 2 * (slot or 0) + (phase or 0))


_NO_TOKEN = Selector(0, 1)


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_STEP


class LoraByMode(nn.Module):
    """One layer's adapters. A fused layer, such as QKV, has several parts, each with its own A."""

    down: Tensor  # [parts, ranks, inputs]
    up: Tensor  # [outputs, ranks]
    selectors: Tensor  # [ranks, 2]: the `Selector` of each rank.
    row_scales: Tensor | None  # [phases, outputs], for DoRA.

    def __init__(self, part_rows: Sequence[range], inputs: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.part_rows, self._banks = list(part_rows), dict[Selector, range]()
        self.register_buffer("down", torch.zeros(len(part_rows), 0, inputs, device=device, dtype=dtype))
        self.register_buffer("up", self.down.new_zeros(part_rows[-1].stop, 0))
        self.register_buffer("selectors", self.down.new_zeros(0, 2, dtype=torch.int32))
        self.register_buffer("row_scales", None)

    @property
    def rank_step(self) -> int:
        """Each adapter's ranks begin at a multiple of this."""
        return math.gcd(*map(len, self._banks.values()))

    def reserve(self, selector: Selector, rank: int) -> None:
        """Add room for an adapter. The tensors move, so call this before any graph is captured."""
        first, rank = len(self.selectors), padded_rank(rank)
        self._banks[selector] = range(first, first + rank)
        self.down, self.up = functional.pad(self.down, (0, 0, 0, rank)), functional.pad(self.up, (0, rank))
        self.selectors = functional.pad(self.selectors, (0, 0, 0, rank))
        self.write(selector, {})

    def add(self, selector: Selector, updates: Mapping[int, LoraUpdate]) -> None:
        self.reserve(selector, max(len(update.down) for update in updates.values()))
        self.write(selector, updates)

    @torch.no_grad()
    def write(self, selector: Selector, updates: Mapping[int, LoraUpdate]) -> None:
        """Replace a reserved adapter in place. `updates` is keyed by the first output row of each adapted part."""
        bank = self._banks[selector]
        ranks = slice(bank.start, bank.stop)
        down, up = self.down[:, ranks].zero_(), self.up[:, ranks].zero_()
        used = max((len(update.down) for update in updates.values()), default=0)
        self.selectors[ranks] = torch.tensor([selector] * used + [_NO_TOKEN] * (len(bank) - used))
        for part, rows in enumerate(self.part_rows):
            if update := updates.get(rows.start):
                down[part, : len(update.down)] = update.down
                up[rows.start : rows.stop, : len(update.down)] = update.up
                if update.row_scales is not None:
                    if self.row_scales is None:
                        self.row_scales = up.new_ones(2, len(up))
                    self.row_scales[selector.value, rows.start : rows.stop] = update.row_scales

    def forward(self, inputs: Any, outputs: Tensor, modes: Tensor) -> Tensor:
        """Return the base layer's `outputs` with each row's update, computed in this module's dtype."""
        rows = inputs.values.float() * inputs.scales if isinstance(inputs, Scaled) else inputs
        narrow = functional.linear(rows.to(self.down.dtype), self.down.flatten(0, 1)).unflatten(1, self.down.shape[:2])
        masks, values = self.selectors.unbind(1)
        narrow = narrow.masked_fill((modes[:, None, None] & masks) != values, 0)
        ups = self.up.split([len(each) for each in self.part_rows])
        adapted = outputs + torch.cat(list(map(functional.linear, narrow.unbind(1), ups)), dim=1)
        return (adapted if self.row_scales is None else adapted * self.row_scales[modes.long() & 1]).to(outputs.dtype)
