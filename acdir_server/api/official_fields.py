"""The official samplers' argument names as request fields. Ignoring such a field would silently change a result."""

from collections.abc import Mapping
from typing import Any

from acdir_server.errors import RequestError

_RENAMED = {
    "cfg": "cfg_scale",
    "block_size": "block_length",
    "max_new_tokens": "gen_length",
    "diffusion_steps": "steps",
    "num_to_transfer": "tokens_per_step",
    "dynamic_threshold": "confidence_threshold",
    "num_return_sequences": "n",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "add_bos_token": "add_special_tokens",
    "mc_num": "samples",
    "denoising_steps": "block_steps",
    "eb_threshold": "entropy_bound",
    "editing_threshold": "edit_threshold",
    "max_post_steps": "max_edit_passes",
}
# Dream's, LLaDA's and SDAR's names for the unmask policy, and for its values.
_POLICIES = {
    "alg": {
        "entropy": "entropy",
        "maskgit_plus": "confidence",
        "topk_margin": "margin",
        "confidence_threshold": "threshold",
    },
    "remasking": {"low_confidence": "confidence", "random": "random"},
    "remasking_strategy": {
        "low_confidence_static": "confidence",
        "low_confidence_dynamic": "threshold",
        "sequential": "sequential",
        "entropy_bounded": "entropy_bounded",
    },
}
# These thresholds act under only one policy, so they select it unless the request names a policy.
_POLICY_OF_THRESHOLD = {"dynamic_threshold": "threshold", "eb_threshold": "entropy_bounded"}
_SWITCHES = ("dual_cache", "use_cache", "do_sample")
OFFICIAL_FIELDS = (*_RENAMED, *_POLICIES, "threshold", *_SWITCHES)


def translate_official_fields(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request with ACDiR's field names. Raise a `RequestError` if two fields disagree."""
    translated = {name: value for name, value in data.items() if name not in OFFICIAL_FIELDS}
    if data.get("do_sample") is False:  # transformers ignores the temperature when do_sample is false.
        translated.pop("temperature", None)
    sources: dict[str, str] = {}
    for name in (each for each in OFFICIAL_FIELDS if data.get(each) is not None):
        for field, value in _translate(name, data).items():
            if translated.setdefault(field, value) != value:
                raise RequestError(
                    f"{name} sets {field} to {value!r:.80}, and {sources.get(field, 'the request')} sets it to "
                    f"{translated[field]!r:.80}. Send only one of them.",
                    name,
                    "invalid_value",
                )
            sources[field] = name
    return translated


def _translate(name: str, data: Mapping[str, Any]) -> dict[str, Any]:
    value = data[name]
    if name in _POLICY_OF_THRESHOLD and not data.keys() & {"unmask_policy", *_POLICIES}:
        return {_RENAMED[name]: value, "unmask_policy": _POLICY_OF_THRESHOLD[name]}
    if name in _RENAMED:
        return {_RENAMED[name]: value}
    if name == "threshold":
        return {"unmask_policy": "threshold", "confidence_threshold": value}
    if name in _SWITCHES and not isinstance(value, bool):
        raise RequestError(f"{name} is true or false.", name, "invalid_value")
    if name == "dual_cache":
        return {"llada_fast_mode": "dual_cache"} if value else {}
    if name == "use_cache":  # As in Fast-dLLM, where `dual_cache` says which cache.
        if not value:
            return {"llada_fast_mode": "full_window"}
        is_chosen = any(data.get(each) for each in ("dual_cache", "llada_fast_mode", "fast_mode"))
        return {} if is_chosen else {"llada_fast_mode": "block_cache"}
    if name == "do_sample":  # As in transformers, whose default temperature is 1.
        return {"temperature": 0} if not value else {} if "temperature" in data else {"temperature": 1}
    policies = _POLICIES[name]
    if not isinstance(value, str) or value not in policies:
        raise RequestError(f"{name} {value!r:.80} is not supported. Use {', '.join(policies)}.", name, "invalid_value")
    # Fast-dLLM takes `remasking="low_confidence"` together with a threshold, which then decides.
    is_overruled = value == "low_confidence" and data.get("threshold") is not None
    return {} if is_overruled else {"unmask_policy": policies[value]}
