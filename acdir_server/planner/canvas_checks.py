"""Rejects the settings that mean nothing for a model that denoises canvases, and that model's settings elsewhere."""

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.settings import RequestSettings
from acdir_server.settings.algorithms import RENOISE_SETTINGS
from acdir_server.settings.in_force import IDLE_UNDER_RENOISE

_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


def check_canvas_settings(config: EngineConfig, settings: RequestSettings) -> None:
    family, length = config.family_name, config.card.canvas_length
    if not length:
        _check_other_family(family, settings)
        return
    for name in IDLE_UNDER_RENOISE:
        if not _is_neutral(name, settings):
            instead = ": its sampler has t_max and t_min instead" if name in _SAMPLING else ""
            raise RequestError(f"{family} does not take {name}{instead}. Leave it out.", name)
    if settings.block_length != length:
        raise RequestError(f"{family}'s canvases have {length} tokens. Leave block_length out.", "block_length")
    if settings.t_max <= settings.t_min:
        raise RequestError(f"t_max is {settings.t_max:g}. Raise it above t_min, {settings.t_min:g}.", "t_max")
    for name in ("entropy_bound", "confidence_threshold"):
        if not getattr(settings, name):
            raise RequestError(f"{name} is an entropy in nats for {family}. Give a number above 0.", name)
    if settings.remask_method not in ("actor_only", *config.judges):
        raise RequestError(
            f"{family} has no masks, so remask_method can only name a critic that judges whole answers. "
            "Use actor_only, or such a critic.",
            "remask_method",
        )


def _check_other_family(family: str, settings: RequestSettings) -> None:
    for name in RENOISE_SETTINGS:
        if not _is_neutral(name, settings):
            raise RequestError(f"{name} is for DiffusionGemma, and this model is {family}. Leave it out.", name)
    if settings.confidence_threshold > 1:
        raise RequestError("confidence_threshold is a probability. Give at most 1.", "confidence_threshold")


def _is_neutral(name: str, settings: RequestSettings) -> bool:
    default = RequestSettings.model_fields[name].get_default(call_default_factory=True)
    return getattr(settings, name) == default or (name == "top_k" and settings.top_k < 0)
