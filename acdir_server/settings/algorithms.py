"""The built-in algorithms, and the settings that each takes or refuses."""

SCHEDULE_SETTINGS = ("steps", "block_steps", "tokens_per_step")
RENOISE_SETTINGS = ("max_denoising_steps", "t_max", "t_min", "stability_threshold")
DIFFUSION_SETTINGS = (
    *(*SCHEDULE_SETTINGS, "block_length", "unmask_policy", "confidence_eos_eot_inf", "edit_threshold", "speculate"),
    *("llada_fast_mode", "cfg_scale", "remask_method", "max_tries", "retry", "best_of"),
    *("confidence_threshold", "entropy_bound", "max_edit_passes", "cache_refresh_blocks", "remask_threshold"),
    *("remask_rate", "max_remasks_per_step", "reforward_after_remask", "deterministic_joint_argmax"),
    *("count_logit_bias", "force_remask_window", "max_total_remask_per_sample", "max_remasks_per_position"),
    *("remask_candidate_disagree_only", "remask_candidate_max_confidence"),
)
DRAFT_SETTINGS = (*SCHEDULE_SETTINGS, "block_length", "unmask_policy", "confidence_threshold", "entropy_bound")
# The algorithms that write from left to right, and the settings that each refuses.
REFUSED_UNDER = {
    "autoregressive": DIFFUSION_SETTINGS,
    "self_speculation": tuple(name for name in DIFFUSION_SETTINGS if name not in DRAFT_SETTINGS),
}
ALGORITHMS = ("diffusion", "renoise", *REFUSED_UNDER)  # Any other `algorithm` names a sampler plug-in.
_SAMPLER_SETTINGS = (*SCHEDULE_SETTINGS, "block_length", "confidence_eos_eot_inf")
REFUSED_BY_SAMPLERS = (
    *(name for name in DIFFUSION_SETTINGS if name not in _SAMPLER_SETTINGS),
    *("bad_words", "trace_scores"),
)


def refused_under(algorithm: str) -> tuple[str, ...]:
    """Return the settings that an algorithm refuses, apart from those that only some families have."""
    return REFUSED_UNDER.get(algorithm, ()) if algorithm in ALGORITHMS else REFUSED_BY_SAMPLERS
