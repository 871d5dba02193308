"""Laying the sequences of a pass end to end."""

from dataclasses import dataclass, field

import numpy as np

from acdir_server.decoding.sequence import Sequence
from acdir_server.networks.actor import Span, tile_table


@dataclass
class Packing:
    """First comes a span for each sequence, then one more for each that uses guidance, with its prompt masked."""

    spans: list[Span] = field(default_factory=list)
    tokens: int = 0
    _ids: list[np.ndarray] = field(default_factory=list)
    _shifts: list[tuple[int, int]] = field(default_factory=list)  # From a row to its position, and to its slot.

    @classmethod
    def of(cls, sequences: list[Sequence], first_slots: list[int]) -> "Packing":
        """`first_slots` says where each sequence's cache starts, if it has one."""
        packing = cls()
        for sequence, first_slot in zip(sequences, first_slots, strict=True):
            packing._add(sequence, sequence.tokens, first_slot)
        for sequence, first_slot in zip(sequences, first_slots, strict=True):
            if sequence.copies > 1:
                packing._add(sequence, sequence.without_prompt(), first_slot + len(sequence.tokens))
        return packing

    def _add(self, sequence: Sequence, tokens: np.ndarray, cache_slot: int) -> None:
        start, stop, seen = sequence.feed
        first_slot = cache_slot if sequence.cache_slots else self.tokens
        self.spans.append(Span(self.tokens, stop - start, first_slot, seen))
        self._ids.append(tokens[start:stop])
        self._shifts.append((start - self.tokens, first_slot + start - self.tokens))
        self.tokens += stop - start

    def write(self, out: np.ndarray, size: int) -> int:
        """Write ids, positions and slots, each padded to `size`, and then the tile table. Returns the length."""
        ids, positions, slots = out[: 3 * size].reshape(3, size)
        np.concatenate(self._ids, out=ids[: self.tokens])
        ids[self.tokens :] = positions[self.tokens :] = 0
        slots[:] = np.arange(size)  # Padding keeps the scratch slots of its own rows.
        shifts = np.repeat(np.array(self._shifts, np.int32).T, [span.rows for span in self.spans], axis=1)
        np.add(slots[: self.tokens], shifts[0], out=positions[: self.tokens])
        slots[: self.tokens] += shifts[1]
        tiles = tile_table(self.spans)
        out[3 * size : 3 * size + len(tiles)] = tiles
        return 3 * size + len(tiles)
