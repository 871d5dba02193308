"""`acdir chat`: one answer or a conversation, from a server or from an engine in this process."""

import argparse
import contextlib
import logging
import os
import sys

from acdir_server.chat.options import ChatOptions
from acdir_server.commands.flags import add_model_flags, read_flags
from acdir_server.errors import UsageError
from acdir_server.options import CHOICE_OPTIONS, EngineOptions
from acdir_server.settings import DecodingSettings
from acdir_server.utils.logs import LOG_LEVEL_VARIABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acdir chat [flags] [PROMPT]"
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="Answer this and exit. Default: piped input, else a conversation."
    )
    add_model_flags(parser, ChatOptions, "chat")
    add_model_flags(parser, DecodingSettings, "decoding")
    skipped = (*DecodingSettings.model_fields, *CHOICE_OPTIONS)
    add_model_flags(parser, EngineOptions, "model and device (without --url)", skip=skipped)


def run(args: argparse.Namespace) -> int:
    options, engine = read_flags(args, ChatOptions), read_flags(args, EngineOptions)
    prompt = _prompt(args.prompt)

    from rich.console import Console

    from acdir_server.chat.session import Session
    from acdir_server.chat.sources import open_source

    if not os.environ.get(LOG_LEVEL_VARIABLE):
        logging.getLogger("acdir_server").setLevel(logging.WARNING)
    with contextlib.closing(open_source(options, engine)) as source:
        session = Session(source, options, Console())
        if prompt is None:
            session.converse()
        else:
            session.answer(prompt)
    return 0


def _prompt(given: str | None) -> str | None:
    if given is None and sys.stdin.isatty():
        return None
    prompt = (sys.stdin.buffer.read() if given is None else os.fsencode(given)).decode(errors="replace").strip()
    if not prompt:
        raise UsageError("The prompt is empty. Give one as an argument or on standard input.")
    return prompt
