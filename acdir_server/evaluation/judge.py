"""Scoring replies with a built-in scorer, a user's plug-in, or by running code."""

import asyncio
import hashlib
import inspect
import json
import numbers
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from string import ascii_uppercase
from typing import Any, Literal

from acdir_server.config.plugins import Plugin, load_plugins, of_kind
from acdir_server.errors import GenerationError, UsageError
from acdir_server.evaluation.options import TaskOptions
from acdir_server.metrics import sandbox, scorers
from acdir_server.metrics.extraction import after_reasoning
from acdir_server.metrics.item import Item
from acdir_server.metrics.public_sets import EVALPLUS_TASKS, REASONING_TASKS
from acdir_server.metrics.published_letters import published_letter
from acdir_server.metrics.record import Row
from acdir_server.metrics.scorers import SCORERS, Score
from acdir_server.metrics.verdicts import score_reply
from acdir_server.options import EngineOptions

BUILT_IN = (*SCORERS, "likelihood", "code")
_PROGRAMS_AT_ONCE = min(os.cpu_count() or 1, 8)
_EVALPLUS_LIMITS = {"code_timeout_s": 60, "code_memory_gib": 4.0}
_PARSING = threading.Lock()  # Neither `ast.parse` in Python 3.11 nor `warnings.catch_warnings` is safe in threads.


class ScorerError(GenerationError):
    """The scorer failed on a reply, which is therefore neither right nor wrong."""


class Judge:
    """A callable that scores a reply to a problem. `engine` supplies `plugins` and `plugin_options`."""

    def __init__(self, scorer: str, options: TaskOptions, engine: EngineOptions, items: Sequence[Item] = ()) -> None:
        """If the scorer reads rows, those of `items` become a part of its version."""
        if options.task in EVALPLUS_TASKS:
            options = options.model_copy(update=_EVALPLUS_LIMITS | options.model_dump(exclude_unset=True))
        self._guards = _code_guards(options) if scorer == "code" else sandbox.CONFINED
        self.name, self._task = scorer, options.task
        self._limits = sandbox.Limits(options.code_timeout_s, options.code_memory_gib)
        self._programs = ThreadPoolExecutor(_PROGRAMS_AT_ONCE)
        self._plugin = scorer_plugin(scorer, engine)
        self._options = self._plugin.options(engine.plugin_options) if self._plugin else None
        # Stored replies are scored again when this version changes.
        self.version = self._plugin.sha256[:16] if self._plugin else str(scorers.VERSION)
        self._row_parameter = _row_parameter(self._plugin)
        if self._row_parameter:
            self.version += f", rows {rows_digest(items)}"
        if options.subject_field:  # Scoring a stored reply again also files it under its subject.
            self.version += f", by {options.subject_field}"
        if options.list_answers and not self._plugin:
            self.version += f", {options.list_answers}"
        if scorer == "code":
            self.version += f", {self._limits.seconds} s, {self._limits.memory_gib:g} GiB"

    def identity(self) -> dict[str, Any]:
        own = self._options.model_dump(mode="json", exclude_defaults=True) if self._options else None
        return {"scorer_version": self.version, **({"scorer_options": own} if own else {})}

    def __call__(self, reply: str, item: Item, starts_in_thought: bool = False) -> Score:
        if item.reply_end:
            reply = (reply.lstrip() if item.reply_end.isspace() else reply).partition(item.reply_end)[0]
        if self._plugin:
            return self._ask_plugin(self._plugin, reply, item)
        reply = after_reasoning(reply, starts_in_thought)
        if self.name == "code" and item.code:
            with _PARSING:
                programs = item.code.programs(reply)
            try:
                failure = sandbox.run_program(programs, self._limits, self._guards)
            except OSError as error:
                raise ScorerError(f"The reply's code could not be run: {error}.") from error
            return Score(float(failure is None), failure or "passed")
        found = score_reply(self.name, reply, item)
        if self._task in REASONING_TASKS:
            is_right = published_letter(self._task, reply) in item.references
            return Score(found.score, found.extracted, {**found.metrics, "acc_official": float(is_right)})
        return found

    async def score(self, reply: str, item: Item, starts_in_thought: bool = False) -> Score:
        """Score a reply. Code runs in a thread; other scorers stay here, as math-verify needs the main thread."""
        if self.name == "code":
            return await asyncio.get_running_loop().run_in_executor(
                self._programs, self, reply, item, starts_in_thought
            )
        return self(reply, item, starts_in_thought)

    def _ask_plugin(self, plugin: Plugin, reply: str, item: Item) -> Score:
        arguments = [reply, list(item.references), *([self._options] if self._options is not None else [])]
        keywords = {}
        match self._row_parameter:
            case "keyword":
                keywords["row"] = Row(item.row)
            case "for references":
                arguments[1] = Row(item.row)
            case int(place):
                arguments.insert(place, Row(item.row))
        try:
            given = plugin.module.score(*arguments, **keywords)
        except (Exception, SystemExit) as error:  # User code can raise anything.
            raise ScorerError(f"The scorer {plugin.name} raised {type(error).__name__}: {error}") from error
        found = given if isinstance(given, Score) else Score(given)
        if not all(map(_is_share, (found.score, *found.metrics.values()))):
            raise ScorerError(f"The scorer {plugin.name} returned {given!r:.80}, not a bool or a number from 0 to 1.")
        extracted = None if found.extracted is None else str(found.extracted)
        return Score(float(found.score), extracted, {str(name): float(each) for name, each in found.metrics.items()})


