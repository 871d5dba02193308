"""Loading users' rules, policies, samplers and scorers. Only flags and installed packages can name code.

A plug-in is a module, named by its file's stem or its entry point. It defines one or more of:

    build(critic[, path, ...]) -> Rule        a `remask_method`
    policy: Policy                            an `unmask_policy`
    decode(canvas), a generator               an `algorithm`
    score(reply, references[, options])       a `--scorer`
    Options: type[pydantic.BaseModel]         the keys of `plugin_options` that it takes
"""

import hashlib
import importlib
import importlib.metadata
import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from acdir_server.errors import RequestError, UsageError
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.settings import MAX_NAME_LENGTH, canonical_name, explain
from acdir_server.settings.introspection import field_names

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "acdir.plugins"
BUILD_PARAMETERS = ("path", "device", "dtype", "card")  # What `build` may name after the critic.
Kind = Literal["rule", "policy", "sampler", "scorer"]
_ATTRIBUTES: dict[Kind, str] = {"rule": "build", "policy": "policy", "sampler": "decode", "scorer": "score"}


@dataclass(frozen=True)
class Plugin:
    name: str  # In lower case, with underscores for dashes.
    module: ModuleType
    sha256: str  # The hash of the source file.

    def provides(self, kind: Kind) -> bool:
        if kind == "sampler":  # Another kind of plug-in may have a plain helper of this name.
            return inspect.isgeneratorfunction(getattr(self.module, _ATTRIBUTES[kind], None))
        return hasattr(self.module, _ATTRIBUTES[kind])

    @property
    def build_parameters(self) -> list[str]:
        """The parameters that `build` requires after the critic. One with a default keeps its default."""
        try:
            parameters = list(inspect.signature(self.module.build).parameters.values())[1:]
        except (AttributeError, TypeError, ValueError):  # There is no `build`, or it has no signature.
            return []
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        return [each.name for each in named if each.default is each.empty]

    @property
    def option_names(self) -> set[str]:
        model = getattr(self.module, "Options", None)
        return {each for item in model.model_fields.items() for each in field_names(*item)} if model else set()

    def options(self, given: Mapping[str, Any]) -> BaseModel | None:
        """Return this plug-in's validated keys of `plugin_options`, or None if it defines no `Options`."""
        if not hasattr(self.module, "Options"):
            return None
        own = self.option_names
        try:
            return self.module.Options.model_validate({key: value for key, value in given.items() if key in own})
        except ValidationError as error:
            raise RequestError(f"plugin_options of {self.name}: {explain(error)}.", "plugin_options") from error

    def effective_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return this plug-in's options as JSON that a request can resend: the given keys, plus defaults."""
        options = self.options(given)
        defaults = options.model_dump(mode="json", by_alias=True, exclude=options.model_fields_set) if options else {}
        return defaults | {key: value for key, value in given.items() if key in self.option_names}


def load_plugins(sources: Sequence[str] = ()) -> dict[str, Plugin]:
    """Return the installed plug-ins and those in `--plugins`, by name. Files are read again at every call."""
    plugins = {}
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            plugin = _load(entry.name, entry.module, importlib.import_module)
            plugins[plugin.name] = plugin
        except UsageError as error:  # A broken plug-in that no flag named must not stop every command.
            log.warning("Leaving out an installed plug-in. %s", error)
    named: dict[str, str] = {}
    for source in dict.fromkeys(sources):
        if is_file_name(source):
            plugin = _load(Path(source).stem, source, _run_file)
        else:
            plugin = _load(source.rpartition(".")[2], source, _import_module)
        if named.setdefault(plugin.name, source) != source:
            raise UsageError(f"The plug-ins {named[plugin.name]} and {source} are both {plugin.name}. Rename one.")
        plugins[plugin.name] = plugin
    return plugins


def is_file_name(source: str) -> bool:
    return source.endswith(".py") or os.sep in source


def of_kind(plugins: Mapping[str, Plugin], kind: Kind, built_in: Iterable[str]) -> dict[str, Plugin]:
    """Return the plug-ins of one kind. Built-in names are refused: two methods' rows would share a name."""
    found = {name: plugin for name, plugin in plugins.items() if plugin.provides(kind)}
    if taken := sorted(found.keys() & set(built_in)):
        raise UsageError(f"The plug-in {taken[0]} has the name of a built-in {kind}. Rename its file.")
    return found


def check_options_are_taken(given: Mapping[str, Any], plugins: Iterable[Plugin]) -> None:
    taken = {name for plugin in plugins for name in plugin.option_names}
    if unknown := sorted(given.keys() - taken):
        offer = f"Use {', '.join(sorted(taken))}." if taken else "Select a plug-in that takes it, or leave it out."
        raise RequestError(f"plugin_options: no plug-in in use takes {unknown[0]!r:.80}. {offer}", "plugin_options")


def _load(stem: str, source: str, read: Callable[[str], ModuleType]) -> Plugin:
    name = canonical_name(stem)
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise UsageError(f"The plug-in {source!r} needs a name of 1 to {MAX_NAME_LENGTH} characters. Rename it.")
    try:
        module = read(source)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # User code can raise anything.
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise UsageError(
            f"The plug-in {source} does not load{where} ({type(error).__name__}: {first_line(error)}). Correct it."
        ) from error
    plugin = Plugin(name, module, _sha256(module))
    if not any(map(plugin.provides, _ATTRIBUTES)):
        raise UsageError(
            f"The plug-in {source} defines nothing to use. Define build(critic) for a rule, policy for an unmask "
            "policy, the generator decode(canvas) for a sampler, or score(reply, references) for a scorer."
        )
    if unknown := [each for each in plugin.build_parameters if each not in BUILD_PARAMETERS]:
        raise UsageError(
            f"build() of the plug-in {source} requires {unknown[0]}, which ACDiR does not supply. The first parameter "
            f"is the critic, and the others may be {', '.join(BUILD_PARAMETERS)}."
        )
    model = getattr(module, "Options", BaseModel)
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise UsageError(f"Options in the plug-in {source} is no pydantic model. Derive it from BaseModel.")
    return plugin


def _run_file(source: str) -> ModuleType:
    """Run a plug-in file under a private module name, so `random.py` shadows nothing. It can import its siblings."""
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"The plug-in {source} is no file. Give a .py file, or the name of a module.")
    _extend_path(path.parent)
    module = ModuleType(f"acdir_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Pydantic and dataclasses look the module up by name.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))  # Cached bytecode could miss a quick edit.
    return module


def _import_module(source: str) -> ModuleType:
    _extend_path(Path.cwd())
    return importlib.import_module(source)


def _extend_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _sha256(module: ModuleType) -> str:
    file = getattr(module, "__file__", None)
    return hashlib.sha256(Path(file).read_bytes() if file else b"").hexdigest()
