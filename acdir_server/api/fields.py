"""Checks of request fields beyond validation: unsupported fields and unknown names."""

import difflib
import logging
import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from acdir_server.api.official_fields import OFFICIAL_FIELDS
from acdir_server.api.unsupported_fields import UNSUPPORTED, check_neutral
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.options import PATH_OPTIONS, EngineOptions
from acdir_server.settings import RequestSettings
from acdir_server.settings.introspection import field_names

log = logging.getLogger(__name__)

# OpenAI's fields for its own book-keeping, and other fields that never change an answer.
BOOK_KEEPING = (
    *("user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier", "prompt_cache_key"),
    *("prediction", "spaces_between_special_tokens", "eos_early_stop"),
)
_NOT_MISSPELLINGS = ("top_n",)  # Other servers' fields that only resemble a misspelt ACDiR field.
# The flags that choose and load the model. A request may repeat the server's value, but cannot change it.
_START_OPTIONS = EngineOptions.model_fields.keys() - RequestSettings.model_fields.keys()
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_UNKNOWN = 64
_MAX_LOGGED = 256
# Other servers' fields for a final assistant message, each with the value that means "continue the message".
_CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}


def check_start_options(data: Mapping[str, Any], config: EngineConfig) -> None:
    """Refuse a field such as `adapter_path` that differs from the server's flag: it asks for another model."""
    effective = {
        "model_id": config.model_id,
        "max_model_len": config.context,
        "mask_id": config.special.mask,
        "eos_id": config.special.eos,
        "critic_ckpt_path": str(config.critic_path or ""),
        "adapter_path": str(config.adapter_folder or ""),
        "drafter_path": str(config.drafter.folder) if config.drafter else "none",
    }
    for name in sorted(data.keys() & _START_OPTIONS):
        own = config.options.model_dump(mode="json", include={name})[name]
        if name == "ckpt_path" and config.state.checkpoint:  # An update may have replaced the flag's weights.
            own = config.state.checkpoint.name
        if _comparable(name, data[name]) not in (_comparable(name, own), _comparable(name, effective.get(name, own))):
            flag = f"without --{name}" if own in (None, []) else f"with --{name} {own!r}"
            raise RequestError(
                f"A request cannot change {name}, and this server runs {flag}. "
                "Leave the field out, or start a server with that flag.",
                name,
                "unsupported_parameter",
            )


def _comparable(name: str, value: Any) -> Any:
    """Normalise a path as text, without reading the disk: a request must not learn which files exist."""
    return os.path.abspath(value) if name in PATH_OPTIONS and value and isinstance(value, str) else value


def accept_any_role_if_flattened(data: Mapping[str, Any], defaults: RequestSettings) -> None:
    """Replace missing or unknown roles such as `HUMAN` if the messages are flattened, which drops roles anyway."""
    messages = data.get("messages")
    if isinstance(messages, list) and data.get("flatten_messages", defaults.flatten_messages) is True:
        for message in messages:
            if isinstance(message, dict) and message.get("role") not in _ROLES:
                message["role"] = "user"


class FieldChecker:
    """Checks the fields that a request's pydantic model does not declare."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def check(self, data: Mapping[str, Any], model: type[BaseModel]) -> None:
        known = [each for name, field in model.model_fields.items() for each in field_names(name, field)]
        others = sorted(data.keys() - {*known, *BOOK_KEEPING, *_START_OPTIONS})
        if len(others) > _MAX_UNKNOWN:
            raise RequestError(f"The request has {len(others)} unknown fields. Send at most {_MAX_UNKNOWN}.")
        for name in others:
            if name in UNSUPPORTED:
                check_neutral(name, data[name])
            elif name in _CONTINUING:
                _check_continuation(name, data)
            elif meant := _misspelling_of(name, [*known, *UNSUPPORTED, *OFFICIAL_FIELDS]):
                raise RequestError(f"{name!r} is not a field. Did you mean {meant!r}?", name, "unknown_parameter")
            elif name[:100] not in self._logged and len(self._logged) < _MAX_LOGGED:
                self._logged.add(name[:100])
                log.warning("Ignoring the unknown request field %r, here and from now on.", name[:100])


def _check_continuation(name: str, data: Mapping[str, Any]) -> None:
    match data.get("messages"):
        case [*_, {"role": role}] if (data[name] == _CONTINUING[name]) != (role == "assistant"):
            raise RequestError(
                f"{name} is not supported. A final assistant message is always continued, and no other. Leave it out.",
                name,
                "unsupported_parameter",
            )


def _misspelling_of(name: str, known: list[str]) -> str | None:
    if name in _NOT_MISSPELLINGS or len(name) > 64:
        return None
    name = name.lower().replace("-", "_")
    # difflib's ratio misses two swapped letters in a short name, so anagrams are checked first.
    swapped = [each for each in known if sorted(each) == sorted(name)]
    return next(iter(swapped or difflib.get_close_matches(name, known, n=1, cutoff=0.8)), None)
