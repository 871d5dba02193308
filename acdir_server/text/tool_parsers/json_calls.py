"""Reading a call that is a JSON object. The arguments keep the model's own text, so that no number is rounded."""

import json
import re
from typing import NoReturn

from acdir_server.settings.constraints import is_deeper
from acdir_server.settings.tools import MAX_TOOL_DEPTH
from acdir_server.text.tool_parsers.base import ParsedCall

_PUNCTUATION = re.compile(r"[ \t\r\n]*([{:,}])[ \t\r\n]*")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON number")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, parse_int=float)  # `int` refuses very long numbers.


def read_json_call(text: str, start: int) -> ParsedCall | None:
    """Return the call at `start`: an object with `name`, and with `arguments` or `parameters` unless it has none."""
    try:
        members, end = _members(text, start)
        name = _DECODER.decode(members.pop("name"))
        arguments = members.pop("arguments" if "arguments" in members else "parameters", "{}")
        if isinstance(value := _DECODER.decode(arguments), str):  # Some models encode the arguments twice.
            arguments, value = value, _DECODER.decode(value)
    except (ValueError, KeyError, RecursionError):
        return None
    is_call = isinstance(name, str) and isinstance(value, dict) and members.keys() <= {"type", "id"}
    return ParsedCall(name, arguments, end) if is_call and not is_deeper(value, MAX_TOOL_DEPTH) else None


def _members(text: str, start: int) -> tuple[dict[str, str], int]:
    """Return the text of each value of the object at `start`, and where the object ends."""
    members: dict[str, str] = {}
    mark = _expect("{", text, start)
    while mark[1] != "}":
        key, end = _DECODER.raw_decode(text, mark.end())
        if not isinstance(key, str):
            raise ValueError("a key is no string")
        begin = _expect(":", text, end).end()
        end = _DECODER.raw_decode(text, begin)[1]
        members[key] = text[begin:end]
        mark = _expect(",}", text, end)
    return members, mark.end(1)


def _expect(allowed: str, text: str, start: int) -> re.Match[str]:
    if not (mark := _PUNCTUATION.match(text, start)) or mark[1] not in allowed:
        raise ValueError(f"expected one of {allowed}")
    return mark
