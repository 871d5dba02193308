"""Limits on the sizes in a request."""

from collections.abc import Mapping
from typing import Any

from acdir_server.api.options import ServerOptions
from acdir_server.api.schemas import split_prompts
from acdir_server.errors import RequestError


def check_count(count: int, what: str, flag: str, options: ServerOptions, param: str) -> None:
    limit = getattr(options, flag)
    if count > limit:
        raise RequestError(
            f"A request may have at most {limit} {what} (--{flag}), and this one has {count}.", param, "limit_exceeded"
        )


def check_lists(data: Mapping[str, Any], options: ServerOptions) -> None:
    """The limits on lengths come before validation, which would visit every element."""
    if isinstance(messages := data.get("messages"), list):
        check_count(len(messages), "messages", "max_messages", options, "messages")
    if isinstance(items := data.get("items"), list):
        check_count(len(items), "items", "max_items", options, "items")
    stops = stop if isinstance(stop := data.get("stop"), list) else [stop]
    check_count(len(stops), "stop strings", "max_stop_strings", options, "stop")
    # Each choice's stats row repeats the stop strings and the biases.
    longest = max((len(each) for each in stops if isinstance(each, str)), default=0)
    check_count(longest, "characters in a stop string", "max_stop_chars", options, "stop")
    if isinstance(bias := data.get("logit_bias"), dict):
        check_count(len(bias), "entries in logit_bias", "max_logit_biases", options, "logit_bias")
    check_count(len(split_prompts(data.get("prompt"))), "prompts", "max_prompts", options, "prompt")
