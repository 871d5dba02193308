"""Rejects settings that conflict with each other or with the served model."""

from collections.abc import Mapping, Sequence

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.networks.critic.config import HOW_TO_TRAIN
from acdir_server.planner.canvas_checks import check_canvas_settings
from acdir_server.planner.sampler_checks import check_sampler_settings
from acdir_server.settings import CACHED_MODES, MAX_WINDOW, RequestSettings
from acdir_server.settings.algorithms import REFUSED_UNDER
from acdir_server.text.reasoning import THOUGHT_MARKERS

MAX_CAUSAL_BLOCK = 1024  # A pass holds up to four blocks, twice with guidance. Memory is planned for that many tokens.
_ONE_TOKEN_A_PASS: dict[str, tuple[int, ...]] = {"block_length": (1,), "block_steps": (0, 1), "tokens_per_step": (0, 1)}
_BREAK_GRAMMAR = (
    *("stop", "stop_token_ids", "min_tokens", "ignore_eos", "logits_eos_inf", "summary_truncate_repetition"),
    *("bad_words", "allowed_token_ids", "thinking_token_budget"),
)


def no_judge(config: EngineConfig) -> str:
    able = [name for name, each in config.critics.items() if each.config.judges_answers]
    return f"Judging, max_tries and best_of need a critic that judges whole answers{_critic_remedy(able)}"


def no_gate(config: EngineConfig) -> str:
    able = [name for name, each in config.critics.items() if each.config.gate_layers]
    return f"unmask_policy critic needs a critic with a gate{_critic_remedy(able)}"


def _critic_remedy(able: Sequence[str]) -> str:
    return f". Set critic to {' or '.join(able)}." if able else f", and this server has none. {HOW_TO_TRAIN}"


def check_settings(config: EngineConfig, settings: RequestSettings) -> None:
    _check_algorithm(config, settings)
    check_canvas_settings(config, settings)
    _check_methods(config, settings)
    _check_family(config, settings)
    if 1 < settings.best_of < settings.n:
        raise RequestError("best_of is below n, the choices that are picked from it. Raise it.", "best_of")
    if settings.structured_outputs:
        check_fits_grammar(settings)
    if settings.max_tokens == 0:
        raise RequestError("max_tokens is 0. Ask for at least one token, or leave it out.", "max_tokens")
    if config.card.block_causal and not 1 <= settings.block_length <= MAX_CAUSAL_BLOCK:
        raise RequestError(
            f"block_length must be from 1 to {MAX_CAUSAL_BLOCK} for {config.family_name}. Correct it.", "block_length"
        )
    for name in ("steps", "block_steps", *(["block_length"] if config.card.block_causal else [])):
        if getattr(settings, name) > config.context:
            raise RequestError(f"{name} may be at most the context length, {config.context}. Lower it.", name)
    check_ids(config, settings.logit_bias, "logit_bias")
    check_ids(config, settings.stop_token_ids, "stop_token_ids")
    check_ids(config, settings.allowed_token_ids or (), "allowed_token_ids")


def check_fits_grammar(settings: RequestSettings) -> None:
    for name in _BREAK_GRAMMAR:
        if getattr(settings, name) and (name != "stop" or settings.structured_outputs):  # Beside calls it ends text.
            raise RequestError(f"{name} could break the form that the reply is held to. Turn it off.", name)


def check_ids(config: EngineConfig, ids: Sequence[int] | Mapping[int, float], field: str) -> None:
    size = config.card.vocab_size
    if ids and not 0 <= min(ids) <= max(ids) < size:
        raise RequestError(f"{field} holds a token id that the model lacks. Use ids from 0 to {size - 1}.", field)


