"""One row of a data file, with its fields under one spelling of their names."""

import copy
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

_MAX_COLUMNS = 32  # The most keys of a list of objects that get a name. Each costs a pass over the list.
_FLAGS = {what: f", or give its name with --{what}_field" for what in ("question", "answer")}


class DataError(ValueError):
    """A data file that cannot be read as it stands."""


@dataclass(frozen=True)
class Record:
    place: str  # Such as "data.csv, line 7".
    fields: dict[str, Any]  # By `field_name`.
    delimiter: str | None = None  # A CSV file's delimiter, which hints at the decimal mark.
    written: Mapping[str, Any] = field(default_factory=dict, repr=False)  # Every field, under the file's own names.

    @functools.cached_property
    def flat(self) -> dict[str, Any]:
        """Return the fields, and those of nested objects under joined names, as for `reward_model.ground_truth`.

        In a list of objects, such a name gives the list of their values.
        """
        columns = {
            field_name(f"{name}_{key}"): [each.get(key) for each in value]
            for name, value in self.fields.items()
            if isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
            for key in itertools.islice(value[0], _MAX_COLUMNS)
        }
        return columns | dict(nested_fields(self.fields)) | self.fields

    def without(self, names: Collection[str]) -> "Record":
        return replace(self, fields={name: value for name, value in self.fields.items() if name not in names})

    def name_of(self, names: Sequence[str]) -> str | None:
        """Return the first of these fields that the record has."""
        return next((name for name in names if name in self.flat), None)

    def first(self, names: Sequence[str]) -> Any:
        """Return the value of the first of these fields that the record has. Blank or absent is None."""
        value = self.flat.get(self.name_of(names) or "")
        return None if is_blank(value) else value

    def require(self, names: Sequence[str], what: str) -> Any:
        value = self.first(names)
        if value is not None:
            return value
        if present := self.name_of(names):
            raise DataError(f"{self.place}: the {what} is empty (field {present!r}). Fill it in or remove the row.")
        raise DataError(
            f"{self.place}: no field holds the {what}. The fields are {brief(', '.join(self.fields), 300)}. "
            f"Name one of them {' or '.join(names[:3])}{_FLAGS.get(what, '')}."
        )


def nested_fields(fields: dict[str, Any], prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        yield (path := field_name(f"{prefix}_{name}")), value
        if isinstance(value, dict) and depth:
            yield from nested_fields(value, path, depth - 1)


@functools.lru_cache(maxsize=4096)
def field_name(name: str) -> str:
    """Normalise a field's name: `Ground Truth`, `groundTruth` and `ground-truth` all become `ground_truth`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


class Pairs(dict[str, Any]):
    """A JSON object that remembers keys given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


class Row(dict[str, Any]):
    """A copy of a record for a user's scorer. A key may be spelled in any way that has the same `field_name`."""

    def __init__(self, written: Mapping[str, Any]) -> None:
        super().__init__(copy.deepcopy({key: value for key, value in written.items() if field_name(key)}))

    def __missing__(self, key: str) -> Any:
        if (found := self._spelling(key)) is None:
            raise KeyError(f"{key}; the row has {brief(', '.join(self), 300)}")
        return self[found]

    def __contains__(self, key: object) -> bool:
        return self._spelling(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._spelling(key) is None else self[key]

    def _spelling(self, key: object) -> str | None:
        return next((name for name in self if field_name(name) == field_name(str(key))), None)


def make_record(value: Any, place: str, delimiter: str | None = None) -> Record:
    if not isinstance(value, dict):
        raise DataError(f"{place}: a record must be an object with named fields, not {brief(json.dumps(value))}.")
    fields: dict[str, Any] = {}
    for key, content in getattr(value, "pairs", value.items()):
        name = field_name(key)
        if name in fields and fields[name] != content:
            raise DataError(f"{place}: the field {name!r} is there twice, with different values. Keep one.")
        if name:
            fields[name] = content
    return Record(place, fields, delimiter, value)


def is_blank(value: Any) -> bool:
    # NaN, which pandas writes for a missing value, differs from itself.
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def brief(text: str, length: int = 80) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
