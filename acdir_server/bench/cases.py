"""The benchmark's cases."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from acdir_server.bench import workloads
from acdir_server.bench.options import SHAPES, BenchOptions
from acdir_server.bench.workloads import FIXED, QUIET_CRITIC, Call
from acdir_server.errors import UsageError
from acdir_server.networks.card import ActorCard

MAIN_CASES = ["plain_loop", "full_window", "dual_cache", "dual_cache_32", "fp8_full_window", "fp8_dual_cache_32"]
BLOCK_CAUSAL_MAIN_CASES = ["plain_loop", "exact_cache", "exact_cache_32", "exact_cache_128"]
CANVAS_MAIN_CASES = ["canvas", "fp8_canvas"]
THREE_MODE_MAIN_CASES = ["autoregressive", "self_speculation", "diffusion"]
DEMO_CASES = ["demo_plain_loop", "demo"]
_FULL, _DUAL = {"llada_fast_mode": "full_window"}, {"llada_fast_mode": "dual_cache"}
_CHEAP_REFRESH = {**_DUAL, "cache_refresh_blocks": 0}
# No canvas can end early, since it would need more agreeing steps than it has.
_FIXED_CANVAS = {"max_denoising_steps": 16, "stability_threshold": 16}
_NEVER_CONFIDENT = {"unmask_policy": "threshold", "confidence_threshold": 1}
_FP8 = {"quantization": "fp8"}
_LORA = {"lora_modules": [f"lora={SHAPES / 'rank-16-lora'}"]}  # It has only a config, so it needs random weights.
_INTEGERS = {"int8": 12, "int4": 8}  # Each format's memory budget for an 8B model, in GiB.


@dataclass(frozen=True)
class Case:
    name: str
    clients: int
    calls: Callable[[], list[Call]]
    server: dict[str, Any] | None = field(default_factory=dict)  # Server options; None runs the plain loop.
    has_limit: bool = False  # Whether its passes, and so its physical limit, are known beforehand.
    series: str | None = None  # The plot series that the case belongs to.
    peer: bool = False  # Run on LMDeploy's engine instead of ACDiR's.


def standard_calls(bench: BenchOptions, gen_length: int, count: int, settings: dict[str, Any]) -> list[Call]:
    return workloads.random_prompts(count, bench.prompt_tokens, {**FIXED, "gen_length": gen_length, **settings})


def main_cases(card: ActorCard, on_gpu: bool) -> list[str]:
    """Return the names of the cases that run by default."""
    if not (on_gpu or card.block_causal):
        return DEMO_CASES
    if card.seeded_blocks:
        return THREE_MODE_MAIN_CASES
    if card.canvas_length:
        return CANVAS_MAIN_CASES
    return BLOCK_CAUSAL_MAIN_CASES if card.block_causal else MAIN_CASES


def all_cases(bench: BenchOptions, gen_length: int, with_critic: bool, card: ActorCard | None = None) -> list[Case]:
    """Return every benchmark case for the model's card, or for LLaDA if there is no card."""

    def standard(
        name: str, settings: dict[str, Any], clients: int, server: dict[str, Any], series: str = "", limit: bool = True
    ) -> Case:
        count = 2 if clients == 1 else clients
        calls = partial(standard_calls, bench, gen_length, count, settings)
        return Case(name + f"_{clients}" * (clients > 1), clients, calls, server, limit, series or None)

    def few_shot(settings: dict[str, Any], name: str = "few_shot") -> Case:
        calls = partial(workloads.random_prompts, 32, 1024, {**FIXED, "gen_length": 256, **settings})
        return Case(f"{name}_32", 32, calls, has_limit=True)

    if card and card.canvas_length:
        within_24_gb = {"quantization": "int4", "max_memory_gib": 22}
        formats: dict[str, dict[str, Any]] = {"": {}, "fp8_": _FP8, "int4_": within_24_gb}
        generate = partial(standard_calls, bench, gen_length, 1, _FIXED_CANVAS)
        return [Case("transformers_generate", 1, generate, None, series="transformers")] + [
            standard(f"{name}canvas", _FIXED_CANVAS, clients, server, f"{name}canvas")
            for name, server in formats.items()
            for clients in (1, 32)
        ]
    if card and card.seeded_blocks:
        # The salt keeps one algorithm from finding another's prompts in the cache.
        own = {name: {"algorithm": name, "cache_salt": name} for name in THREE_MODE_MAIN_CASES}
        return [
            standard(name, settings, clients, {}, name, limit=name == "autoregressive")
            for name, settings in own.items()
            for clients in (1, 32)
        ]
    if card and card.block_causal:
        ours = [standard("exact_cache", {}, clients, {}, "ACDiR") for clients in (1, 32, 128)]
        peers = [
            replace(standard("lmdeploy_engine", {}, case.clients, {}, "LMDeploy", limit=False), peer=True)
            for case in ours
        ]
        # With a KV cache, the plain loop's rate hardly depends on canvas length, and a full canvas takes a minute.
        plain = partial(standard_calls, bench, min(gen_length, 64), 1, {})
        return [
            Case("plain_loop", 1, plain, None, series="plain loop"),
            *ours,
            few_shot({}),
            *(standard("fp8_exact_cache", {}, case.clients, _FP8, "ACDiR, FP8") for case in ours),
            *(standard(f"{name}_exact_cache", {}, 1, {"quantization": name}) for name in _INTEGERS),
            *(peers if card.architecture == "sdar" else ()),
        ]
    short = {**FIXED, "gen_length": 128}
    gsm8k = partial(workloads.questions, bench.data)
    one_block = {**FIXED, **_DUAL, "gen_length": 32}
    long_context = {"max_model_len": 32768, "rope_scaling": 55, "max_memory_gib": 46}
    long_request = partial(workloads.random_prompts, 1, 32768 - 128, short | _DUAL)
    # Standard-size passes, but a sixteenth as many: the full schedule would take minutes with 32 clients.
    few_steps = _FULL | {"block_steps": 1}
    offloaded = {"offload": ["weights"], "max_memory_gib": 12}
    return [
        Case("plain_loop", 1, partial(standard_calls, bench, gen_length, 1, {}), None, series="plain loop"),
        standard("full_window", _FULL, 1, {}, "full_window"),
        standard("full_window_critic", _FULL | QUIET_CRITIC, 1, {}),
        *(standard("dual_cache", _DUAL, clients, {}, "dual_cache") for clients in (1, 4, 16, 32)),
        few_shot(_DUAL),
        *(standard("speculate", _DUAL | {"speculate": 3}, clients, {}) for clients in (1, 32)),
        # No random prediction reaches the threshold, so each of these commits one token a pass.
        standard("one_token", _DUAL | {"block_steps": 32}, 1, {}),
        standard("one_token_threshold", _DUAL | _NEVER_CONFIDENT, 1, {}, limit=False),
        standard("one_token_gate", _DUAL | _NEVER_CONFIDENT | {"unmask_policy": "critic"}, 1, {}, limit=False),
        standard("cheap_refresh", _CHEAP_REFRESH, 32, {}),
        few_shot(_CHEAP_REFRESH, "few_shot_cheap_refresh"),
        standard("fp8_cheap_refresh", _CHEAP_REFRESH, 32, _FP8),
        *(standard("dual_cache_critic", _DUAL | QUIET_CRITIC, clients, {}) for clients in (1, 32)),
        *(
            standard(f"lora_{mode}", {"llada_fast_mode": mode, "model": "lora"}, clients, _LORA, limit=False)
            for mode, clients in (("full_window", 1), ("dual_cache", 1), ("dual_cache", 32))
        ),
        standard("fp8_full_window", _FULL, 1, _FP8, "full_window, FP8"),
        *(standard("fp8_dual_cache", _DUAL, clients, _FP8, "dual_cache, FP8") for clients in (1, 4, 16, 32)),
        standard("lmdeploy_full_window", _FULL, 1, {"actor_forward_backend": "lmdeploy"}),
        standard("within_20_gib", _FULL, 1, {"max_memory_gib": 20}),
        *(
            standard(f"{name}_{mode}", {"llada_fast_mode": mode}, 1, {"quantization": name, "max_memory_gib": gib})
            for name, gib in _INTEGERS.items()
            for mode in ("full_window", "dual_cache")
        ),
        standard("few_steps", few_steps, 32, {}),
        standard("offload_weights_few_steps", few_steps, 32, offloaded),
        Case("gsm8k_plain_loop", 1, partial(gsm8k, 2, short), None),
        Case("gsm8k_critic_32", 32, partial(gsm8k, 32, short | _FULL | QUIET_CRITIC), has_limit=True),
        Case("traffic", 96, partial(workloads.traffic, bench.data, 96, 10, with_critic), has_limit=True),
        Case("long_prompts", 256, partial(workloads.random_prompts, 256, 3500, one_block), has_limit=True),
        Case("long_context", 1, long_request, long_context),
        Case(
            "offload_cache_long_context", 1, long_request, long_context | {"offload": ["cache"], "max_memory_gib": 24}
        ),
        Case("likelihood_plain_loop", 1, partial(workloads.multiple_choice, 16), None),
        Case("likelihood_32", 32, partial(workloads.multiple_choice, 256)),
        Case("demo_plain_loop", 1, partial(workloads.demo_problems, 16), None),
        Case("demo", 16, partial(workloads.demo_problems, 16)),
    ]


def choose_cases(cases: list[Case], patterns: list[str]) -> list[Case]:
    names = [case.name for case in cases]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"No case is called {pattern}. Choose from: {', '.join(names)}.")
    return [case for case in cases if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
