"""A JSON schema as a grammar of Gemma's notation for arguments.

A value with a keyword that these rules lack, such as `pattern`, is written in JSON, where llguidance enforces it.
"""

import json
import operator
import re
from typing import Any

from acdir_server.text.schema_references import standalone, target
from acdir_server.text.tool_parsers.base import Schema, Terms

QUOTE = '<|"|>'
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_BY_TYPE = {
    *("type", "minLength", "maxLength", "items", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties", *_NUMERIC),
}
_CONSTRAINTS = _BY_TYPE | {
    *("$ref", "anyOf", "oneOf", "allOf", "const", "enum", "pattern", "format", "prefixItems", "additionalItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "not", "if", "contains", "$dynamicRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_BARE_KEY = r"[\w$@#.-]+( [\w$@#.-]+)*"
_UNBOUNDED = 2**20  # No reply has so many characters or items.
_ANY_VALUE: Schema = {}


def arguments_rule(parameters: Schema, terms: Terms) -> str:
    """Return a Lark term for valid arguments, or raise `ValueError` with the obstacle."""
    if terms.marker(QUOTE) == terms.text(QUOTE):  # Without the quote's token, the lexer cannot find a string's end.
        return terms.json(parameters)
    try:
        return _Rules(parameters, terms).grammar()
    except (AttributeError, LookupError, TypeError):  # An unusual `$ref`, or a faulty keyword that llguidance names.
        return terms.json(parameters)


class _Rules:
    def __init__(self, root: Schema, terms: Terms) -> None:
        self._root, self._terms, self._quote = root, terms, terms.marker(QUOTE)
        self._schemas: list[Any] = []  # Those that have a rule. The list grows while the rules are written.
        self._numbers: dict[int, int] = {}
        self._lines: list[str] = []

    def grammar(self) -> str:
        start = f"start: {self._value(self._root)}"
        values = [f"value{number}: {self._body(schema)}" for number, schema in enumerate(self._schemas)]
        return "%lark {\n" + "\n".join([start, *values, *self._lines]) + "\n}"

    def _value(self, schema: Any) -> str:
        """Return the name of a schema's rule. Its body is written later, so a schema may refer to itself."""
        schema = _ANY_VALUE if schema is True else schema
        if id(schema) not in self._numbers:
            self._numbers[id(schema)] = len(self._schemas)
            self._schemas.append(schema)
        return f"value{self._numbers[id(schema)]}"

    def _rule(self, body: str, kind: str = "part") -> str:
        """Add a rule, and return its name. An upper-case `kind` makes it a terminal."""
        self._lines.append(f"{kind}{len(self._lines)}: {body}")
        return f"{kind}{len(self._lines) - 1}"

    def _body(self, schema: Schema) -> str:
        keywords = schema.keys() & _CONSTRAINTS
        if keywords == {"$ref"}:
            return self._value(target(schema, self._root))
        if keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            branches = schema[keywords.pop()]  # A value that fits two branches of a `oneOf` fails the final check.
            return " | ".join(map(self._value, branches)) or self._json(schema)
        named = schema.get("type", _TYPES)
        types = [named] if isinstance(named, str) else named
        if keywords - {"type"} in ({"enum"}, {"const"}) and "string" in types:
            return self._listed(schema, types)
        if not (keywords <= _BY_TYPE and types and set(types) <= {*_TYPES, "integer"}):
            return self._json(schema)
        return " | ".join(self._of_type(schema, kind) for kind in types)

    def _of_type(self, schema: Schema, kind: str) -> str:
        match kind:
            case "string":
                return self._string(schema)
            case "array":
                return self._array(schema)
            case "object":
                return self._object(schema)
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
        if bounds := {name: schema[name] for name in schema.keys() & _NUMERIC}:
            return self._terms.json({"type": kind, **bounds})
        return "/-?(0|[1-9][0-9]*)" + (r"(\.[0-9]+)?([eE][+-]?[0-9]+)?/" if kind == "number" else "/")

    def _listed(self, schema: Schema, types: Any) -> str:
        values = [schema["const"]] if "const" in schema else list.copy(schema["enum"])
        strings = [each for each in values if isinstance(each, str) and QUOTE not in each]
        if not strings or len(strings) + values.count(None) < len(values):
            return self._json(schema)
        # Use one terminal, since the parser takes at most 2,000 alternatives.
        choices = self._rule(" | ".join(self._terms.text(each) or '""' for each in strings), "CHOICE")
        return f"{self._quote} {choices} {self._quote}" + ' | "null"' * (None in values and "null" in types)

    def _string(self, schema: Schema) -> str:
        least, most = _bounds(schema, "Length")
        characters = f"/(?s:.{_times(least, most)})/ & ~(/(?s:.*)/ {self._terms.text(QUOTE)} /(?s:.*)/)"
        return f"{self._quote} {self._rule(characters, 'TEXT') if most else ''} {self._quote}"

    def _array(self, schema: Schema) -> str:
        least, most = _bounds(schema, "Items")
        if not most:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        others = f'("," {item}){_times(max(least - 1, 0), most - 1)}' if most > 1 else ""
        return f'"[" ({item} {others}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        """Members are sorted as in the chat template. Beside named ones, others need `additionalProperties`."""
        required = list.copy(schema.get("required", []))
        unnamed = schema.get("additionalProperties", not schema.get("properties"))
        members = dict.fromkeys(required, schema.get("additionalProperties", True)) | schema.get("properties", {})
        # The members from some key on: as the first, or after another member. `is_optional` says that none need come.
        first, later, is_optional = "", "", True
        if unnamed is not False:
            taken = "".join(f" & ~{self._terms.text(f'{key}:')}" for key in members)
            member = f"{self._rule(f'/{_BARE_KEY}:/{taken}', 'KEY')} {self._value(unnamed)}"
            later = self._rule(f'("," {member})*')
            first = self._rule(f"{member} {later}")
        for key in sorted(members, key=str.lower, reverse=True):
            member = f"{self._key(key)} {self._value(members[key])}"
            is_required = key in required
            first = self._rule(f"{member} {later}" + (f" | {first}" if first and not is_required else ""))
            later = self._rule(f'("," {member}){"" if is_required else "?"} {later}')
            is_optional &= not is_required
        return f'"{{" {first}{"?" if first and is_optional else ""} "}}"'

    def _key(self, key: str) -> str:
        is_bare = re.fullmatch(_BARE_KEY, key)
        return self._terms.text(f"{key if is_bare else json.dumps(key, ensure_ascii=False)}:")

    def _json(self, schema: Schema) -> str:
        return self._terms.json(standalone(schema, self._root))


def _bounds(schema: Schema, name: str) -> tuple[int, int]:
    least, most = (operator.index(schema.get(key, end)) for key, end in ((f"min{name}", 0), (f"max{name}", _UNBOUNDED)))
    if not 0 <= least <= min(most, _UNBOUNDED):
        raise ValueError(f"no value has a min{name} of {least} and a max{name} of {most}")
    return least, most


def _times(least: int, most: int) -> str:
    return f"{{{least},{most if most < _UNBOUNDED - 1 else ''}}}"
