"""Warm-up requests, run at startup so that no real request waits for a kernel to compile or load."""

import uuid
from contextlib import nullcontext
from typing import Any

from acdir_server.engine.core import EngineCore
from acdir_server.engine.loading.methods import default_methods, rule_key
from acdir_server.engine.model_runner.runner import CHECK_WIDTHS
from acdir_server.errors import UsageError
from acdir_server.jobs import Event, Job, Result
from acdir_server.networks.models.transformer import Transformer
from acdir_server.settings import RequestSettings
from acdir_server.settings.algorithms import RENOISE_SETTINGS
from acdir_server.text.prompts import Prompt

# The first has no graph. The widest graph comes next, since the others reuse its memory.
_WIDTHS = (CHECK_WIDTHS[-1] + 32, *reversed(CHECK_WIDTHS))
_SAMPLED: dict[str, Any] = {"temperature": 1.0, "deterministic_joint_argmax": False, "force_remask_window": 0}
_VARIANTS: list[dict[str, Any]] = [
    {},
    {"unmask_policy": "entropy"},
    {**_SAMPLED, "top_p": 0.9, "top_logprobs": 2, "logit_bias": {0: 1.0}, "unmask_policy": "random"},
    {**_SAMPLED, "top_k": 2, "cfg_scale": 1.0, "logits_eos_inf": True, "repetition_penalty": 1.1},
    {**_SAMPLED, "top_logprobs": 2, "logprobs_mode": "processed_logprobs"},
    {"min_tokens": 1, "stop_token_ids": [0]},  # A restriction, as of a grammar or a ban, where no graph holds one.
]


def warm_up(core: EngineCore, remask_methods: list[str]) -> None:
    """Capture the graphs after `forward`. Run each variant and several batch sizes, since size selects kernels."""
    actor = core.models.actor
    core.runner.graphs.capturing = True
    with actor.abridged() if isinstance(actor, Transformer) and not actor.capturable else nullcontext():
        (_run_canvas_trials if actor.card.canvas_length else _run_trials)(core, remask_methods)
    core.runner.graphs.capturing = False
    core.passes = core.graph_passes = 0


def _run_canvas_trials(core: EngineCore, remask_methods: list[str]) -> None:
    """Run each trial under a fresh cache salt, so that no later request reuses the keys of an abridged pass."""
    judging: list[dict[str, Any]] = [
        {"remask_method": name} for name in remask_methods if name in core.config.judges & core.config.remask_methods
    ]
    for variant in [*judging, {"top_logprobs": 2, "min_tokens": 1}]:
        for batch_size in (1, 3):
            _run_trial(core, batch_size, 1, max_denoising_steps=2, cache_salt=uuid.uuid4().hex, **variant)
    core.runner.release_idle_memory()


def _run_trials(core: EngineCore, remask_methods: list[str]) -> None:
    remask_methods = remask_methods if "diffusion" in core.config.card.algorithms else []
    # The methods of the named critics are warmed further down.
    shared = [name for name in remask_methods if name in core.config.remask_methods]
    for method in (each.name for each in default_methods(core.config, ["actor_only", *shared])):
        _run_checks(core, method)
        for variant in _VARIANTS:
            for batch_size in (1,) if variant else (4, 16, 48):
                _run_trial(core, batch_size, 32, block_steps=2, remask_method=method, **variant)
        core.runner.release_idle_memory()
    if core.config.card.seeded_blocks:
        _run_trial(core, 4, 2, algorithm="self_speculation", block_steps=1)
    if "critic" in core.config.unmask_policies and "count_set" in remask_methods:
        _run_gates(core)
    for critic, files in core.config.critics.items():
        for method in (each.name for each in default_methods(core.config, ["count_set", *core.config.rule_plugins])):
            if (key := rule_key(core.config, method, critic)) != method and key in remask_methods:
                _run_checks(core, method, critic)
                if method == "count_set" and files.config.gate_layers:
                    _run_gates(core, critic)


def _run_checks(core: EngineCore, method: str, critic: str | None = None) -> None:
    for width in _WIDTHS:  # One step fills the first block, and the next pass checks that block.
        _run_trial(core, 1, 2 * width, block_length=width, block_steps=1, remask_method=method, critic=critic)


def _run_gates(core: EngineCore, critic: str | None = None) -> None:
    gated: dict[str, Any] = {"unmask_policy": "critic", "confidence_threshold": 0, "critic": critic}
    for width in _WIDTHS:
        _run_trial(core, 1, width, block_length=width, block_steps=2, **gated)


def _run_trial(core: EngineCore, batch_size: int, length: int, **given: Any) -> None:
    config = core.config
    own = {name: given[name] for name in given.keys() & RENOISE_SETTINGS}
    block_length = min(given.pop("block_length", 32), config.context)
    room = config.context - 1 - (config.context % block_length if config.card.block_causal else 0)
    if config.card.seeded_blocks:
        block_length, given["cfg_scale"] = min(block_length, config.context - 1), 0
        room = config.card.whole_blocks(config.context, 1, block_length)
    given |= {"gen_length": min(length, room), "block_length": block_length, "max_total_remask_per_sample": 1}
    if "diffusion" not in config.card.algorithms:
        given |= {"cfg_scale": 0, "gen_length": min(2, room), **config.card.defaults, **own}
    settings = RequestSettings(**given, ignore_eos=True, seed=0, plugin_options=config.options.plugin_options)
    prompt = Prompt(ids=(0,), suffix_ids=(), chars=0, sha256="")
    events: list[Event] = []
    for index in range(batch_size):
        core.add(Job("warm-up", index, prompt, settings), events.append)
    while core.busy:
        core.step()
    if errors := [event.error for event in events if isinstance(event, Result) and event.error]:
        raise UsageError(f"A trial request failed. {errors[0]}")
