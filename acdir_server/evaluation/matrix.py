"""A matrix file: named settings by named tasks. Its keys are the flags of `acdir eval`."""

import difflib
import itertools
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from acdir_server.errors import UsageError
from acdir_server.evaluation.options import LOCAL_OPTIONS, URL_OPTIONS, ClientOptions, Plan, TaskName, TaskOptions
from acdir_server.options import NAMED_PATH_OPTIONS, PATH_OPTIONS, EngineOptions
from acdir_server.settings import explain
from acdir_server.settings.introspection import field_names
from acdir_server.settings.named_paths import as_entries, with_paths

FORMAT_VERSION = 1
OPTION_MODELS: tuple[type[BaseModel], ...] = (TaskOptions, ClientOptions, EngineOptions)
_FIELD_BY_KEY = {
    key: name for model in OPTION_MODELS for name, info in model.model_fields.items() for key in field_names(name, info)
}
_PATHS = ("data", "fewshot_data", "plugins", *PATH_OPTIONS)


class _Setting(BaseModel):
    """A `[settings.NAME]` table. Keys that are not declared here are flags."""

    model_config = ConfigDict(extra="allow")

    sweep: dict[str, list[Any] | dict[str, list[Any]]] = {}
    tasks: list[str] | None = None
    baseline: str | None = None
    published: dict[str, float] = {}

    def sweeps(self) -> dict[tuple[str, ...], list[Any]]:
        """Return the values by flag, or by flag and key, as for `sweep.plugin_options.NAME`."""
        nested = {name: each if isinstance(each, dict) else {"": each} for name, each in self.sweep.items()}
        return {(name, key) if key else (name,): values for name in nested for key, values in nested[name].items()}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int = Field(FORMAT_VERSION, le=FORMAT_VERSION)
    output: str | None = None
    baseline: str | None = None
    defaults: dict[str, Any] = {}
    tasks: dict[str, dict[str, Any]] = Field(min_length=1)
    settings: dict[str, _Setting] = Field(min_length=1)


@dataclass(frozen=True)
class Cell:
    task: str
    setting: str  # Shared by all cells of a sweep.
    point: str  # The swept values; empty without a sweep.
    plan: Plan
    baseline: str | None
    published: float | None
    swept: dict[str, Any] = field(default_factory=dict)  # The values of `point`, by flag.

    @property
    def name(self) -> str:
        return f"{self.setting}@{self.point}" if self.point else self.setting

    @property
    def folder(self) -> Path:
        return Path(_folder_name(self.task), _folder_name(self.name))


@dataclass(frozen=True)
class Matrix:
    output: Path
    cells: list[Cell]  # Ordered by setting, so that consecutive cells can share an engine.

    def baseline_of(self, cell: Cell) -> Cell | None:
        """Return the cell's baseline. If the baseline is a sweep, use its point with the same values."""
        names = (cell.baseline, f"{cell.baseline}@{cell.point}") if cell.baseline else ()
        found = (other for other in self.cells if other.task == cell.task and other.name in names)
        return next((other for other in found if other is not cell), None)

    def select(self, names: list[str]) -> list[Cell]:
        """Return the cells of these settings, points or tasks."""
        known = {name for cell in self.cells for name in (cell.setting, cell.name, cell.task)}
        if unknown := [name for name in names if name not in known]:
            raise UsageError(f"--only {unknown[0]} is not in the matrix. Use: {', '.join(sorted(known))}.")
        return [cell for cell in self.cells if {cell.setting, cell.name, cell.task}.intersection(names)]


def read_matrix(path: Path, flags: Mapping[str, Any]) -> Matrix:
    """Read a matrix file. Precedence, highest first: the setting, `flags`, the task, `defaults`."""
    try:
        file = _File.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Give a matrix's TOML file.") from error
    except ValidationError as error:
        raise UsageError(f"{path}: {explain(error)}. It needs [tasks.NAME] and [settings.NAME] tables.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8 ({error}). Correct it.") from error
    cells = [cell for name, setting in file.settings.items() for cell in _cells(path, file, name, setting, flags)]
    folders = [str(cell.folder).lower() for cell in cells]
    if twice := next((folder for folder in folders if folders.count(folder) > 1), None):
        raise UsageError(f"{path}: two cells would share the folder {twice}. Rename one, or remove a repeated value.")
    if not cells:
        raise UsageError(f"{path}: no setting has a task. Remove `tasks = []`.")
    matrix = Matrix(Path(file.output or Path("results", path.stem)).expanduser(), cells)
    for baseline in dict.fromkeys(cell.baseline for cell in cells if cell.baseline):
        if not any(baseline in (cell.setting, cell.name) for cell in cells):
            known = ", ".join(dict.fromkeys(cell.name for cell in cells))
            raise UsageError(f"{path}: the baseline {baseline!r} is no setting. Use one of: {known}.")
    return matrix


