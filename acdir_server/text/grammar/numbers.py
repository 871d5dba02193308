"""Numbers in schemas. llguidance reads each as a 64-bit float, which rounds integers beyond 2^53."""

import json
import math
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from acdir_server.text.grammar.validation import first_error

_EXACT = 2**53
_LARGEST = 2**63 - 1  # llguidance builds ranges from 64-bit integers.
_STEP = 10**10  # Up to _LARGEST, a float holds every multiple of this, and prints it exactly.


def exact_choices(schema: dict[str, Any]) -> list[str]:
    """Return the JSON texts of a schema that only lists values, if llguidance would round one of them."""
    values = listed(schema)
    if "minimum" in schema and schema["minimum"] == schema.get("maximum"):
        values = values or [schema["minimum"]]
    if not any(_rounded(values)):
        return []
    return [json.dumps(each, ensure_ascii=False) for each in values if not first_error(each, schema)]


def adapt_numbers(schema: dict[str, Any]) -> None:
    """Move huge bounds inwards to numbers that are read exactly, and refuse a listed number that is not."""
    for number in _rounded(listed(schema)):
        raise _refusal(number)
    low, high = (
        _huge_bound(schema, "minimum", "exclusiveMinimum", -1),
        _huge_bound(schema, "maximum", "exclusiveMaximum", 1),
    )
    if low is not None:
        schema["minimum"] = max(-_at_most(-low), schema.get("minimum", -math.inf))
        if low > 0:
            schema.setdefault("maximum", _at_most(_LARGEST if high is None else high))
    if high is not None:
        schema["maximum"] = min(_at_most(high), schema.get("maximum", math.inf))
        if high < 0:
            schema.setdefault("minimum", -_at_most(_LARGEST))
    if (low or high) and schema.get("minimum", -math.inf) > schema.get("maximum", math.inf):
        raise _refusal(low or high)
    _exclude_whole_bound(schema, "exclusiveMinimum", ("maximum", "exclusiveMaximum"))
    _exclude_whole_bound(schema, "exclusiveMaximum", ("minimum", "exclusiveMinimum"))


def _exclude_whole_bound(schema: dict[str, Any], exclusive: str, opposite: tuple[str, str]) -> None:
    """Move a whole exclusive bound inwards if the range is narrower than 1. llguidance admits `0` in 0 < x < 0.5."""
    if not isinstance(bound := schema.get(exclusive), int | float) or isinstance(bound, bool) or bound % 1:
        return
    widths = [schema[name] - bound for name in opposite if type(schema.get(name)) in (int, float)]
    if 0 < abs(width := min(widths, key=abs, default=0)) < 1 and bound * width >= 0:  # Only the bound nearer to 0.
        decimals = 6 - math.floor(math.log10(abs(width)))
        schema[exclusive] = round(bound + math.copysign(10**-decimals, width), decimals)


def _huge_bound(schema: dict[str, Any], inclusive: str, exclusive: str, sign: int) -> int | None:
    """Remove one side's bounds of 2^53 and beyond, and return the tightest as an inclusive integer."""
    found = []
    for name in (inclusive, exclusive):
        if isinstance(schema.get(name), int | float) and abs(schema[name]) >= _EXACT:
            found.append(sign * int(schema.pop(name)) - (name == exclusive or schema.get(exclusive) is True))
    return sign * min(found) if found else None


def _at_most(number: int) -> int:
    if abs(number) <= _EXACT:
        return number
    rounded = min(number, _LARGEST) // _STEP * _STEP
    return max(rounded, _EXACT) if number > 0 else rounded


def listed(schema: dict[str, Any]) -> list[Any]:
    """Return the values of `const` or `enum`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _rounded(value: Any) -> Iterator[float]:
    """Yield the numbers in a value that llguidance would write as other numbers."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _rounded(each)
    elif isinstance(value, int | float) and len(repr(value)) > 15:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps({"const": value}))
        written = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0).compute_ff_bytes()
        if json.loads(written or b"null") != value:
            yield value


def _refusal(number: Any) -> ValueError:
    return ValueError(
        f"the number {number!s:.40} has too many digits to be written exactly here, as integers beyond 2^53 have. "
        "Give it as a string"
    )
