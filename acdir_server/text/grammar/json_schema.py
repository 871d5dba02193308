"""Rewriting schemas from pydantic, Zod and the OpenAI SDK into keywords that llguidance can enforce.

A rewrite may admit fewer values than the original, but never more.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from acdir_server.text.grammar.limits import SCHEMA_DEPTH
from acdir_server.text.grammar.numbers import adapt_numbers, listed
from acdir_server.text.grammar.validation import LOOK_AROUND, first_error
from acdir_server.text.schema_references import ANNOTATIONS, Schema, resolved, target

_IN_VALUES = ("properties", "patternProperties")
_DIRECT = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")

_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_DOMAIN = r"([a-z0-9]{1,30}(-[a-z0-9]{1,30})?\.){1,3}[a-z]{2,24}"
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NARROWER_FORMATS = {
    **dict.fromkeys(("uri-reference", "iri", "iri-reference", "url", "multi-host-uri"), "uri"),
    **{"idn-email": "email", "name-email": "email", "idn-hostname": "hostname", "ipvanyaddress": "ipv4"},
}
_FREE_FORMATS = ("password", "binary", "path", "file-path", "directory-path")  # Any string matches these formats.
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"),
    "uuid": _UUID % "[1-8]",
    "date": r"^[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)$",
    "email": rf"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_DOMAIN}$",
    "emoji": r"^\p{Extended_Pictographic}+$",
    "hostname": f"^{_DOMAIN}$",
    "duration": r"^P(\d+W|\d+D|(\d+D)?T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))$",
}


def adapt_schema(original: Schema) -> Schema:
    root = copy.deepcopy(original)
    root.pop("x-guidance", None)  # llguidance's own options.
    reached: dict[int, tuple[Schema, int]] = {}
    _measure_depth(root, root, 0, reached)
    schemas = [schema for schema, _ in reached.values()]
    for schema in schemas:
        _adapt_property_names(schema, root)
    for schema in schemas:
        adapt_numbers(schema)
        _adapt_format(schema)
        _adapt_trivial_keywords(schema)
    for schema in schemas:
        _adapt_any_of(schema)
        _adapt_one_of(schema, root)
    return root


def _measure_depth(schema: Schema, root: Schema, above: int, reached: dict[int, tuple[Schema, int]]) -> int:
    """Return this subschema's depth, and record every subschema in `reached`. A cycle counts once."""
    if id(schema) not in reached and above < SCHEMA_DEPTH:
        reached[id(schema)] = (schema, 0)
        below = [_measure_depth(each, root, above + 1, reached) for each in _children(schema, root)]
        reached[id(schema)] = (schema, 1 + max(below, default=0))
    depth = reached.get(id(schema), (schema, 1))[1]
    if above + depth > SCHEMA_DEPTH:
        raise ValueError(f"it nests deeper than {SCHEMA_DEPTH} levels, counted through $ref")
    return depth


def _children(schema: Schema, root: Schema) -> Iterator[Schema]:
    groups = [list(schema[name].values()) for name in _IN_VALUES if isinstance(schema.get(name), dict)]
    groups += [each if isinstance(each := schema.get(name), list) else [each] for name in _DIRECT]
    return (each for each in itertools.chain([target(schema, root)], *groups) if isinstance(each, dict))


