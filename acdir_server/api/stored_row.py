"""The stats row as the stats file stores it, with a hash in place of any text that a request brought."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from acdir_server.settings import RequestSettings
from acdir_server.settings.introspection import choices

# The strings in these settings are numbers, or names that the server offers.
_CHECKED_STRINGS = {"algorithm", "count_logit_bias", "logit_bias", "remask_method", "tool_choice", "unmask_policy"}
_CHECKED_STRINGS |= {"model", "critic"}
# A new request setting counts as free text unless it is in `_CHECKED_STRINGS` or has a fixed list of values.
_FREE_TEXT = {
    *(name for name, field in RequestSettings.model_fields.items() if not choices(field)),
    *("cache_salt", "chat_template_kwargs"),
} - _CHECKED_STRINGS


def without_user_text(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the row in which each value that holds a user's text is `{"sha256": ...}`."""
    stored = {key: _hide_text(value) if key in _FREE_TEXT else value for key, value in row.items()}
    if options := row.get("plugin_options"):  # The plug-ins define the names, and `acdir stats` shows the numbers.
        stored["plugin_options"] = {name: _hide_text(value) for name, value in options.items()}
    # A grammar's error can quote the form and the reply.
    if (row.get("structured_outputs") or row.get("tool_count")) and "error" in row:
        stored["error"] = "A request for structured output failed. Its response has the reason."
    return stored


def _hide_text(value: Any) -> Any:
    if not _holds_text(value):
        return value
    spelt = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return {"sha256": hashlib.sha256(spelt.encode()).hexdigest()}


def _holds_text(value: Any) -> bool:
    """Return whether a JSON value has a string in it. An object's keys are strings too."""
    if isinstance(value, list | tuple):
        return any(map(_holds_text, value))
    return isinstance(value, str | Mapping) and bool(value)
