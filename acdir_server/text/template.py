"""A checkpoint's chat template. It is untrusted code, so it runs in Jinja's sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from acdir_server.errors import CheckpointError, RequestError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for a trainer's loss. Rendering keeps its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        # The settings and helpers that templates on the Hugging Face hub are written for.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        helpers = {"raise_exception": _refuse, "strftime_now": time.strftime}
        self.source = source
        self._template = environment.from_string(source, globals={**named_tokens, **helpers})

    @classmethod
    def read(cls, folder: Path, config: Mapping[str, Any], named_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        path = folder / "chat_template.jinja"
        try:
            source = path.read_text(encoding="utf-8") if path.exists() else config.get("chat_template")
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}.get("default")
            return cls(source, named_tokens) if source else None
        except (OSError, ValueError, TypeError, KeyError, jinja2.TemplateError) as error:
            raise CheckpointError(f"The chat template in {folder} is not readable ({error}).") from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        """Render the messages. `variables` are a request's `chat_template_kwargs`."""
        # transformers always passes `tools` and `documents`, and templates test them with `is not none`.
        given: dict[str, Any] = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        given |= {"tools": tools or None, "documents": None}
        if taken := sorted(variables.keys() & {*given, *self._template.globals}):
            raise RequestError(
                f"chat_template_kwargs cannot set {taken[0]}, which the server does. Leave it out.",
                "chat_template_kwargs",
            )
        try:
            return self._template.render({**variables, **given})
        except Exception as error:  # A template can fail in any way that Python can.
            raise RequestError(
                f"The model's chat template refused these messages ({error}). Change them, or set flatten_messages.",
                "messages",
            ) from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