def _check_algorithm(config: EngineConfig, settings: RequestSettings) -> None:
    if settings.algorithm in config.sampler_plugins:
        check_sampler_settings(config, settings)
    known = (*config.card.algorithms, *(() if config.card.block_causal else config.sampler_plugins))
    if settings.algorithm not in known and not (settings.algorithm == "diffusion" and config.card.canvas_length):
        problem = f"{config.family_name} has no algorithm {settings.algorithm!r}. Use {' or '.join(known)}."
        raise RequestError(problem, "algorithm")
    if settings.in_order:
        remedy = "Leave it out" + (", or set algorithm to diffusion" if "diffusion" in known else "")
        neutral = _ONE_TOKEN_A_PASS | {"steps": (0, settings.gen_length), "best_of": (0, 1, settings.n)}
        for name in REFUSED_UNDER[settings.algorithm]:
            if getattr(settings, name) not in neutral.get(name, (RequestSettings.model_fields[name].default,)):
                raise RequestError(
                    f"{name} is for diffusion, and the algorithm is {settings.algorithm}. {remedy}.", name
                )
        if settings.unmask_policy == "critic":
            raise RequestError(f"The critic's gate is for diffusion, not for drafts. {remedy}.", "unmask_policy")
    _check_seeded_blocks(config, settings)


def _check_seeded_blocks(config: EngineConfig, settings: RequestSettings) -> None:
    """Check the settings that Nemotron's diffusion lacks, and those that other diffusion models lack."""
    is_seeded, family = config.card.seeded_blocks and not settings.in_order, config.family_name
    for name, most in (("cfg_scale", 0), ("speculate", 0), ("force_remask_window", 1)) if is_seeded else ():
        if getattr(settings, name) > most:
            raise RequestError(f"{family} fills one block after a causal context. Leave {name} at {most}.", name)
    if not (settings.causal_context or is_seeded):
        raise RequestError("causal_context is for Nemotron's algorithm diffusion. Leave it out.", "causal_context")
    if settings.thinking_token_budget is not None:
        has_markers = None not in map(config.tokenizer.token_id, THOUGHT_MARKERS)
        if not (has_markers and (settings.in_order or is_seeded) and settings.causal_context):
            raise RequestError(
                "thinking_token_budget needs a causal context, and <think> and </think> as tokens. Leave it out.",
                "thinking_token_budget",
            )


def _check_methods(config: EngineConfig, settings: RequestSettings) -> None:
    if settings.remask_method == "count_set" and "count_set" not in config.remask_methods:
        raise RequestError(
            f"remask_method count_set needs a critic. Start with --critic_ckpt_path, or use actor_only. {HOW_TO_TRAIN}",
            "remask_method",
        )
    if settings.remask_method == "count_set" and settings.force_remask_window > MAX_WINDOW:
        raise RequestError(
            f"The critic reads at most {MAX_WINDOW} blocks. Lower force_remask_window, or use another remask_method.",
            "force_remask_window",
        )
    if settings.unmask_policy == "critic" and "critic" not in config.unmask_policies:
        raise RequestError(no_gate(config), "unmask_policy")
    for field, known in (("remask_method", config.remask_methods), ("unmask_policy", config.unmask_policies)):
        if (name := getattr(settings, field)) not in known:
            raise RequestError(f"{field} {name!r} is unknown. Use {', '.join(sorted(known))}.", field)
    if settings.needs_judge and config.judges.isdisjoint((settings.remask_method, "count_set")):
        raise RequestError(no_judge(config), "max_tries" if settings.max_tries > 1 else "best_of")


def _check_family(config: EngineConfig, settings: RequestSettings) -> None:
    card, family, mode = config.card, config.family_name, settings.llada_fast_mode
    if settings.edit_threshold is not None and not card.edits:
        raise RequestError(
            f"{family} was not trained to edit its tokens, as LLaDA2.1 was. Leave edit_threshold out.", "edit_threshold"
        )
    if mode in CACHED_MODES and not card.supports_cache:
        problem = f"A {card.architecture} actor has no cache for {mode}. Use full_window or truncate_future."
    elif mode in card.fast_modes:
        return
    elif card.block_causal:
        problem = f"{family} is block-causal: its exact cache is always on, and {mode} saves nothing. Leave it out."
    else:
        problem = f"{family} has no {mode}. Use {' or '.join(card.fast_modes)}."
    raise RequestError(problem, "llada_fast_mode")
