"""Which settings have no effect under the others. It reads effective settings, such as those of a stats row."""

from collections.abc import Iterator, Mapping
from typing import Any

from acdir_server.settings import CACHED_MODES, STEPLESS_POLICIES, DecodingSettings, RequestSettings
from acdir_server.settings.algorithms import RENOISE_SETTINGS, SCHEDULE_SETTINGS, refused_under

# The hashes over all of a model's files. Rows and runs of earlier releases lack these keys.
HASHES = ("actor_hash", "adapter_hash", "critic_hash", "tokenizer_hash")
# The keys of a row that tell what decoded it, and how. Rows that differ in one must not be pooled.
SERVED = (
    *DecodingSettings.model_fields,
    *("work", "samples", "model", "backend", "dtype", "quantization", "rope_scaling", "random_weights", "plugins"),
    *("actor_fingerprint", "adapter_fingerprint", "critic_fingerprint", *HASHES, "chat_template_hash", "drafter_hash"),
)
# The settings that act when an answer is judged. They shape the prompt, the canvas and the passes, or choose the judge.
JUDGING_SETTINGS = {
    *("use_chat_template", "chat_template_kwargs", "add_special_tokens", "flatten_messages", "prompt_style"),
    *("gen_length", "block_length", "llada_fast_mode", "cache_refresh_blocks", "cache_salt"),
    *("remask_method", "plugin_options", "seed", "model", "critic"),
}
_UNDER_RENOISE = {
    *(*RENOISE_SETTINGS, "entropy_bound", "confidence_threshold", "algorithm", "gen_length", "block_length"),
    *("remask_method", "max_tries", "best_of", "plugin_options", "n", "seed", "cache_salt", "model", "critic"),
    *("use_chat_template", "chat_template_kwargs", "add_special_tokens", "flatten_messages", "prompt_style"),
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logit_bias", "logits_eos_inf"),
    *("structured_outputs", "response_format", "guided_json", "guided_regex", "guided_choice"),
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("summary_truncate_repetition", "summary_truncate_max_sentences", "top_logprobs", "trace", "trace_scores"),
    "return_token_ids",
}
# DiffusionGemma refuses these, and so any new setting until it is listed above.
IDLE_UNDER_RENOISE = tuple(name for name in RequestSettings.model_fields if name not in _UNDER_RENOISE)
_OF_A_CHECK = (
    *("reforward_after_remask", "deterministic_joint_argmax", "count_logit_bias", "force_remask_window"),
    *("max_total_remask_per_sample", "max_remasks_per_step", "max_remasks_per_position"),
    *("remask_candidate_disagree_only", "remask_candidate_max_confidence"),
)
# A setting, and the values of another under which alone it acts.
_NEEDS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "confidence_threshold": ("unmask_policy", ("threshold", "critic")),
    "entropy_bound": ("unmask_policy", ("entropy_bounded",)),
    "remask_threshold": ("remask_method", ("low_confidence",)),
    "remask_rate": ("remask_method", ("random",)),
    "cache_refresh_blocks": ("llada_fast_mode", CACHED_MODES),
    "summary_truncate_max_sentences": ("summary_truncate_repetition", (True,)),
}


def idle_settings(values: Mapping[str, Any]) -> dict[str, str]:
    """Why each idle setting is idle, by name. A setting that a plug-in in use might read is not among them."""
    return {name: reason for name, reason in _idle(values) if name in values}


def in_force(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values without idle settings, and without plug-ins that are loaded but not selected."""
    idle = idle_settings(values)
    kept = {name: value for name, value in values.items() if name not in idle}
    if isinstance(kept.get("plugins"), dict):
        kept["plugins"] = _plugins_in_use(values) or None
    return kept


def may_use_critic(values: Mapping[str, Any]) -> bool:
    """A plug-in's rule is handed the critic too."""
    users = ("count_set", *_plugins_in_use(values))
    return values.get("remask_method") in users or uses_gate_or_judge(values)


def uses_gate_or_judge(values: Mapping[str, Any]) -> bool:
    """Return whether the settings ask a critic under any `remask_method`, even `actor_only`."""
    is_judged = values.get("max_tries", 1) != 1 or bool(values.get("best_of"))
    return is_judged or values.get("unmask_policy") == "critic"


def _idle(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    is_llada = values.get("family", "LLaDA") == "LLaDA"
    if values.get("work") == "loglikelihood":
        read = {"cfg_scale", "add_special_tokens", *([] if is_llada else ["block_length"])}
        unread = {*DecodingSettings.model_fields, "top_p", "top_k"} - read
        yield from ((name, "nothing is generated") for name in unread)
        return
    if values.get("work") == "judge":
        unread = {*DecodingSettings.model_fields, "top_p", "top_k"} - JUDGING_SETTINGS
        yield from ((name, "a given answer is judged") for name in unread)
    renoises = values.get("algorithm") == "renoise"
    for name in IDLE_UNDER_RENOISE if renoises else RENOISE_SETTINGS:
        yield name, "the algorithm is renoise" if renoises else "it needs DiffusionGemma"
    own = list(_plugins_in_use(values))
    for name, (other, wanted) in _NEEDS.items():
        if other in values and values[other] not in (*wanted, *own) and not (renoises and other == "unmask_policy"):
            yield name, f"it needs {other} {' or '.join(map(str, wanted)).lower()}"
    refused = refused_under(algorithm := str(values.get("algorithm") or "diffusion"))
    yield from ((name, f"the algorithm is {algorithm}") for name in refused if name != "remask_method")
    if values.get("remask_method") == "actor_only":
        yield from ((name, "remask_method is actor_only") for name in _OF_A_CHECK)
    if values.get("top_logprobs") is None:
        yield "logprobs_mode", "no log-probabilities are asked for"
    if values.get("max_tries") == 1:
        yield "retry", "it needs max_tries above 1"
    if values.get("edit_threshold", 0) is None:
        yield "max_edit_passes", "it needs edit_threshold"
    if values.get("use_chat_template") is False:
        yield "flatten_messages", "without use_chat_template, messages are always joined"
        yield "chat_template_kwargs", "it needs use_chat_template"
    if values.get("open_ended"):
        yield from ((name, "the reply may run to the end of the context") for name in ("gen_length", "steps"))
    policy = values.get("unmask_policy")
    # Other families may commit at least a step's share, and take a token's confidence after top-p.
    if is_llada and values.get("llada_fast_mode", CACHED_MODES[0]) not in CACHED_MODES:
        yield "speculate", f"it needs llada_fast_mode {' or '.join(CACHED_MODES)}"
    if is_llada and policy in STEPLESS_POLICIES:
        yield from ((name, f"unmask_policy {policy} sets its own pace") for name in SCHEDULE_SETTINGS)
    if is_llada and values.get("temperature") == 0 and values.get("max_tries", 1) == 1:  # Retries sample.
        yield from ((name, "temperature is 0") for name in ("top_p", "top_k"))


def _plugins_in_use(values: Mapping[str, Any]) -> dict[str, Any]:
    loaded = values.get("plugins")
    selected = (values.get("remask_method"), values.get("unmask_policy"), values.get("algorithm"))
    return {name: loaded[name] for name in sorted(loaded) if name in selected} if isinstance(loaded, dict) else {}
