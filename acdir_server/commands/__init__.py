"""The `acdir` command. A subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`.

Only the chosen module is imported, and heavy imports such as torch go inside `run`, so that `--help` is quick.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from acdir_server.version import __version__

# A command's module has the command's name, with underscores for dashes.
COMMANDS = {
    "serve": "Serve a model behind the OpenAI API.",
    "chat": "Talk to a model in the terminal, and watch its canvas fill.",
    "eval": "Score a task, in this process or against an OpenAI endpoint.",
    "matrix": "Run settings by tasks, and compare them in a table and a plot.",
    "bench": "Measure speed against the card's physical limit, or compare two settings.",
    "stats": "Summarise a stats log by setting.",
    "merge": "Write a checkpoint with a LoRA adapter folded in.",
    "train-actor": "Fine-tune a diffusion model, make one from an autoregressive model, or train a drafter.",
    "train-critic": "Train a critic for an actor, from questions with or without answers.",
    "train-demo": "Train the small demo model from nothing.",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="acdir", description="Diffusion LLMs with critic remasking.")
    parser.add_argument("--version", action="version", version=f"acdir {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    if arguments[0].replace("_", "-") in COMMANDS:
        arguments[0] = arguments[0].replace("_", "-")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == arguments[0]:
            _module(name).add_arguments(subparser)
    args, unknown = parser.parse_known_args(arguments)
    return _run(arguments[0], commands.choices[arguments[0]], args, unknown)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


def _run(name: str, parser: argparse.ArgumentParser, args: argparse.Namespace, unknown: list[str]) -> int:
    from pydantic import ValidationError

    from acdir_server.commands.flags import explain_unknown
    from acdir_server.errors import CheckpointError, EngineStoppedError, GenerationError, RequestError, UsageError
    from acdir_server.metrics.records import DataError
    from acdir_server.settings import explain
    from acdir_server.utils.logs import set_up_logging

    try:
        if unknown:
            raise UsageError(explain_unknown(parser, unknown))
        set_up_logging()
        if isinstance(sys.stdout, io.TextIOWrapper):  # Do not lose the output to a name that the locale cannot encode.
            sys.stdout.reconfigure(errors="backslashreplace")
        return _module(name).run(args)
    except (UsageError, CheckpointError, RequestError, DataError) as error:
        message, status = str(error), 2
    except ValidationError as error:
        message, status = explain(error), 2
    except (EngineStoppedError, GenerationError) as error:
        message, status = str(error), 1
    except BrokenPipeError:  # As under `| head`. Redirect stdout, or the flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    print(f"acdir {name}: error: {message}", file=sys.stderr)
    return status
