"""Lays the segments of a pass end to end, and writes the arrays of its `ForwardBatch`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from acdir_server.decoding.cache import Segment
from acdir_server.decoding.rows import LogitRows
from acdir_server.networks.card import PAGE_SIZE, pages_for
from acdir_server.networks.forward_batch import Span, tile_table

Member = tuple[list[Segment], list[list[int]]]  # A request's or a draft's segments, and its page tables.


@dataclass
class BatchBuilder:
    spans: list[Span] = field(default_factory=list)  # One for each segment.
    page_table: list[int] = field(default_factory=list)  # The pages of all spans, end to end.
    tokens: int = 0
    segments: list[Segment] = field(default_factory=list)
    window_pages: list[dict[int, int] | None] = field(default_factory=list)  # For each segment; None in scratch.
    adapter_slots: Sequence[int] = ()  # For each member.
    _first_segments: list[int] = field(default_factory=list)  # Of each member.
    _row_to_position: list[int] = field(default_factory=list)  # For each segment: a token's position minus its row.

    @classmethod
    def of(
        cls, members: Sequence[Member], adapter_slots: Sequence[int], windows: Sequence[dict[int, int]] = ()
    ) -> "BatchBuilder":
        """`windows` has the first members' pages in sliding layers.

        A segment without a page table keeps its keys in the scratch slots of its own rows. If it does not start at 0,
        the rows before it must hold the earlier tokens.
        """
        builder, row = cls(adapter_slots=adapter_slots), 0
        for index, (segments, page_tables) in enumerate(members):
            builder.window_pages += [windows[index] if index < len(windows) else None] * len(segments)
            builder._first_segments.append(len(builder.segments))
            builder.segments += segments
            for segment in segments:
                start, stop, seen, _, table = segment[:5]
                if table is None:
                    first_key = row - start + segment.key_shift
                    pages = list(range(first_key, first_key + seen, PAGE_SIZE))
                else:
                    pages = page_tables[table][: pages_for(seen)]
                builder.spans.append(Span(row, stop - start, len(builder.page_table), seen, pages))
                builder.page_table += pages
                builder._row_to_position.append(start - row)
                row += stop - start
        builder.tokens = row
        return builder

    def only(self, members: list[int]) -> "BatchBuilder":
        """Return the same batch, in which `locate` finds the rows of these members."""
        return replace(self, _first_segments=[self._first_segments[index] for index in members])

    def rows_of(self, rows: LogitRows) -> np.ndarray:
        """Return the packed rows of the tokens at these positions, in each member's first segment."""
        offsets = np.array([sequence.offset for sequence in rows.sequences])
        return rows.position + (offsets - np.array(self._row_to_position)[self._first_segments])[rows.owner]

    def write(self, out: np.ndarray, page_table: np.ndarray, size: int, with_key_limits: bool) -> int:
        """Write ids, positions, slots and any key limits, each padded to `size`, and then the tiles.

        Returns how much of `out` is used.
        """
        fields = 4 if with_key_limits else 3
        table = out[: fields * size].reshape(fields, size)
        table[:, self.tokens :] = 0
        table[2] = np.arange(size)  # Padding keeps the scratch slots of its own rows.
        ids, positions, slots = table[:3, : self.tokens]
        owners = np.repeat(np.arange(len(self.spans)), [span.rows for span in self.spans])
        np.concatenate([each.tokens[each.start : each.stop] for each in self.segments], out=ids)
        positions[:] = slots + np.array(self._row_to_position)[owners]
        page_table[: len(self.page_table)] = self.page_table
        first_pages = np.array([span.first_page for span in self.spans])[owners]
        slots[:] = page_table[first_pages + positions // PAGE_SIZE] + positions % PAGE_SIZE
        for segment, span in zip(self.segments, self.spans, strict=True):
            if segment.unstored:
                slots[span.first_row : span.first_row + segment.unstored] = span.first_row + np.arange(segment.unstored)
        if with_key_limits:
            table[3, : self.tokens] = self._key_limits(owners, positions)
        tiles = tile_table(self.spans)
        out[fields * size : fields * size + len(tiles)] = tiles
        return fields * size + len(tiles)

    def write_modes(self, out: np.ndarray, has_canvases: bool) -> None:
        """Write each token's mode, and 0 for the padding."""
        modes = np.array([each.denoising if has_canvases else each.mode for each in self.segments], np.int32)
        if any(self.adapter_slots):
            modes += 2 * np.repeat(self.adapter_slots, np.diff(self._first_segments, append=len(modes)))
        out[: self.tokens] = np.repeat(modes, [span.rows for span in self.spans])
        out[self.tokens :] = 0

    def locate(
        self, rows: LogitRows, logit_shift: int, with_key_limits: bool
    ) -> tuple[np.ndarray, list[Span], np.ndarray | None]:
        """Return the packed row of each logit row, the spans of the logit rows alone, and any key limits.

        The rows of segments that have a twin come again after all others, from that twin.
        """
        segments = np.array(self._first_segments)[rows.owner] + rows.segment
        offsets = np.array([sequence.offset for sequence in rows.sequences])[rows.owner]
        if logit_shift:
            offsets -= np.array([0 if segment.unshifted else logit_shift for segment in self.segments])[segments]
        positions = np.maximum(offsets + rows.position, 0)
        if any(sequence.copies > 1 for sequence in rows.sequences):
            twins = np.full(len(self.segments), -1)
            for first, sequence in zip(self._first_segments, rows.sequences, strict=True):
                for index, segment in enumerate(sequence.segments):
                    if segment.twin_of is not None:
                        twins[first + segment.twin_of] = first + index
            guided = twins[segments] >= 0
            segments, positions = np.append(segments, twins[segments[guided]]), np.append(positions, positions[guided])
        picked = positions - np.array(self._row_to_position)[segments]
        firsts = np.flatnonzero(np.diff(segments, prepend=-1))
        counts = np.diff(firsts, append=len(segments))
        runs = zip(segments[firsts].tolist(), firsts.tolist(), counts.tolist(), strict=True)
        spans = [Span(first, count, *self.spans[segment][2:]) for segment, first, count in runs]
        return picked, spans, self._key_limits(segments, positions).astype(np.int32) if with_key_limits else None

    def _key_limits(self, segments: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return how many keys each token attends to: up to the end of its block, or all of a bidirectional segment."""
        block_lengths = np.array([segment.block_length or segment.seen for segment in self.segments])[segments]
        origins = np.array([segment.start * segment.denoising for segment in self.segments])[segments]
        return origins + ((positions - origins) // block_lengths + 1) * block_lengths
