"""The one reader of data files: JSON Lines, JSON, CSV and Parquet, as people and spreadsheets really save them.

A file gives the records of its clean form, or a `DataError` that names the line and the cause.
"""

import codecs
import contextlib
import csv
import functools
import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

log = logging.getLogger(__name__)

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//).*)*")
_LINE_ENDS = re.compile(r"\r\r\n|\r\n|\r")


class DataError(ValueError):
    """A data file that cannot be read as it stands."""


@dataclass(frozen=True)
class Record:
    place: str  # Such as "data.csv, line 7".
    fields: dict[str, Any]  # By `field_name`.
    delimiter: str | None = None  # Of a CSV file; it hints at how numbers are spelled.

    @functools.cached_property
    def flat(self) -> dict[str, Any]:
        """The fields, and those of nested objects under joined names: `reward_model.ground_truth` is found too."""
        return dict(_nested(self.fields)) | self.fields

    def name_of(self, names: Sequence[str]) -> str | None:
        """The first of these fields that the record has."""
        return next((name for name in names if name in self.flat), None)

    def first(self, names: Sequence[str]) -> Any:
        """The value of the first of these fields that the record has. Blank or absent is None."""
        value = self.flat.get(self.name_of(names) or "")
        return None if _is_blank(value) else value

    def require(self, names: Sequence[str], what: str) -> Any:
        value = self.first(names)
        if value is not None:
            return value
        if present := self.name_of(names):
            raise DataError(f"{self.place}: the {what} is empty (field {present!r}). Fill it in or remove the row.")
        raise DataError(
            f"{self.place}: no field holds the {what}. The fields are {_brief(', '.join(self.fields))}. "
            f"Name one of them {' or '.join(names[:3])}."
        )


