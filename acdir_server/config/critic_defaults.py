"""The decoding settings that a critic brings as defaults, and the flags and fields that set some of them aside."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acdir_server.errors import CheckpointError
from acdir_server.networks.critic.config import CriticConfig, config_path
from acdir_server.settings import DecodingSettings, explain
from acdir_server.settings.algorithms import SCHEDULE_SETTINGS
from acdir_server.settings.in_force import may_use_critic

_POLICY = frozenset({"unmask_policy", "confidence_threshold"})
_METHOD = _POLICY | {"max_tries", "max_remasks_per_step"}
_UNLESS_STORED = {"remask_method": "count_set"}


def stored_settings(critic: CriticConfig, path: Path) -> dict[str, Any]:
    """Return the critic's settings, or raise `CheckpointError` if they are invalid or need a network that it lacks."""
    correct = f"Correct the object `settings` in {config_path(path)}"
    try:
        settings = DecodingSettings.model_validate(critic.settings)
    except ValidationError as error:
        raise CheckpointError(f"{correct}: {explain(error)}.") from error
    if settings.unmask_policy == "critic" and not critic.gate_layers:
        raise CheckpointError(f"{correct}: unmask_policy critic needs a gate, and this critic has none.")
    if settings.max_tries > 1 and not critic.judges_answers:
        raise CheckpointError(f"{correct}: max_tries needs a judge, and this critic has none.")
    return settings.named()


def set_aside(stored: Mapping[str, Any], named: Mapping[str, Any]) -> frozenset[str]:
    """Return the stored settings that would defeat what the flags and the request name together."""
    aside = frozenset[str]()
    if named.get("remask_method", "count_set") != "count_set" and may_use_critic({**_UNLESS_STORED, **stored}):
        aside = _METHOD  # A baseline or another rule must decode as it does without the critic.
    if "unmask_policy" in named:  # The gate's threshold and the actor's are on different scales.
        return aside - _POLICY if named["unmask_policy"] == stored.get("unmask_policy") else aside | _POLICY
    names_steps = any(named.get(name) for name in SCHEDULE_SETTINGS)  # A threshold would ignore them.
    return aside | _POLICY if names_steps else aside
