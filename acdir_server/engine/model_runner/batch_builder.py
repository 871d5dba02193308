"""Laying the views of a pass end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from acdir_server.decoding.algorithms.base import Work
from acdir_server.decoding.cache import View
from acdir_server.decoding.drafts import Guess
from acdir_server.decoding.rows import LogitRows
from acdir_server.networks.forward_batch import Span, tile_table


@dataclass
class Packing:
    """A span for each view, sequence by sequence."""

    spans: list[Span] = field(default_factory=list)
    tokens: int = 0
    _ids: list[np.ndarray] = field(default_factory=list)
    _shifts: list[int] = field(default_factory=list)  # For each view: from a row to its position, and to its slot.
    _views: list[View] = field(default_factory=list)
    _first_views: list[int] = field(default_factory=list)  # Of each sequence.
    _distances: dict[int, int] = field(default_factory=dict)  # For each view of a guess: to its original's slots.

    @classmethod
    def of(cls, sequences: Sequence[Work], first_slots: list[int], guesses: Sequence[Guess] = ()) -> "Packing":
        """`first_slots` says where the cache of each sequence starts, if it has one, and then that of each guess."""
        packing = cls.of_views([each.views for each in sequences] + [each.views for each in guesses], first_slots)
        for index, guess in enumerate(guesses, len(sequences)):
            first = packing._first_views[index]
            distance = first_slots[sequences.index(guess.original)] - first_slots[index]
            packing._distances |= dict.fromkeys(range(first, first + len(guess.views)), distance)
        return packing

    @classmethod
    def of_views(cls, views_by_sequence: Sequence[list[View]], first_slots: list[int]) -> "Packing":
        packing, row = cls(), 0
        for views, cache_slot in zip(views_by_sequence, first_slots, strict=True):
            packing._first_views.append(len(packing._views))
            packing._views += views
            for start, stop, seen, tokens, cache_offset, *_ in views:
                first_slot = row if cache_offset is None else cache_slot + cache_offset
                packing.spans.append(Span(row, stop - start, first_slot, seen))
                packing._ids.append(tokens[start:stop])
                packing._shifts += (start - row, first_slot + start - row)
                row += stop - start
        packing.tokens = row
        return packing

    def only(self, sequences: list[int]) -> "Packing":
        """The same tokens, in which `locate` finds the rows of these sequences."""
        return replace(self, _first_views=[self._first_views[index] for index in sequences])

    def rows_of(self, rows: LogitRows) -> np.ndarray:
        """Where the tokens at these positions of the sequences' first views lie."""
        offsets = np.array([sequence.offset for sequence in rows.sequences])
        return rows.position + (offsets - np.array(self._shifts[::2])[self._first_views])[rows.owner]

    @property
    def block_causal(self) -> bool:
        return self._views[0].block_length > 0

    def write(self, out: np.ndarray, size: int) -> int:
        """Write ids, positions, slots and any key limits, each padded to `size`, then the tiles. Returns the length."""
        fields = 4 if self.block_causal else 3
        table, counts = out[: fields * size].reshape(fields, size), [span.rows for span in self.spans]
        table[:, self.tokens :] = 0
        table[2] = np.arange(size)  # Padding keeps the scratch slots of its own rows.
        ids, positions, slots = table[:3, : self.tokens]
        np.concatenate(self._ids, out=ids)
        shifts = np.repeat(np.array(self._shifts, np.int32).reshape(-1, 2).T, counts, axis=1)
        np.add(slots, shifts[0], out=positions)
        slots += shifts[1]
        for view, span in zip(self._views, self.spans, strict=True):
            if view.unstored:
                slots[span.first_row : span.first_row + view.unstored] = span.first_row + np.arange(view.unstored)
        if self.block_causal:
            table[3, : self.tokens] = _block_stops(positions, np.repeat([v.block_length for v in self._views], counts))
        tiles = tile_table(self.spans)
        out[fields * size : fields * size + len(tiles)] = tiles
        return fields * size + len(tiles)

    def write_originals(self, out: np.ndarray) -> None:
        """`Layout.originals`."""
        out.fill(0)
        for index, distance in self._distances.items():
            span, view = self.spans[index], self._views[index]
            out[span.first_row : span.first_row + span.rows] = distance, view.start, view.stop

    def locate(self, rows: LogitRows, logit_shift: int) -> tuple[np.ndarray, list[Span], np.ndarray | None]:
        """Where the rows lie among the packed tokens, their own spans, and any key limits.

        The rows of views that have a twin come again after all others, from that twin.
        """
        views = np.array(self._first_views)[rows.owner] + rows.view
        offsets = np.array([sequence.offset for sequence in rows.sequences])[rows.owner]
        positions = np.maximum(offsets + rows.position - logit_shift, 0)
        if any(sequence.copies > 1 for sequence in rows.sequences):
            twins = np.full(len(self._views), -1)
            for first, sequence in zip(self._first_views, rows.sequences, strict=True):
                for index, view in enumerate(sequence.views):
                    if view.twin_of is not None:
                        twins[first + view.twin_of] = first + index
            guided = twins[views] >= 0
            views, positions = np.append(views, twins[views[guided]]), np.append(positions, positions[guided])
        picked = positions - np.array(self._shifts[::2])[views]
        firsts = np.flatnonzero(np.diff(views, prepend=-1))
        runs = zip(views[firsts].tolist(), firsts.tolist(), np.diff(firsts, append=len(views)).tolist(), strict=True)
        spans = [Span(first, count, *self.spans[view][2:]) for view, first, count in runs]
        if not self.block_causal:
            return picked, spans, None
        block_lengths = np.array([view.block_length for view in self._views])[views]
        return picked, spans, _block_stops(positions, block_lengths).astype(np.int32)


def _block_stops(positions: np.ndarray, block_lengths: np.ndarray) -> np.ndarray:
    return (positions // block_lengths + 1) * block_lengths
