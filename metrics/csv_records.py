"""Reading the records of a CSV file, with any delimiter and any lines above its header."""

import contextlib
import csv
import io
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from string import ascii_uppercase

from .record import DataError, Pairs, Record, brief, field_name, is_blank, make_record

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20


def csv_records(text: str, path: Path, known: Collection[str]) -> Iterator[Record]:
    if not text.strip():
        return
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Long-context prompts exceed the default limit.
    above, delimiter, header = _implied_header(lines) or _find_header(lines, path, known)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(
                f'{place}: a quotation mark is out of place ({error}). Put the cell in quotes, and double each " in it.'
            ) from error
        if cells is None:
            return
        if any(cell.strip() for cell in cells[width:]):
            raise DataError(
                f"{place}: the row has {len(cells)} cells and the header names {width}. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        cells = [cell.strip() for cell in (cells + [""] * width)[:width]]
        # Files that were joined repeat their header.
        if list(map(field_name, cells)) != list(map(field_name, header[:width])):
            yield make_record(Pairs(list(zip(header, cells, strict=False))), place, delimiter)


def _implied_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Return a header for MMLU's headerless files, whose rows are a question, its options and the right letter."""
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            reader, above, sample = csv.reader(lines, delimiter=delimiter), 0, list[list[str]]()
            for row in itertools.islice(reader, _LINES_ABOVE_HEADER):
                cells = list(itertools.dropwhile(is_blank, map(str.strip, reversed(row))))[::-1]
                if len(cells) > 2 or (cells and sample):
                    sample.append(cells)
                elif not sample:  # A title.
                    above = reader.line_num
            letters = list(ascii_uppercase[: len(sample[0]) - 2]) if sample else []
            is_header = not letters or [cell.upper() for cell in sample[0][2:]] == letters
            if len(letters) > 1 and not is_header and all(row[-1].upper() in letters for row in sample):
                return above, delimiter, ["question", *letters, "answer"]
    return None


def _find_header(lines: list[str], path: Path, known: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and names, choosing the reading with the most known fields."""
    best, found = 0, None
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            named = len({field_name(cell) for cell in cells} & set(known))
            if named > best:
                best, found = named, (number, delimiter, cells)
        if best > 1:
            break
    if found is None:
        raise DataError(
            f"{path}, line 1: {brief(lines[0].strip())!r} is neither JSON nor a CSV header that names a known field. "
            f"Start the file with a header that uses these names: {brief(', '.join(known))}"
        )
    return found
