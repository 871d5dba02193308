"""Sets up a run of `acdir train-critic`, checking all input before the actor loads."""

import dataclasses
import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import critic_hash, fingerprint, fingerprints
from acdir_server.engine.engine import Engine
from acdir_server.engine.loading.budget import GIB
from acdir_server.engine.loading.devices import choose_device
from acdir_server.engine.loading.memory import peak_memory_bytes
from acdir_server.errors import UsageError
from acdir_server.evaluation.folder import explain_disk_errors
from acdir_server.evaluation.former_defaults import restore_former_defaults
from acdir_server.evaluation.judge import without_scorer_options
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.network import Critic
from acdir_server.networks.critic.store import load_critic, random_critic, save_critic
from acdir_server.networks.loader.checkpoint import locate
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import MAX_WINDOW, DecodingSettings
from acdir_server.training.former_state import former_options, is_former, migrate_checkpoint
from acdir_server.training.judge_only import judge_only_recipe, run_judge_stages
from acdir_server.training.judge_training import Exploring
from acdir_server.training.problem_sets import ProblemSets
from acdir_server.training.ranks import Ranks
from acdir_server.training.recipes import CriticData, CriticRecipe
from acdir_server.training.report import record, report
from acdir_server.training.run import TrainingRun
from acdir_server.training.selection import Choice
from acdir_server.training.stages import run_stages
from acdir_server.training.workspace import Workspace
from acdir_server.utils.heap import rare_collections
from acdir_server.version import __version__

log = logging.getLogger(__name__)

_ENGINE_SHARE = 0.8  # The engine's fraction of a GPU's free memory.
# Up to this width, a pass of the default length takes the host longer than the GPU. So passes are long and kept full.
_SMALL_WIDTH, _LONG_PASS, _LONG_PASSES_FROM_GIB, _PARTS_AT_ONCE = 1024, 32768, 8, 20
_LAYERS = 2  # Of the judge, and of the gate.


def train_critic(
    options: EngineOptions, data: CriticData, recipe: CriticRecipe, output: Path, save_seconds: float = 60
) -> str | None:
    """Train a critic into `output`, or resume the run there. Return the report on rank 0, and None elsewhere."""
    workspace = Workspace(output)
    begun = workspace.begun()
    data, recipe = former_options(begun, data, recipe) if is_former(begun) else (data.scaled(recipe.scale), recipe)
    flags, recipe = recipe.model_fields_set, recipe.scaled()
    if not (recipe.supervised_steps or options.critic_ckpt_path):
        raise UsageError("There is nothing to train. Give --supervised_steps above 0.")
    if options.unmask_policy == "critic":
        raise UsageError("Training tries the gate itself. Leave --unmask_policy critic out.")
    with closing(Ranks()) as ranks, explain_disk_errors(output), rare_collections():
        if not ranks.leads:
            logging.getLogger("acdir_server").setLevel(logging.ERROR)
        placed = ranks.device(options.device, options.devices)
        overrides = {"critic_ckpt_path": "", "remask_method": "actor_only", "device": placed}
        config = EngineConfig(EngineOptions(**without_scorer_options(data.scorer, options).named() | overrides))
        if config.card.is_only_autoregressive:
            raise UsageError(f"A critic remasks tokens, and {config.family_name} has no masks. Give a diffusion model.")
        if config.defaults().get("algorithm") in config.sampler_plugins:
            raise UsageError("A sampler plug-in uses no critic. Leave --algorithm out.")
        if config.card.seeded_blocks:  # The critic stores the algorithm, so its server defaults to diffusion too.
            if options.algorithm != "diffusion":
                raise UsageError("A critic remasks tokens, which only diffusion does. Leave --algorithm out.")
            config = EngineConfig(EngineOptions(**config.options.named() | {"algorithm": "diffusion"}), config.commits)
        planner = Planner(config)
        if planner.defaults.force_remask_window > MAX_WINDOW:
            raise UsageError(f"A critic reads at most {MAX_WINDOW} blocks. Lower --force_remask_window.")
        named = {"gen_length": planner.defaults.gen_length}  # Otherwise block-causal rollouts may fill the context.
        stored_as = {"block_length": planner.defaults.block_length}  # Stored even if Dream decoded a single block.
        if has_former_defaults := bool(begun) and "tokens_per_step" not in begun:
            restore_former_defaults(config)
            planner = Planner(config)
        sets = ProblemSets(data, planner, options)
        if config.card.canvas_length:
            recipe = judge_only_recipe(recipe, flags, sets, config.family_name)
        start = locate(options.critic_ckpt_path, "critic") if options.critic_ckpt_path else None
        device = choose_device(config.options.first_device)
        if device.type == "cpu" and recipe.rollouts >= CriticRecipe().rollouts:
            log.info("On a CPU the whole recipe takes hours. --scale 0.25 is quicker.")
        critic = _first_critic(config, recipe, start).to(device)
        run, finished = {**recipe.model_dump(), **_identity(config, planner, sets, start), **stored_as}, False
        try:
            if ranks.leads:
                workspace.claim(run, "to train a critic further, name it as --critic_ckpt_path")
                migrate_checkpoint(workspace)
            ranks.gather([])
            rule, parts_at_once = Exploring(critic), _PARTS_AT_ONCE if _is_host_bound(config, device) else 1
            with Engine(
                rules={"count_set": rule}, **_engine_sizes(config, device) | named | config.options.named()
            ) as engine:
                engine.config.unmask_policies.update(["critic"] if critic.gate else [])
                if has_former_defaults:
                    restore_former_defaults(engine.config)
                    engine.planner = Planner(engine.config)
                training = TrainingRun(engine, critic, sets, recipe, ranks, workspace, save_seconds, parts_at_once)
                choice, facts = (run_judge_stages if config.card.canvas_length else run_stages)(training, rule)
            ranks.gather([])
            if ranks.leads:
                facts |= {"version": __version__, "ranks": ranks.count, "data": Path(data.data or "demo").name}
                facts |= {"peak_memory_gib": round(peak_memory_bytes(device) / GIB, 1), "validation": record(choice)}
                facts |= {"first_critic": critic.config.training} if start else {}
                accept_scores = (choice.chosen.accept_score, recipe.accept_score, critic.config.accept_score)
                critic.config = dataclasses.replace(
                    critic.config,
                    settings=_settings_to_store(config, choice),
                    accept_score=next(each for each in accept_scores if each is not None),
                    training=run | facts,
                )
                save_critic(critic, output)
                finished = True
            ranks.gather([])  # No rank exits before the save, as torchrun stops all ranks when one fails.
            return report(choice, sets.has_references) if ranks.leads else None
        finally:
            workspace.release(finished)