def _cells(path: Path, file: _File, name: str, setting: _Setting, flags: Mapping[str, Any]) -> Iterator[Cell]:
    place = f"{path}, [settings.{name}]"
    if unknown := [task for task in (*(setting.tasks or ()), *setting.published) if task not in file.tasks]:
        raise UsageError(f"{place}: there is no [tasks.{unknown[0]}]. Use one of: {', '.join(file.tasks)}.")
    sweeps = setting.sweeps()
    if not all(sweeps.values()):
        raise UsageError(f"{place}: a sweep has no values. Give it some, or remove it.")
    defaults = _flags(file.defaults, f"{path}, [defaults]", path)
    baseline = file.baseline if setting.baseline is None else setting.baseline
    for values in itertools.product(*sweeps.values()):
        own, swept = _flags(setting.model_extra or {}, place, path), {}
        for (flag, *key), value in zip(sweeps, values, strict=True):
            one = _flags({flag: {key[0]: value} if key else value}, place, path)
            own, swept[key[0] if key else next(iter(one))] = _merged(own, one), value
        for task in file.tasks if setting.tasks is None else setting.tasks:
            given = _flags(file.tasks[task], f"{path}, [tasks.{task}]", path)
            if "task" not in given:
                given["task"] = task if "data" not in given or task in get_args(TaskName) else "file"
            try:
                plan = _plan(_merged(defaults, given, flags), own)
            except (ValidationError, UsageError) as error:
                cause = explain(error) + "." if isinstance(error, ValidationError) else error
                raise UsageError(f"{place} with [tasks.{task}]: {cause}") from error
            yield Cell(task, name, shown(list(values)), plan, baseline, setting.published.get(task), swept)


def _plan(inherited: dict[str, Any], own: dict[str, Any]) -> Plan:
    """Return a cell's plan. A local cell inherits no URL options, and a URL cell no local options."""
    foreign = LOCAL_OPTIONS if {**inherited, **own}.get("url") else URL_OPTIONS
    if foreign is URL_OPTIONS and {**inherited, **own}.get("lora_modules"):
        foreign = tuple(name for name in foreign if name != "model")
    given = _merged({name: value for name, value in inherited.items() if name not in foreign}, own)
    task, client, engine = ({name: given[name] for name in given if name in m.model_fields} for m in OPTION_MODELS)
    return Plan(TaskOptions(**task), ClientOptions(**client), EngineOptions(**engine))


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers; the last wins. `plugin_options` merge by key, as tasks and settings may each set some."""
    merged = {name: value for layer in layers for name, value in layer.items()}
    given = [layer["plugin_options"] for layer in layers if "plugin_options" in layer]
    if len(given) > 1:
        parsed = [EngineOptions(plugin_options=each).plugin_options for each in given]
        merged["plugin_options"] = {key: value for each in parsed for key, value in each.items()}
    return merged


def _flags(table: Mapping[str, Any], place: str, path: Path) -> dict[str, Any]:
    flags = {}
    for key, value in table.items():
        name = _FIELD_BY_KEY.get(key.replace("-", "_"))
        if name is None:
            close = difflib.get_close_matches(key, _FIELD_BY_KEY, n=1, cutoff=0.5)
            hint = f"Did you mean {close[0]}?" if close else "Use the flags of `acdir eval`."
            raise UsageError(f"{place}: {key} is not an option. {hint}")
        if name in ("allow_code_execution", "allow_unconfined_code"):
            raise UsageError(f"{place}: a file cannot allow code to run. Give --{name} to the command.")
        flags[name] = _resolve_paths(path, value) if name in _PATHS else value
        if name in NAMED_PATH_OPTIONS:
            with suppress(ValueError):  # The options' own check reports it.
                flags[name] = with_paths(as_entries(value), partial(_resolve_paths, path))
    return flags


def _resolve_paths(file: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_resolve_paths(file, each) for each in value]
    return str(file.parent / value) if isinstance(value, str) and value and (file.parent / value).exists() else value


def shown(value: Any) -> str:
    """Return a swept value as it stands in a cell's name."""
    if isinstance(value, list):
        return ",".join(map(shown, value))
    return str(value).lower() if isinstance(value, bool) else str(value) or "none"


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.,@=+-]|^\.", "_", name) or "_"
