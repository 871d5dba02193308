"""Builds an engine's remask rules and unmask policies (built-in, plug-in or passed in), and each job's algorithm."""

import importlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.algorithms.base import DecodingAlgorithm, DecodingContext, Method
from acdir_server.decoding.algorithms.plugin_sampler import PluginSampler
from acdir_server.decoding.policies import policy_names
from acdir_server.decoding.policy import Policy, built_in_policy
from acdir_server.decoding.remask import Rule
from acdir_server.decoding.rules import rule_names
from acdir_server.errors import CheckpointError, RequestError, UsageError
from acdir_server.jobs import Job
from acdir_server.networks.critic.network import Critic
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.planner.settings_checks import no_gate, no_judge
from acdir_server.settings import canonical_name

_ALGORITHM_FILES = {"self_speculation": "draft_verify"}  # Any other algorithm's file has its name.


def build_rules(
    config: EngineConfig,
    critic: Critic | None,
    device: torch.device,
    dtype: torch.dtype,
    given: Mapping[str, Rule] | None = None,
) -> dict[str, Rule]:
    """Return the rules by name. `given` overrides the others, and a `build` that returns None is skipped."""
    rules = {
        name: importlib.import_module(f"acdir_server.decoding.rules.{name}").build(critic) for name in rule_names()
    }
    path = config.critic_path if config.critic_plugin else None
    offered = {"path": path, "device": device, "dtype": dtype, "card": config.card}
    for name, plugin in config.rule_plugins.items():
        try:
            rules[name] = plugin.module.build(critic, **{each: offered[each] for each in plugin.build_parameters})
        except CheckpointError as error:
            raise CheckpointError(f"The plug-in {name} cannot load its critic. {error}") from error
        except Exception as error:  # User code can raise anything.
            raise UsageError(
                f"build() of the plug-in {name} raised {type(error).__name__}: {first_line(error)}. Correct it."
            ) from error
        if not isinstance(rules[name], Rule | None):
            raise UsageError(f"build() of the plug-in {name} returned no rule. Return an instance of a Rule.")
    rules |= {canonical_name(name): rule for name, rule in (given or {}).items()}
    return {name: rule for name, rule in rules.items() if rule}


def rule_key(config: EngineConfig, name: str, critic: str | None) -> str:
    """Return a rule's key in `Models.rules`. A rule that is handed the critic is built once for each critic."""
    is_other = critic is not None and config.critics[critic].path != config.critic_path
    return f"{name} ({critic})" if is_other and (name == "count_set" or name in config.rule_plugins) else name


def rules_of_critic(config: EngineConfig, critic: str, built: Mapping[str, Rule]) -> dict[str, Rule]:
    """Return, by `rule_key`, the rules that were handed this one of `config.critics`."""
    return {key: rule for name, rule in built.items() if (key := rule_key(config, name, critic)) != name}


def build_policies(config: EngineConfig) -> dict[str, Policy]:
    policies = {name: built_in_policy(name) for name in policy_names()}
    for name, plugin in config.policy_plugins.items():
        policies[name] = plugin.module.policy
        if not isinstance(policies[name], Policy):
            raise UsageError(f"`policy` in the plug-in {name} is no policy. Set it to an instance of a Policy.")
    return policies


def default_methods(config: EngineConfig, names: Iterable[str]) -> list[Method]:
    """Return the methods with their `--plugin_options`, skipping any method that needs further options."""
    methods = []
    for name in names:
        with suppress(RequestError):
            methods.append(_method(config, name, config.options.plugin_options))
    return methods


def build_algorithm(
    config: EngineConfig,
    rules: Mapping[str, Rule],
    job: Job,
    chunk_tokens: int,
    cache_tokens: int,
    window_tokens: int = 0,
) -> DecodingAlgorithm:
    """Return the algorithm that decodes a job. A rule without a judge borrows the critic's, if the job needs one."""
    settings = job.settings
    rule, policy = (
        _method(config, name, settings.plugin_options) for name in (settings.remask_method, settings.unmask_policy)
    )
    rule = replace(rule, name=rule_key(config, rule.name, settings.critic))
    critic = Method(rule_key(config, "count_set", settings.critic))
    if rule.name not in ("actor_only", *rules):
        raise RequestError(f"The plug-in {rule.name} builds no rule on this server. Start it with the critic it needs.")
    offered = [rule, critic] if job.needs_judge else [rule]
    judge = next((each for each in offered if each.name in rules and rules[each.name].judges_answers), None)
    if judge is None and job.needs_judge:
        raise RequestError(no_judge(config))
    context = DecodingContext(config.card, config.special, config.tokenizer, policy, rule, chunk_tokens, cache_tokens)
    context = replace(context, sequence_tokens=config.context, max_gen_length=config.max_gen_length)
    if plugin := config.sampler_plugins.get(settings.algorithm):
        sampler = _method(config, plugin.name, settings.plugin_options)
        return PluginSampler(job, replace(context, sampler=sampler), plugin.module.decode)
    if window_tokens:
        context = replace(context, window_tokens=window_tokens)
    if policy.name == "critic":
        if critic.name not in rules:
            raise RequestError(no_gate(config))
        context = replace(context, gate=critic)
    if rule.name in rules and (safe_confidence := rules[rule.name].safe_confidence) is not None:
        context = replace(context, safe_confidence=safe_confidence)
    if judge:
        context = replace(
            context, judge=judge, accept_score=rules[judge.name].accept_score, retry=rules[judge.name].retry
        )
    module = _ALGORITHM_FILES.get(settings.algorithm, settings.algorithm)
    return importlib.import_module(f"acdir_server.decoding.algorithms.{module}").build(job, context)


def _method(config: EngineConfig, name: str, plugin_options: Mapping[str, Any]) -> Method:
    plugin = config.rule_plugins.get(name) or config.policy_plugins.get(name) or config.sampler_plugins.get(name)
    if plugin is None or (options := plugin.options(plugin_options)) is None:
        return Method(name)
    return Method(name, json.dumps(plugin.effective_options(plugin_options), sort_keys=True), options)