def _settings_to_store(config: EngineConfig, choice: Choice) -> dict[str, Any]:
    """Return the chosen settings, with the decoding flags and environment under which they were validated."""
    given = DecodingSettings(**config.layers[-2] | config.layers[-1])
    unused = set() if choice.chosen.settings.get("unmask_policy") in config.policy_plugins else {"plugin_options"}
    flags = given.model_dump(mode="json", include=given.model_fields_set - unused)
    return flags | {"retry": "backtrack"} | choice.chosen.settings


def _is_host_bound(config: EngineConfig, device: torch.device) -> bool:
    return device.type == "cuda" and config.card.width <= _SMALL_WIDTH


def _engine_sizes(config: EngineConfig, device: torch.device) -> dict[str, Any]:
    """Limit the engine's memory, since its KV cache would take what training needs. A small actor gets long passes."""
    if device.type != "cuda":
        return {}
    sizes: dict[str, Any] = {"max_memory_gib": _ENGINE_SHARE * torch.cuda.mem_get_info(device)[0] / GIB}
    limit = config.options.max_memory_gib or sizes["max_memory_gib"]
    has_long_passes = _is_host_bound(config, device) and limit >= _LONG_PASSES_FROM_GIB
    return sizes | ({"max_batch_tokens": _LONG_PASS} if has_long_passes else {})


def _first_critic(config: EngineConfig, recipe: CriticRecipe, start: Path | None) -> Critic:
    options = config.options
    sizes: dict[str, Any] = {"width": recipe.critic_width, "layers": recipe.critic_layers, "heads": recipe.critic_heads}
    if start is None:
        sized = CriticConfig({}, **sizes, time_embed_dim=options.time_embed_dim or CriticConfig.time_embed_dim)
        critic = random_critic(dataclasses.replace(sized, actor=actor_fit(config.card)), options.seed)
    else:
        critic = load_critic(start)
        critic.config.check_fits(config.card, start)
        asked = {f"critic_{name}": size for name, size in sizes.items() if f"critic_{name}" in recipe.model_fields_set}
        for flag, size in (asked | {"time_embed_dim": options.time_embed_dim}).items():
            if size not in (0, actual := getattr(critic.config, flag.removeprefix("critic_"))):
                raise UsageError(f"--{flag} is {size}, and that of {start} is {actual}. Leave the flag out.")
    actor = actor_fit(config.card) | {"name": Path(options.ckpt_path).absolute().name if options.ckpt_path else "demo"}
    layers: dict[str, Any] = {"answer_layers": 0, "judge_layers": critic.config.judge_layers or _LAYERS}
    layers["gate_layers"] = critic.config.gate_layers or (_LAYERS if recipe.gate_steps else 0)
    changes: dict[str, Any] = layers | {"accept_score": CriticConfig.accept_score} if recipe.answer_steps else {}
    if start is None or "safe_confidence" in recipe.model_fields_set:
        changes["safe_confidence"] = recipe.safe_confidence
    new_config = dataclasses.replace(critic.config, actor=actor, **changes)
    extended = random_critic(new_config, options.seed)
    extended.load_state_dict(critic.state_dict(), strict=False)  # The judge and the gate may be new.
    return extended


def _identity(config: EngineConfig, planner: Planner, sets: ProblemSets, start: Path | None) -> dict[str, Any]:
    """Return the values besides the recipe that must match to resume a run. The device and ranks may change."""
    options = config.options
    config.fetch_weights()
    deciding = set(DecodingSettings.model_fields) - {"remask_method", "logprobs_mode"}
    decoding = planner.defaults.model_dump(mode="json", include=deciding)
    return {
        **decoding,
        **options.model_dump(mode="json", include={"seed", "random_weights", "time_embed_dim", "rope_scaling"}),
        "quantization": options.quantization,
        "scorer": sets.options.scorer,
        **sets.judge.identity(),
        "problems_fingerprint": sets.fingerprint()[:16],
        **{name: value for name, value in fingerprints(config).items() if not name.startswith("critic")},
        "first_critic_fingerprint": fingerprint(start),
        "first_critic_hash": critic_hash(start),
    }
