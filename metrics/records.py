"""The reader of data files: JSON Lines, JSON, CSV and Parquet, including common quirks of editors and spreadsheets.

A file with such quirks gives the same records as a clean one, or a `DataError` that names the line and the cause.
"""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .csv_records import csv_records
from .record import DataError, Pairs, Record, field_name, is_blank, make_record, nested_fields

_CODE_PAGES = "cp1252 (Western Windows), cp1250 (Central European), cp1251 (Cyrillic), gbk or shift_jis"
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//).*)*")
_LINE_ENDS = re.compile(r"\r\r\n|\r\n|\r")


def read_records(path: Path | str, known: Collection[str], encoding: str | None = None) -> list[Record]:
    """Return a file's records, detecting its format. A CSV header is the row that names a `known` field."""
    path = Path(path).expanduser()
    data = _read_bytes(path)
    if data.startswith(b"PAR1"):
        if encoding:
            raise DataError(f"{path} is a Parquet file, whose text is always UTF-8. Leave --encoding out.")
        records = list(_parquet_records(data, path))
    else:
        text = _LINE_ENDS.sub("\n", _decode(data, path, encoding)).lstrip("\ufeff").rstrip("\x1a")
        if text.startswith("```"):  # Pasted from a chat. The fences become blank lines, which keeps the numbering.
            text = text[text.find("\n") :].rstrip().removesuffix("```")
        start = _skip(text, 0)
        is_json = text.startswith(("{", "["), start) and path.suffix.lower() not in (".csv", ".tsv")
        is_json = is_json or text.startswith('{"', start)
        records = list(_json_records(text, path, known) if is_json else csv_records(text, path, known))
    records = [record for record in records if not all(map(is_blank, record.fields.values()))]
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


def _decode(data: bytes, path: Path, encoding: str | None) -> str:
    """Decode the file. Only Unicode is detected: guessing a code page often fails on a short file."""
    encoding = encoding or json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except LookupError as error:
        raise DataError(f"--encoding {encoding!r} is unknown. Give a name such as {_CODE_PAGES}.") from error
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(
            f"{path}, line {line}: the text is not {encoding.upper().removesuffix('-SIG')}. Save the file as UTF-8, "
            f"or name its encoding with --encoding: {_CODE_PAGES}."
        ) from error


def _skip(text: str, position: int) -> int:
    found = _BETWEEN_VALUES.match(text, position)
    return found.end() if found else position


def _json_records(text: str, path: Path, known: Collection[str]) -> Iterator[Record]:
    """Yield consecutive JSON objects, on any number of lines, in an array or not. This covers JSON Lines too."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=Pairs)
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
            yield make_record(value, place)
        else:
            yield from (make_record(each, f"{place}, record {number}") for number, each in enumerate(inner, 1))
        position = _skip(text, end)
    if in_array:
        raise DataError(f"{path}, line {line}: the array is never closed, so the file is cut short. Copy it again.")


def _unwrap(value: Any, known: Collection[str]) -> list[Any] | None:
    """Return the records in `{"data": [...]}`, `{"id": {...}}` or pandas' column layout. None for a plain record."""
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
    if any(name in known for name, _ in nested_fields(value) if "_" in name and name not in map(field_name, value)):
        return None  # A field that was named lies inside one of the objects.
    if not named:
        return list(value.values())
    is_table = all(column.keys() == rows.keys() for column in value.values())
    return [{name: column[row] for name, column in value.items()} for row in rows] if is_table else None


def _parquet_records(data: bytes, path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is no whole Parquet file ({error}). Copy or download it again.") from error
    return (make_record(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))