def _adapt_property_names(schema: Schema, root: Schema) -> None:
    """Turn the key type of a dict or record into `properties` or `patternProperties`."""
    names = resolved(schema.get("propertyNames"), root)
    if not (names is True or isinstance(names, dict)):
        return
    rules = {} if names is True else {key: each for key, each in names.items() if key not in ANNOTATIONS}
    if rules.get("type") == "string":
        del rules["type"]
    values = schema.get("additionalProperties", True)
    if rules:
        if schema.get("patternProperties") or schema.get("properties"):
            return
        choices = [listed(each) for each in _alternatives(rules, root, set())]
        if all(choices):
            keys = [key for key in itertools.chain(*choices) if isinstance(key, str) and not first_error(key, rules)]
            schema["properties"] = dict.fromkeys(keys, values)
        elif pattern := _key_pattern(rules):
            schema["patternProperties"] = {pattern: values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _key_pattern(rules: Schema) -> Any:
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules.keys() <= {"pattern", "format"}:
        pattern = rules.get("pattern") or _FORMAT_PATTERNS.get(str(rules.get("format")))
        return pattern if isinstance(pattern, str) else None
    return None


def _adapt_format(schema: Schema) -> None:
    if not isinstance(name := schema.get("format"), str):
        return
    name = schema["format"] = _NARROWER_FORMATS.get(name, name)
    if name in _FORMAT_PATTERNS and _looks_around(schema):  # Zod's patterns for these formats use look-around.
        schema["pattern"] = _FORMAT_PATTERNS[name]
        del schema["format"]
    elif name not in _ENFORCED_FORMATS:
        if name in _FORMAT_PATTERNS:
            schema.setdefault("pattern", _FORMAT_PATTERNS[name])
        # Zod names its own formats, and gives a pattern for each, or several in `allOf`.
        if name in _FREE_FORMATS or schema.keys() & {"pattern", "allOf"}:
            del schema["format"]


def _adapt_trivial_keywords(schema: Schema) -> None:
    for name in ("discriminator", "deprecated", "nullable"):  # llguidance refuses a recursive `$ref` beside these.
        schema.pop(name, None)
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if schema.get("not") in ({}, True):  # Zod's `never`.
        del schema["not"]
        schema["enum"] = []


def _adapt_any_of(schema: Schema) -> None:
    """Drop a branch with look-around if one for numbers remains. pydantic's `Decimal` is such a string or a number."""
    branches = schema.get("anyOf")
    if isinstance(branches, list) and any(isinstance(each, dict) and each.get("type") == "number" for each in branches):
        schema["anyOf"] = [each for each in branches if not _looks_around(each)]


def _looks_around(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(LOOK_AROUND.search(str(schema.get("pattern", ""))))


def _adapt_one_of(schema: Schema, root: Schema) -> None:
    """Turn `oneOf` into `anyOf` if types or tags tell its branches apart. A tag becomes required, default or not."""
    if not isinstance(schema.get("oneOf"), list) or "anyOf" in schema:
        return
    branches = [_alternatives(each, root, set()) for each in schema["oneOf"]]
    tags = []
    for first, second in itertools.combinations(branches, 2):
        for one, other in itertools.product(first, second):
            if _types(one) & _types(other) and not _differ(one, other):
                if (tag := _discriminator(one, other, root)) is None:
                    return
                tags += [(one, tag), (other, tag)]
    for branch, tag in tags:
        if isinstance(required := branch.setdefault("required", []), list) and tag not in required:
            required.append(tag)
    schema["anyOf"] = schema.pop("oneOf")


def _alternatives(schema: Any, root: Schema, seen: set[int]) -> list[Schema]:
    """Return a schema's branches, flattening nested unions. An empty schema stands for an unknown branch."""
    schema = resolved(schema, root)
    if not isinstance(schema, dict) or id(schema) in seen:
        return [{}]
    seen.add(id(schema))
    inner = None if "properties" in schema else schema.get("oneOf") or schema.get("anyOf") or schema.get("allOf")
    if not isinstance(inner, list):
        return [schema]
    return [each for branch in inner for each in _alternatives(branch, root, seen)]


def _types(schema: Schema) -> set[str]:
    given = schema.get("type", ["null", "boolean", "number", "string", "array", "object"])
    return {"number" if each == "integer" else str(each) for each in (given if isinstance(given, list) else [given])}


def _differ(one: Any, other: Any) -> bool:
    """Return whether both schemas list their values, and share none."""
    first, second = (listed(each) if isinstance(each, dict) else [] for each in (one, other))
    return bool(first and second) and not any(each in second for each in first)


def _discriminator(one: Schema, other: Schema, root: Schema) -> str | None:
    """Return a property whose values distinguish two objects, preferring one that is already required."""
    first, second = one.get("properties"), other.get("properties")
    if _types(one) & _types(other) != {"object"} or not (isinstance(first, dict) and isinstance(second, dict)):
        return None
    tags = [name for name in first if _differ(resolved(first[name], root), resolved(second.get(name), root))]
    return min(tags, key=lambda name: name not in (one.get("required") or ()), default=None)
