"""Following a JSON schema's `$ref`s. Other references than JSON pointers are left to llguidance."""

import json
import re
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "deprecated"}
_MAX_HOPS = 256  # Ends a cycle of references.


def target(schema: Schema, root: Schema) -> Any:
    """Return what the schema's `$ref` points to, or None."""
    if not _is_pointer(reference := schema.get("$ref")):
        return None
    found: Any = root
    for part in unquote(str(reference)).split("/")[1:]:
        entries = {str(index): each for index, each in enumerate(found)} if isinstance(found, list) else found
        found = entries.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(entries, dict) else None
    return found


def resolved(schema: Any, root: Schema) -> Any:
    """Follow references that have nothing but annotations and definitions beside them. A broken one gives None."""
    for _ in range(_MAX_HOPS):
        if not (isinstance(schema, dict) and schema.keys() - ANNOTATIONS - {"$defs", "definitions"} == {"$ref"}):
            break
        schema = target(schema, root)
    return schema


def standalone(schema: Schema, root: Schema) -> Schema:
    """Return a part of `root` as a schema of its own. If the part has references, it takes all of `root` along."""
    if schema is root or '"$ref"' not in json.dumps(schema):
        return schema
    return _rebased(schema) | {"$defs": {"whole": _rebased(root)}}


def _rebased(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebased(each) for each in value]
    if not isinstance(value, dict):
        return value
    rebased = {key: _rebased(each) for key, each in value.items()}
    if _is_pointer(value.get("$ref")):
        rebased["$ref"] = "#/$defs/whole" + value["$ref"][1:]
    return rebased


def _is_pointer(reference: Any) -> bool:
    return isinstance(reference, str) and bool(re.match("#(/|$)", reference))
