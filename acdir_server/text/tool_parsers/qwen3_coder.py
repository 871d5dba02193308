"""`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, as Nemotron writes it.

A string is written bare, so only the schema tells `7` from "7". Under a grammar, a string with a `pattern` or a
`format` is written as JSON, where llguidance enforces those.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from acdir_server.settings.constraints import is_deeper
from acdir_server.settings.tools import MAX_TOOL_DEPTH
from acdir_server.text.schema_references import ANNOTATIONS, resolved, standalone, target
from acdir_server.text.tool_parsers.base import CallFormat, ParsedCall, Schema, Terms

_HEAD = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL)
_TAIL = re.compile(r"\s*</function>")
_VALUE_END = "\n</parameter>\n"
# Lines that do not begin with `</pa`, and the end of the value. The lexer is greedy, so they must be one term.
_BARE_TEXT = r"/((([^<\n]|<[^\/\n]|<\/[^p\n]|<\/p[^a\n])[^\n]*)?\n)+<\/parameter>\n/"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {bool: "boolean", float: "number", str: "string", list: "array", dict: "object", type(None): "null"}
_ENFORCED_IN_JSON = {"pattern", "format"}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")


class Qwen3Coder(CallFormat):
    parser_names = ("qwen3_coder", "qwen3_xml")
    opener, closer, body_start = "<tool_call>", "</tool_call>", "<function="
    markers = (
        *(opener, closer, "<tool_response>", "</tool_response>", "<tools>", "</tools>"),
        *(body_start, "</function>", "<parameter=", "</parameter>"),
    )

    def read(self, text: str, schemas: Mapping[str, Schema]) -> ParsedCall | None:
        if not (head := _HEAD.match(text, len(self.opener))):
            return None
        root, end, members = schemas.get(head[1], {}), head.end(), {}
        named = _properties(_top(root))
        while parameter := _PARAMETER.match(text, end):
            key, value = parameter.groups()
            members[key], end = _as_json(value, named.get(key), root), parameter.end()
        if not (tail := _TAIL.match(text, end)):
            return None
        arguments = ", ".join(f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in members.items())
        return ParsedCall(head[1], f"{{{arguments}}}", tail.end())

    def rule(self, name: str, parameters: Schema, terms: Terms) -> str:
        root, parameters = parameters, _top(parameters)
        if combining := [key for key in _COMBINING if key in parameters]:
            raise ValueError(f"this model writes arguments one by one, so {combining[0]} cannot be at the top")
        required = parameters.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise ValueError("required is no list of names")
        parts, named = [terms.text(f"\n<function={name}>\n")], _properties(parameters)
        for key, schema in (named | {key: True for key in required if key not in named}).items():
            if not re.fullmatch(r"[^>\n]+", key):
                raise ValueError(f"this model cannot write the name {key!r}")
            if schema is not False:
                head = terms.text(f"<parameter={key}>\n")
                value = _value_rule(schema if isinstance(schema, dict) else {}, root, terms)
                parts.append(f"({head} {value}){'' if key in required else '?'}")
        return " ".join((*parts, terms.text("</function>\n")))


def _top(root: Schema) -> Schema:
    """Return the schema that names the arguments. For a recursive model, pydantic puts a `$ref` at the top."""
    found = resolved(root, root)
    return found if isinstance(found, dict) else root


def _without_null(schema: Schema) -> Any:
    """Return the other branch of a schema that is one type or null, or else None."""
    match {key: each for key, each in schema.items() if key not in ANNOTATIONS}:
        case {"anyOf": [other, {"type": "null"}] | [{"type": "null"}, other], **rest} if not rest:
            return other
        case {"type": [kind, "null"] | ["null", kind], **rest} if not rest.keys() & {"enum", "const", *_COMBINING}:
            return rest | {"type": kind}
    return None


def _value_rule(schema: Schema, root: Schema, terms: Terms) -> str:
    """Return an expression for a value and the tag that ends it."""
    schema = found if isinstance(found := resolved(schema, root), dict) else schema
    if isinstance(other := resolved(_without_null(schema), root), dict) and other.get("type") in ("string", "boolean"):
        return f"({_value_rule(other, root, terms)} | {terms.text(f'None{_VALUE_END}')})"
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if _is_bare_string(schema):
        if isinstance(listed, list) and listed:
            return f"({' | '.join(terms.text(f'{each}{_VALUE_END}') for each in listed)})"
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if type(least) is int and (type(most) is int or (least and most == "")):
            return rf"/[^\n]{{{least},{most}}}\n<\/parameter>\n/"
        return _BARE_TEXT
    if schema.get("type") == "boolean" and listed is None:
        return f'("True" | "False" | "true" | "false") {terms.text(_VALUE_END)}'
    return f"{terms.json(standalone(schema, root))} {terms.text(_VALUE_END)}"


def _is_bare_string(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string" and not schema.keys() & _ENFORCED_IN_JSON


def _properties(schema: Schema) -> dict[str, Any]:
    named = schema.get("properties")
    return named if isinstance(named, dict) else {}


def _as_json(text: str, schema: Any, root: Schema) -> str:
    """Return the text as it is, if it is JSON of a type that the schema allows, and else as a string."""
    written, as_string = _PYTHON_WORDS.get(text.strip(), text.strip()), json.dumps(text, ensure_ascii=False)
    if _is_bare_string(resolved(schema, root)):
        return as_string
    try:
        value = json.loads(written, parse_int=float, parse_constant=int)  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return as_string
    types = _types(schema, root)
    is_allowed = "string" not in types or _TYPE_NAMES[type(value)] in types
    return written if is_allowed and not is_deeper(value, MAX_TOOL_DEPTH - 1) else as_string


def _types(schema: Any, root: Schema, references: int = 2) -> set[str]:
    """Return the types that a schema names, itself or in its alternatives. An integer counts as a number."""
    if not isinstance(schema, dict):
        return set()
    named, listed = schema.get("type", []), schema.get("enum")
    types = {"number" if each == "integer" else str(each) for each in (named if isinstance(named, list) else [named])}
    types |= {_TYPE_NAMES.get(type(each), "number") for each in (listed if isinstance(listed, list) else ())}
    others = [each for key in _COMBINING[1:] if isinstance(schema.get(key), list) for each in schema[key]]
    if references:
        types |= _types(target(schema, root), root, references - 1)
    return types.union(*(_types(each, root, references) for each in others))
