"""Lists of NAME=PATH, as `--lora_modules` and `--critics` take them."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_NAME = re.compile(r"[\w.:/@+-]{1,128}")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name[:140]!r} is no name. Use up to 128 letters, digits and any of _.:/@+-")
    return name


def as_entries(value: Any) -> list[str]:
    """Return NAME=PATH entries, given those, a mapping, or vLLM's JSON objects with a `name` and a `path`."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [_pair(str(entry)) for entry in (value if isinstance(value, list | tuple) else [value])]
    names = [checked_name(str(name)) for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The name {twice[0]} is given twice. Rename one")
    if empty := [name for name, path in pairs if not (isinstance(path, str | os.PathLike) and str(path).strip())]:
        raise ValueError(f"{empty[0]} has no path. Give each as NAME=PATH")
    return [f"{name}={path}" for name, path in pairs]


def by_name(entries: Iterable[str]) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in entries)


def with_paths(entries: Iterable[str], change: Callable[[str], str]) -> list[str]:
    return [f"{name}={change(path)}" for name, path in by_name(entries).items()]


def absolute_if_local(path: str) -> str:
    """Return a path that means the same in another working directory. A hub id stays as it is."""
    return os.path.abspath(expanded) if os.path.exists(expanded := os.path.expanduser(path)) else path


def _pair(entry: str) -> tuple[Any, Any]:
    if entry.startswith("{"):
        fields = json.loads(entry)
        return fields.get("name", ""), fields.get("path")
    name, _, path = entry.partition("=")
    return name, path
