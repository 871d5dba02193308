"""Command-line flags derived from a pydantic model, which also checks their values."""

import argparse
import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from acdir_server.commands.vllm_flags import advice_on
from acdir_server.errors import UsageError
from acdir_server.settings.introspection import admitted_types, field_names, shown_default

Model = TypeVar("Model", bound=BaseModel)
# Treating an empty value as "none" would silently run another model or task.
_NEVER_EMPTY = (
    "adapter_path",
    "drafter_path",
    "tokenizer_path",
    "chat_template",
    "revision",
    "url",
    "data",
    "fewshot_data",
)


def add_model_flags(
    parser: argparse.ArgumentParser, model: type[BaseModel], title: str | None = None, skip: Collection[str] = ()
) -> None:
    """Add a flag for each field not in `skip`, with underscores or dashes. A boolean also gets a `--no-` form.

    A `list` field takes several values. A flag that is not given leaves no attribute on the namespace.
    """
    # Before Python 3.14, argparse mistakes a value such as -1,0,1 or -1e3 for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    group = parser.add_argument_group(title) if title else parser
    for name, field in model.model_fields.items():
        if name in skip:
            continue
        kinds = admitted_types(field.annotation)
        names = field_names(name, field)
        shared: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        forms: list[tuple[dict[str, Any], list[str]]]
        if kinds == [bool]:
            forms = [({"action": "store_true"}, [f"--{alias}" for alias in names])]
            forms.append(({"action": "store_false"}, [f"--no-{alias}" for alias in names]))
        else:
            is_list = any(get_origin(kind) is list for kind in kinds)
            takes = {"metavar": _metavar(kinds), "nargs": "+" if is_list else None}
            forms = [(takes, [f"--{alias}" for alias in names])]
        # The help shows only the first spelling.
        shown = _help(name, field)
        for options, flags in forms:
            for flag in dict.fromkeys(spelling for base in flags for spelling in (base, base.replace("_", "-"))):
                group.add_argument(flag, help=shown, **shared, **options)
                shown = argparse.SUPPRESS


def read_flags(args: argparse.Namespace, model: type[Model]) -> Model:
    """Validate the parsed flags as `model`. `model_fields_set` holds only the flags that were given."""
    given = {name: value for name, value in vars(args).items() if name in model.model_fields and value is not None}
    for name in _NEVER_EMPTY:
        if given.get(name) == "":
            raise UsageError(f"--{name} is empty, as an unset variable would be. Give a value, or leave the flag out.")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise UsageError(" ".join(_problems(error, given))) from error


def explain_unknown(parser: argparse.ArgumentParser, unknown: Sequence[str]) -> str:
    word = next((argument for argument in unknown if argument.startswith("-")), unknown[0]).partition("=")[0]
    if advice := advice_on(word, parser):
        return f"{word} is not an option. {advice}"
    close = difflib.get_close_matches(word, parser._option_string_actions, n=1, cutoff=0.75)
    return f"{word} is not an option. " + (f"Did you mean {close[0]}?" if close else f"See `{parser.prog} --help`.")


def _metavar(kinds: list[Any]) -> str:
    if get_origin(kinds[0]) is Literal:
        return "{" + ",".join(map(str, get_args(kinds[0]))) + "}"
    return {int: "N", float: "X"}.get(kinds[0], "VALUE")


def _help(name: str, field: FieldInfo) -> str:
    parts = [field.description or ""]
    if default := shown_default(field):
        parts.append(f"Default: {default}" + (f"; undo with --no-{name}." if field.default is True else "."))
    if field.is_required():
        parts.append("Required.")
    parts += [f"Also --{alias}." for alias in field_names(name, field)[1:]]
    return " ".join(parts).replace("%", "%%")


def _problems(error: ValidationError, given: dict[str, Any]) -> Iterator[str]:
    for problem in error.errors():
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not problem["loc"]:
            yield f"{message}."
        elif (name := str(problem["loc"][0])) in given:
            yield f"--{name} {given[name]!r}: {message}."
        else:
            yield f"--{name} is required." if problem["type"] == "missing" else f"--{name}: {message}."