def _row_parameter(plugin: Plugin | None) -> int | Literal["keyword", "for references"] | None:
    """Return how the scorer takes `row`: as one more argument, in place of `references`, by keyword, or not at all."""
    try:
        parameters = inspect.signature(plugin.module.score).parameters if plugin else {}
    except (TypeError, ValueError):  # The callable has no signature.
        return None
    if "row" not in list(parameters)[1:] or parameters["row"].kind == inspect.Parameter.VAR_POSITIONAL:
        return None
    place = list(parameters).index("row")
    if place >= 3 or parameters["row"].kind == inspect.Parameter.KEYWORD_ONLY:
        return "keyword"
    return "for references" if place == 1 and "references" not in parameters else place


def reads_rows(scorer: str | None, engine: EngineOptions) -> bool:
    """Return whether the scorer names `row`, and so needs no references."""
    return _row_parameter(scorer_plugin(scorer, engine)) is not None


def rows_digest(items: Sequence[Item]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(sorted(item.row.items()), default=str).encode())
    return digest.hexdigest()[:16]


def _code_guards(options: TaskOptions) -> sandbox.Guards:
    """Return the sandbox guards for generated code, or raise a `UsageError` if code may not run."""
    if not options.allow_code_execution:
        raise UsageError(
            "This task is scored by running the code that the model writes. Add --allow_code_execution, "
            "after reading in docs/reference/tasks.md what the sandbox does not protect against."
        )
    try:
        return sandbox.choose_guards(options.allow_unconfined_code)
    except sandbox.UnconfinedError as error:
        raise UsageError(
            f"This system cannot confine generated code ({error}), so a program could change your files. The sandbox "
            "needs Linux 5.13 or newer with Landlock enabled, and libseccomp 2.5. In a disposable container or "
            "machine, add --allow_unconfined_code."
        ) from error


def _is_share(value: Any) -> bool:
    value = value.item() if getattr(value, "shape", None) == () else value  # NumPy's and PyTorch's scalars.
    return isinstance(value, numbers.Real) and 0 <= float(value) <= 1


def score_likelihoods(values: Sequence[float], item: Item) -> Score:
    """Score the likeliest letter or, among texts, the likeliest per character, which is lm-eval's `acc_norm`."""

    def best(weighed: Sequence[float]) -> str:
        return ascii_uppercase[max(range(len(weighed)), key=weighed.__getitem__)]

    likeliest = best(values)
    acc = float(likeliest in item.references)
    if all(text == f" {letter}" for text, letter in zip(item.continuations, ascii_uppercase, strict=False)):
        return Score(acc, likeliest)
    lengths = [max(len(text) - 1, 1) for text in item.continuations]  # Without each continuation's leading space.
    per_character = best([value / length for value, length in zip(values, lengths, strict=True)])
    acc_norm = float(per_character in item.references)
    return Score(acc_norm, per_character, {"acc_norm": acc_norm, "acc": acc})


def scorer_plugin(scorer: str | None, engine: EngineOptions) -> Plugin | None:
    """Return the scorer's plug-in, or None for a built-in scorer."""
    plugins = of_kind(load_plugins(engine.plugins), "scorer", BUILT_IN)
    if scorer not in (None, *BUILT_IN, *plugins):
        known = ", ".join([*BUILT_IN, *plugins])
        raise UsageError(f"--scorer {scorer!r} is unknown. Use {known}, or load your own with --plugins FILE.")
    return plugins.get(scorer or "")


def without_scorer_options(scorer: str | None, engine: EngineOptions) -> EngineOptions:
    """Return the options without the scorer's own `plugin_options`, which an engine or a server would refuse."""
    if not engine.plugin_options or (plugin := scorer_plugin(scorer, engine)) is None:
        return engine
    loaded = load_plugins(engine.plugins)
    selected = [
        loaded[name] for name in (engine.remask_method, engine.unmask_policy, engine.algorithm) if name in loaded
    ]
    shared = {key for each in selected for key in each.option_names}
    kept = {key: value for key, value in engine.plugin_options.items() if key not in plugin.option_names - shared}
    return EngineOptions(**engine.named() | {"plugin_options": kept or None})
