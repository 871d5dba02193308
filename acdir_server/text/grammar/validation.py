"""Checking a finished reply against its schema, for what a grammar cannot see, such as a repeated key."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

LOOK_AROUND = re.compile(r"\(\?<?[=!]")


def first_error(value: Any, schema: dict[str, Any]) -> ValidationError | None:
    """Return the first error, or None. A schema that jsonschema cannot read gives None: the grammar enforced it."""
    with suppress(Exception):
        base = validators.validator_for(schema, Draft202012Validator)
        own = {name: each for name, each in schema.items() if name != "$schema"}  # Else `$ref: "#"` would use `base`.
        extended = validators.extend(base, {"multipleOf": _skip_keyword, "pattern": _pattern})
        return next(extended(own, registry=Registry()).iter_errors(value), None)  # An empty registry fetches nothing.
    return None


def violation(text: str | bytes, schema: dict[str, Any]) -> str | None:
    """Return the keyword that a reply breaks and the place, or None."""
    with suppress(RecursionError, ValueError):  # Python reads no integer of over 4,300 digits.
        if error := first_error(json.loads(text), schema):
            return f"{error.validator} at {error.json_path:.200}"
    return None


def _skip_keyword(*_: Any) -> None:
    """Skip `multipleOf`, which the grammar enforces in decimal. In jsonschema's floats, 0.3 is no multiple of 0.1."""


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Check only patterns with look-around. The grammar enforces the others, whose syntax `re` may misread."""
    if isinstance(value, str) and LOOK_AROUND.search(pattern) and not re.search(pattern, value):
        yield ValidationError("no match")
