"""Laying the views of a pass end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from acdir_server.decoding.algorithms.base import DecodingAlgorithm
from acdir_server.decoding.cache import Segment
from acdir_server.decoding.drafts import Draft
from acdir_server.decoding.rows import LogitRows
from acdir_server.networks.forward_batch import Span, tile_table


@dataclass
class BatchBuilder:
    """A span for each view, sequence by sequence."""

    spans: list[Span] = field(default_factory=list)
    tokens: int = 0
    _ids: list[np.ndarray] = field(default_factory=list)
    _shifts: list[int] = field(default_factory=list)  # For each view: from a row to its position, and to its slot.
    _segments: list[Segment] = field(default_factory=list)
    _first_segments: list[int] = field(default_factory=list)  # Of each sequence.
    _distances: dict[int, int] = field(default_factory=dict)  # For each view of a guess: to its original's slots.

    @classmethod
    def of(
        cls, sequences: Sequence[DecodingAlgorithm], first_slots: list[int], drafts: Sequence[Draft] = ()
    ) -> "BatchBuilder":
        """`first_slots` says where the cache of each sequence starts, if it has one, and then that of each guess."""
        builder = cls.of_segments(
            [each.segments for each in sequences] + [each.segments for each in drafts], first_slots
        )
        for index, draft in enumerate(drafts, len(sequences)):
            first = builder._first_segments[index]
            distance = first_slots[sequences.index(draft.original)] - first_slots[index]
            builder._distances |= dict.fromkeys(range(first, first + len(draft.segments)), distance)
        return builder

    @classmethod
    def of_segments(cls, segments_by_sequence: Sequence[list[Segment]], first_slots: list[int]) -> "BatchBuilder":
        builder, row = cls(), 0
        for segments, cache_slot in zip(segments_by_sequence, first_slots, strict=True):
            builder._first_segments.append(len(builder._segments))
            builder._segments += segments
            for start, stop, seen, tokens, cache_offset, *_ in segments:
                first_slot = row if cache_offset is None else cache_slot + cache_offset
                builder.spans.append(Span(row, stop - start, first_slot, seen))
                builder._ids.append(tokens[start:stop])
                builder._shifts += (start - row, first_slot + start - row)
                row += stop - start
        builder.tokens = row
        return builder

    def only(self, sequences: list[int]) -> "BatchBuilder":
        """The same tokens, in which `locate` finds the rows of these sequences."""
        return replace(self, _first_segments=[self._first_segments[index] for index in sequences])

    def rows_of(self, rows: LogitRows) -> np.ndarray:
        """Where the tokens at these positions of the sequences' first views lie."""
        offsets = np.array([sequence.offset for sequence in rows.sequences])
        return rows.position + (offsets - np.array(self._shifts[::2])[self._first_segments])[rows.owner]

    @property
    def block_causal(self) -> bool:
        return self._segments[0].block_length > 0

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
        for segment, span in zip(self._segments, self.spans, strict=True):
            if segment.unstored:
                slots[span.first_row : span.first_row + segment.unstored] = span.first_row + np.arange(segment.unstored)
        if self.block_causal:
            table[3, : self.tokens] = _block_stops(
                positions, np.repeat([v.block_length for v in self._segments], counts)
            )
        tiles = tile_table(self.spans)
        out[fields * size : fields * size + len(tiles)] = tiles
        return fields * size + len(tiles)

    def write_originals(self, out: np.ndarray) -> None:
        """`AttentionLayout.originals`."""
        out.fill(0)
        for index, distance in self._distances.items():
            span, segment = self.spans[index], self._segments[index]
            out[span.first_row : span.first_row + span.rows] = distance, segment.start, segment.stop

    def locate(self, rows: LogitRows, logit_shift: int) -> tuple[np.ndarray, list[Span], np.ndarray | None]:
        """Where the rows lie among the packed tokens, their own spans, and any key limits.

        The rows of views that have a twin come again after all others, from that twin.
        """
        segments = np.array(self._first_segments)[rows.owner] + rows.segment
        offsets = np.array([sequence.offset for sequence in rows.sequences])[rows.owner]
        positions = np.maximum(offsets + rows.position - logit_shift, 0)
        if any(sequence.copies > 1 for sequence in rows.sequences):
            twins = np.full(len(self._segments), -1)
            for first, sequence in zip(self._first_segments, rows.sequences, strict=True):
                for index, segment in enumerate(sequence.segments):
                    if segment.twin_of is not None:
                        twins[first + segment.twin_of] = first + index
            guided = twins[segments] >= 0
            segments, positions = np.append(segments, twins[segments[guided]]), np.append(positions, positions[guided])
        picked = positions - np.array(self._shifts[::2])[segments]
        firsts = np.flatnonzero(np.diff(segments, prepend=-1))
        runs = zip(
            segments[firsts].tolist(), firsts.tolist(), np.diff(firsts, append=len(segments)).tolist(), strict=True
        )
        spans = [Span(first, count, *self.spans[segment][2:]) for segment, first, count in runs]
        if not self.block_causal:
            return picked, spans, None
        block_lengths = np.array([segment.block_length for segment in self._segments])[segments]
        return picked, spans, _block_stops(positions, block_lengths).astype(np.int32)


def _block_stops(positions: np.ndarray, block_lengths: np.ndarray) -> np.ndarray:
    return (positions // block_lengths + 1) * block_lengths
