"""The import hook for two kinds of module whose name is not their file's path.

The folders `networks` and `metrics` lie beside this package, and load as `acdir_server.networks` and
`acdir_server.metrics`. So a user's own `metrics.py` cannot shadow them. Where nothing does, their top-level names give
the very same modules. And the old paths in `moved.py` give what has moved.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from acdir_server.moved import MOVED, RENAMED_ATTRIBUTES

_PACKAGE = "acdir_server"
_SIBLINGS = ("networks", "metrics")
_ROOT = str(Path(__file__).parents[1])


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def use_package_module(name: str) -> None:
    """Called by a sibling folder that was imported under its top-level name."""
    sys.modules[name] = _users_own_folder(name) or _load(name)


def _users_own_folder(name: str) -> ModuleType | None:
    """Python prefers our package even to an earlier folder of that name, if that has no `__init__.py`."""
    entries = [Path(entry).resolve() for entry in sys.path]
    earlier = takewhile(lambda entry: entry != Path(_ROOT).resolve(), entries)
    folders = [str(entry / name) for entry in earlier if any((entry / name).glob("*.py"))]
    if not folders:
        return None
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    return module_from_spec(spec)


def _load(path: str) -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}.{path}")


def _moved_name(path: str, name: str) -> Any:
    """The `__getattr__` of the module at `path`."""
    for old in (path, *(old for old, new in MOVED.items() if new == path)):
        if target := MOVED.get(f"{old}:{name}"):
            module, _, new_name = target.partition(":")
            return getattr(_load(module), new_name)
    raise AttributeError(f"module '{_PACKAGE}.{path}' has no attribute {name!r}")


def _lost_names(path: str) -> bool:
    modules = {old.partition(":")[0] for old in (*MOVED, *RENAMED_ATTRIBUTES) if ":" in old}
    return path in modules or any(MOVED.get(old) == path for old in modules)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, search: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        top, _, path = name.partition(".")
        if top in _SIBLINGS and path and getattr(sys.modules.get(top), "__name__", None) == f"{_PACKAGE}.{top}":
            return ModuleSpec(name, _AliasLoader(name))
        if top != _PACKAGE:
            return None
        if path in MOVED:
            return ModuleSpec(name, _AliasLoader(MOVED[path]))
        spec = PathFinder.find_spec(name, [_ROOT] if path in _SIBLINGS else search)
        if not _lost_names(path):
            return spec
        if spec is None:
            return ModuleSpec(name, _RemovedModuleLoader())
        spec.loader = _SourceWithOldNamesLoader(name, str(spec.origin))
        return spec


class _AliasLoader(Loader):
    """Python returns whatever a module leaves under its name in `sys.modules`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _load(self._path)


class _RemovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        _serve_old_names(module)


class _SourceWithOldNamesLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _serve_old_names(module)


def _serve_old_names(module: ModuleType) -> None:
    path = module.__name__.removeprefix(f"{_PACKAGE}.")
    vars(module)["__getattr__"] = partial(_moved_name, path)
    for name, owner in vars(module).items():
        for old, new in RENAMED_ATTRIBUTES.get(f"{path}:{name}", {}).items():
            setattr(owner, old, getattr(owner, new, None) or property(attrgetter(new)))