def _nested(fields: dict[str, Any], prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        yield (path := field_name(f"{prefix}_{name}")), value
        if isinstance(value, dict) and depth:
            yield from _nested(value, path, depth - 1)


@functools.lru_cache(maxsize=4096)
def field_name(name: str) -> str:
    """`Ground Truth`, `groundTruth` and `ground-truth` are all `ground_truth`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def read_records(path: Path | str, known: Collection[str]) -> list[Record]:
    """The records of a file, whose content decides its format. A CSV header is the row that names a `known` field."""
    path = Path(path).expanduser()
    data = _read_bytes(path)
    if data.startswith(b"PAR1"):
        records = list(_parquet_records(data, path))
    else:
        text = _LINE_ENDS.sub("\n", _decode(data, path)).lstrip("\ufeff").rstrip("\x1a")
        if text.startswith("```"):  # Pasted from a chat. The fences become blank lines, which keeps the numbering.
            text = text[text.find("\n") :].rstrip().removesuffix("```")
        start = _skip(text, 0)
        is_json = text.startswith(("{", "["), start) and path.suffix.lower() not in (".csv", ".tsv")
        is_json = is_json or text.startswith('{"', start)
        records = list(_json_records(text, path, known) if is_json else _csv_records(text, path, known))
    records = [record for record in records if not all(map(_is_blank, record.fields.values()))]
    if not records:
        raise DataError(f"{path} holds no records. Give a JSON Lines, JSON or CSV file with at least one.")
    return records


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read ({cause}). Give a whole JSON Lines, JSON or CSV file.") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or an archive. Save the sheet as CSV UTF-8, or unpack it.")
    if data.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return data


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # Excel's plain CSV is Windows-1252 in the West. Other scripts' code pages show as runs of high bytes, and a
        # damaged UTF-8 file still holds whole sequences; guessing at either would change the questions.
        western = encoding == "utf-8" and not re.search(rb"[\x80-\xff]{4}|[\0\x81\x8d\x8f\x90\x9d]", data)
        if western and data.decode("utf-8", "ignore").isascii():
            log.warning("%s, line %d: not UTF-8, so the file is read as Windows-1252.", path, line)
            return data.decode("cp1252")
        raise DataError(f"{path}, line {line}: the text is not {encoding.upper()}. Save the file as UTF-8.") from error


def _skip(text: str, position: int) -> int:
    found = _BETWEEN_VALUES.match(text, position)
    return found.end() if found else position


def _json_records(text: str, path: Path, known: Collection[str]) -> Iterator[Record]:
    """Objects in a row, on any number of lines, inside an array or not: JSON Lines and JSON are the same thing here."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_Pairs)
    position, line, counted, in_array = _skip(text, 0), 1, 0, False
    while position < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, _skip(text, position + 1)
            continue
        place = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{place}: this is not valid JSON ({error}). Correct or remove the record.") from error
        inner = _unwrap(value, known)
        if inner is None:
            yield _record(value, place)
        else:
            yield from (_record(each, f"{place}, record {number}") for number, each in enumerate(inner, 1))
        position = _skip(text, end)
    if in_array:
        raise DataError(f"{path}, line {line}: the array is never closed, so the file is cut short. Copy it again.")


class _Pairs(dict[str, Any]):
    """A JSON object that remembers keys given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _unwrap(value: Any, known: Collection[str]) -> list[Any] | None:
    """The records inside `{"data": [...]}`, `{"id": {...}}` or pandas' column layout. None for a plain record."""
    if not isinstance(value, dict) or not value:
        return None
    all_objects = all(isinstance(inner, dict) for inner in value.values())
    named = sum(field_name(key) in known for key in value)
    others = [inner for key, inner in value.items() if field_name(key) not in known]
    lists = [inner for inner in others if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
    if len(lists) == 1 and named < 2 and sum(field_name(key) in known for key in lists[0][0]) > named:
        return lists[0]
    if not all_objects:
        return None
    rows = next(iter(value.values()))
    if any(name in known for name, _ in _nested(value) if "_" in name and name not in map(field_name, value)):
        return None  # A field that was named lies inside one of the objects.
    if not named:
        return list(value.values())
    is_table = all(column.keys() == rows.keys() for column in value.values())
    return [{name: column[row] for name, column in value.items()} for row in rows] if is_table else None


def _record(value: Any, place: str, delimiter: str | None = None) -> Record:
    if not isinstance(value, dict):
        raise DataError(f"{place}: a record must be an object with named fields, not {_brief(json.dumps(value))}.")
    fields: dict[str, Any] = {}
    for key, content in getattr(value, "pairs", value.items()):
        name = field_name(key)
        if name in fields and fields[name] != content:
            raise DataError(f"{place}: the field {name!r} is there twice, with different values. Keep one.")
        if name:
            fields[name] = content
    return Record(place, fields, delimiter)


def _csv_records(text: str, path: Path, known: Collection[str]) -> Iterator[Record]:
    if not text.strip():
        return
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Long-context prompts pass the default.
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
            yield _record(_Pairs(list(zip(header, cells, strict=False))), place, delimiter)


def _implied_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """MMLU's files have no header. Each row is a question, its options, and the letter of the right one."""
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            rows = (row for row in csv.reader(lines, delimiter=delimiter) if any(map(str.strip, row)))
            sample = list(itertools.islice(rows, _LINES_ABOVE_HEADER))
            letters = list(ascii_uppercase[: len(sample[0]) - 2]) if sample and len(sample[0]) > 3 else []
            is_header = bool(letters) and [cell.strip() for cell in sample[0][2:]] == letters
            if letters and not is_header and all(row[-1].strip() in letters for row in sample):
                return 0, delimiter, ["question", *letters, "answer"]
    return None


def _find_header(lines: list[str], path: Path, known: Collection[str]) -> tuple[int, str, list[str]]:
    """The lines up to the header's end, the delimiter and the names: whichever reading names the most known fields."""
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
            f"{path}, line 1: {_brief(lines[0].strip())!r} is neither JSON nor a CSV header that names a known field. "
            f"Start the file with a header that uses these names: {_brief(', '.join(known))}"
        )
    return found


def _parquet_records(data: bytes, path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is no whole Parquet file ({error}). Copy or download it again.") from error
    return (_record(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))


def _is_blank(value: Any) -> bool:
    # NaN, which pandas writes for a missing value, differs from itself.
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def _brief(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."
