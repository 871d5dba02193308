"""Limits on the sizes in a request."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from acdir_server.api.options import ServerOptions
from acdir_server.api.schemas import split_prompts
from acdir_server.api.wire import too_deep, too_many_entries
from acdir_server.errors import RequestError
from acdir_server.planner import Input
from acdir_server.settings.tools import Tool

_MAX_IN_ONE = 2**14  # No schema within its character limit has a longer list.
# Validation stops at the first bad id; the context bounds the count.
_FIELDS_WITH_IDS = ("prompt", "tokens", "items", "answers")
_FIELDS_WITH_FLAGS = ("messages", "input", "items", "answers", "stop", "logit_bias", "prompt")


def check_count(count: int, what: str, flag: str, options: ServerOptions, param: str) -> None:
    limit = getattr(options, flag)
    if count > limit:
        raise RequestError(
            f"A request may have at most {limit} {what} (--{flag}), and this one has {count}.", param, "limit_exceeded"
        )


def tool_texts(given: Input, tools: Sequence[Tool]) -> list[str]:
    """Return the text that tools and earlier calls add to a prompt, so that its length can be checked early."""
    messages = given if isinstance(given, list) else []
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    return [json.dumps(each, ensure_ascii=False) for each in (*calls, *(tool.as_json() for tool in tools))]


def max_body_entries(options: ServerOptions) -> int:
    """Return how many entries a body may have. Raising a list's limit flag also raises this total."""
    flagged = 16 * options.max_messages + 4 * options.max_items + options.max_logit_biases
    return 2**16 + flagged + options.max_prompts + options.max_stop_strings


def check_lists(data: Mapping[str, Any], options: ServerOptions) -> None:
    """Check the size of every list and object before validation, which would create an error for each bad entry."""
    _check_flagged_lists(data, options)
    if len(data) > _MAX_IN_ONE:
        raise RequestError(f"The body has {len(data)} fields. Send only those of this route.", code="limit_exceeded")
    entries, limit = len(data), max_body_entries(options)
    level = [(name, value) for name, value in data.items() if isinstance(value, dict | list)]
    for depth in range(1, options.max_json_depth):
        below = []
        for field, container in level:
            if field in _FIELDS_WITH_IDS and isinstance(container, list) and set(map(type, container)) == {int}:
                continue
            if len(container) > _MAX_IN_ONE and not (depth == 1 and field in _FIELDS_WITH_FLAGS):
                raise RequestError(
                    f"A list or object in {field:.100} has {len(container)} entries, and may have at most "
                    f"{_MAX_IN_ONE}{', unless all are token ids' if field in _FIELDS_WITH_IDS else ''}. Send fewer.",
                    field,
                    "limit_exceeded",
                )
            if (entries := entries + len(container)) > limit:
                raise too_many_entries(limit)
            values = container.values() if isinstance(container, dict) else container
            below += [(field, each) for each in values if isinstance(each, dict | list)]
        if not (level := below):
            return
    if level:
        raise too_deep(options.max_json_depth)


def _check_flagged_lists(data: Mapping[str, Any], options: ServerOptions) -> None:
    if isinstance(messages := data.get("messages"), list):
        check_count(len(messages), "messages", "max_messages", options, "messages")
    if isinstance(given := data.get("input"), list):
        check_count(len(given), "input items", "max_messages", options, "input")
    for name in ("items", "answers"):
        if isinstance(items := data.get(name), list):
            check_count(len(items), name, "max_items", options, name)
    stops = stop if isinstance(stop := data.get("stop"), list) else [stop]
    check_count(len(stops), "stop strings", "max_stop_strings", options, "stop")
    # Each choice's stats row repeats the stop strings and the biases.
    longest = max((len(each) for each in stops if isinstance(each, str)), default=0)
    check_count(longest, "characters in a stop string", "max_stop_chars", options, "stop")
    if isinstance(bias := data.get("logit_bias"), dict):
        check_count(len(bias), "entries in logit_bias", "max_logit_biases", options, "logit_bias")
    check_count(len(split_prompts(data.get("prompt"))), "prompts", "max_prompts", options, "prompt")
