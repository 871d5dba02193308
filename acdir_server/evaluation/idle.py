"""Options that were given, and have no effect on this evaluation."""

from collections.abc import Iterator, Mapping
from typing import Any

from acdir_server.errors import UsageError
from acdir_server.evaluation.options import Plan
from acdir_server.settings import DecodingSettings
from acdir_server.settings.in_force import idle_settings, in_force

_REQUEST_OPTIONS = ("max_tokens", "top_p", "top_k", "stop", "n", "best_of", "trace", "critic")
_GENERATION_OPTIONS = {*DecodingSettings.model_fields, *_REQUEST_OPTIONS, "preset"}
_SAMPLE = "Give a --temperature such as 0.7"
_NEEDED_SCORER = {
    **dict.fromkeys(("likelihood_of", "likelihood_samples"), "likelihood"),
    **dict.fromkeys(("code_timeout_s", "code_memory_gib"), "code"),
}


def idle_options(plan: Plan, scorer: str, settings: Mapping[str, Any]) -> list[str]:
    """Return a warning for each option without effect. `settings` are the effective settings known so far."""
    named = plan.task.model_fields_set | plan.client.model_fields_set | plan.engine.model_fields_set
    reasons = dict(_reasons(plan, scorer, settings))
    return [f"{name} has no effect: {reason}." for name, reason in sorted(reasons.items()) if name in named]


def _reasons(plan: Plan, scorer: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield from ((name, f"it needs the scorer {each}") for name, each in _NEEDED_SCORER.items() if each != scorer)
    if scorer == "likelihood":
        agreeing = {"cfg_scale", *settings, *([] if plan.engine.use_chat_template else ["use_chat_template"])}
        yield from ((name, "options are scored by likelihood") for name in _GENERATION_OPTIONS - agreeing)
        return
    yield from idle_settings(settings).items()
    if plan.engine.with_preset().no_sample and plan.engine.temperature:
        yield "temperature", "no_sample is on"
    if unread := sorted(plan.engine.plugin_options.keys() - settings.get("plugin_options", {}).keys()):
        yield "plugin_options", f"no selected plug-in takes {', '.join(unread)}"
    if _repeats_one_reply(plan, settings):
        yield "n", "at temperature 0 all samples are the same"


def check_samples(plan: Plan, settings: Mapping[str, Any]) -> None:
    """Refuse several samples under greedy decoding: pass@k and the vote would only repeat the accuracy."""
    if _repeats_one_reply(plan, settings) and not plan.is_version_1:
        cause, remedy = ("top_k 1", "Raise --top_k") if settings.get("temperature") else ("temperature 0", _SAMPLE)
        raise UsageError(f"With {cause}, all {plan.samples} samples are the same reply. {remedy}, or leave --n out.")


def _repeats_one_reply(plan: Plan, settings: Mapping[str, Any]) -> bool:
    selected = (settings.get("remask_method"), settings.get("unmask_policy"))
    # A restart samples, as do the further candidates of best_of. Backtracking does not.
    retries_draw = settings.get("max_tries", 1) != 1 and (settings.get("retry") != "backtrack" or plan.client.best_of)
    always_samples = settings.get("algorithm") == "renoise"
    draws = always_samples or "random" in selected or in_force(settings).get("plugins") or retries_draw
    is_greedy = settings.get("temperature") == 0 or settings.get("top_k") == 1
    return plan.samples > 1 and not plan.task.by_likelihood and is_greedy and not draws
