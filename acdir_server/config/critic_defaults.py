"""The decoding settings that a critic brings as defaults, and the flags and fields that set some of them aside."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acdir_server.errors import CheckpointError
from acdir_server.networks.critic.config import CriticConfig, config_path
from acdir_server.settings import SCHEDULE_SETTINGS, DecodingSettings, explain
from acdir_server.settings.in_force import may_use_critic

_POLICY = frozenset({"unmask_policy", "confidence_threshold"})
_METHOD = _POLICY | {"max_tries", "max_remasks_per_step"}


def stored_settings(critic: CriticConfig, path: Path) -> dict[str, Any]:
    try:
        return DecodingSettings.model_validate(critic.settings).named()
    except ValidationError as error:
        raise CheckpointError(f"Correct the object `settings` in {config_path(path)}: {explain(error)}.") from error


def set_aside(stored: Mapping[str, Any], named: Mapping[str, Any]) -> frozenset[str]:
    """Return the stored settings that would defeat what a flag or a request names."""
    if named.get("remask_method", "count_set") != "count_set" and may_use_critic(stored):
        return _METHOD.intersection(stored)  # A baseline or another rule must decode as it does without the critic.
    if "unmask_policy" in named:  # The gate's threshold and the actor's are on different scales.
        is_replaced = named["unmask_policy"] != stored.get("unmask_policy")
    else:  # A threshold would ignore the steps.
        is_replaced = any(named.get(name) for name in SCHEDULE_SETTINGS)
    return _POLICY.intersection(stored) if is_replaced else frozenset()
