"""Sets up a run of `acdir train-critic`, checking all input before the actor loads."""

import dataclasses
import logging
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import critic_hash, fingerprint, fingerprints
from acdir_server.decoding.rules.count_set import CountSet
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
from acdir_server.settings import DecodingSettings
from acdir_server.training.answer_run import ALWAYS_RETRY, AlwaysRetry, AnswerRun
from acdir_server.training.comparison import FINISHED, compare, comparison_report
from acdir_server.training.critic_run import CriticRun
from acdir_server.training.critic_stages import EXPLORE, Stages
from acdir_server.training.problem_sets import ProblemSets
from acdir_server.training.ranks import Ranks
from acdir_server.training.recipes import VERSION_1_DEFAULTS, CriticData, CriticRecipe
from acdir_server.training.reward import Explorer
from acdir_server.training.workspace import Workspace
from acdir_server.version import __version__

log = logging.getLogger(__name__)

_ENGINE_SHARE = 0.8  # The engine's fraction of a GPU's free memory.
_ANSWER_LAYERS = 2


def train_critic(
    options: EngineOptions, data: CriticData, recipe: CriticRecipe, output: Path, save_seconds: float = 60
) -> str | None:
    """Train a critic into `output`, or resume the run there. Return the report on rank 0, and None elsewhere."""
    workspace = Workspace(output)
    begun = workspace.begun()
    recipe = _as_version_1(recipe, output) if begun.get("format_version") == 1 else recipe.scaled()
    data = data.scaled(recipe.scale)
    if not (recipe.supervised_steps or recipe.reward_steps or options.critic_ckpt_path):
        raise UsageError("There is nothing to train. Give --supervised_steps or --reward_steps above 0.")
    with closing(Ranks()) as ranks, explain_disk_errors(output):
        if not ranks.leads:
            logging.getLogger("acdir_server").setLevel(logging.ERROR)
        placed = ranks.device(options.device, options.devices)
        overrides = {"critic_ckpt_path": "", "remask_method": "actor_only", "device": placed}
        config = EngineConfig(EngineOptions(**without_scorer_options(data.scorer, options).named() | overrides))
        planner = Planner(config)
        named = {"gen_length": planner.defaults.gen_length}  # Otherwise block-causal rollouts may fill the context.
        stored_as = {"block_length": planner.defaults.block_length}  # Stored even if Dream decoded a single block.
        if has_former_defaults := bool(begun) and "tokens_per_step" not in begun:
            restore_former_defaults(config)
            planner = Planner(config)
        sets = ProblemSets(data, planner, options)
        start = locate(options.critic_ckpt_path, "critic") if options.critic_ckpt_path else None
        device = choose_device(config.options.first_device)
        if device.type == "cpu" and recipe.rollouts >= CriticRecipe().rollouts:
            log.info("On a CPU the whole recipe takes an hour or more. --scale 0.25 is quicker.")
        critic = _first_critic(config, recipe, start).to(device)
        run, finished = {**recipe.model_dump(), **_identity(config, planner, sets, start), **stored_as}, False
        try:
            if ranks.leads:
                workspace.claim(run)
            ranks.gather([])
            explorer = Explorer(_token_network(critic).to(device))
            rules = {
                "count_set": CountSet(explorer.critic),
                EXPLORE: explorer,
                ALWAYS_RETRY: AlwaysRetry(critic),
                FINISHED: CountSet(critic),
            }
            with Engine(rules=rules, **_memory_limit(device) | named | config.options.named()) as engine:
                if has_former_defaults:
                    restore_former_defaults(engine.config)
                    engine.planner = Planner(engine.config)
                record, report = _train(critic, Stages(engine, explorer, sets, recipe, ranks), workspace, save_seconds)
            ranks.gather([])
            if not ranks.leads:
                return None
            facts = {"version": __version__, "ranks": ranks.count, "data": Path(data.data or "demo").name}
            facts["peak_memory_gib"] = round(peak_memory_bytes(device) / GIB, 1)
            facts |= {"first_critic": critic.config.training} if start else {}
            critic.config = dataclasses.replace(critic.config, training=run | facts | record)
            save_critic(critic, output)
            finished = True
            return report
        finally:
            workspace.release(finished)


def _as_version_1(recipe: CriticRecipe, output: Path) -> CriticRecipe:
    """Return the recipe to resume a version 1 run. Its rollouts have no verdicts, so the newer stages stay off."""
    recipe = CriticRecipe(**VERSION_1_DEFAULTS | recipe.model_dump(exclude_unset=True))
    if recipe.answer_steps or recipe.labels != "rejection" or recipe.scale != 1:
        raise UsageError(
            f"An earlier release began the run in {output}. Finish it with its own command, and then name it as "
            "--critic_ckpt_path to train it further. Or give a new --output."
        )
    return recipe


def _train(critic: Critic, stages: Stages, workspace: Workspace, save_seconds: float) -> tuple[dict[str, Any], str]:
    """Train the token network and the answer head, then compare. Return the training record and the report."""
    tokens = CriticRun(stages, workspace, save_seconds)
    critic.load_state_dict(tokens.train().state_dict(), strict=False)
    record, reports = {}, [tokens.report()]
    if critic.answer_head and stages.recipe.answer_steps:
        facts = AnswerRun(stages, critic.answer_head, workspace, save_seconds).train(tokens.trajectories)
        critic.config = dataclasses.replace(critic.config, accept_score=facts.accept_score)
        stages.engine.models.rules[FINISHED].accept_score = facts.accept_score
        record["answer_head"] = facts._asdict()
        reports.append(str(facts))
    points = compare(stages, workspace, critic.config.judges_answers)
    whole_record = {**tokens.record(), **record, "comparison": [point.as_json() for point in points]}
    return whole_record, "\n\n".join([*reports, comparison_report(points)])


def _token_network(critic: Critic) -> Critic:
    """Return a copy of the critic without the answer head, for the stages that precede the head's training."""
    network = random_critic(dataclasses.replace(critic.config, answer_layers=0))
    network.load_state_dict(critic.state_dict(), strict=False)
    return network


def _memory_limit(device: torch.device) -> dict[str, Any]:
    """Return a memory limit for the engine, whose KV cache would otherwise take the memory that training needs."""
    return {"max_memory_gib": _ENGINE_SHARE * torch.cuda.mem_get_info(device)[0] / GIB} if device.type == "cuda" else {}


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
    answer_layers = critic.config.answer_layers or (_ANSWER_LAYERS if recipe.answer_steps else 0)
    new_config = dataclasses.replace(
        critic.config, actor=actor, answer_layers=answer_layers, safe_confidence=recipe.safe_confidence
    )
    if recipe.accept_score is not None:
        new_config = dataclasses.replace(new_config, accept_score=recipe.accept_score)
    extended = random_critic(new_config, options.seed)
    extended.load_state_dict(critic.state_dict(), strict=False)  # The answer head may be new.
    return extended


def _identity(config: EngineConfig, planner: Planner, sets: ProblemSets, start: Path | None) -> dict[str, Any]:
    """Return the values besides the recipe that must match to resume a run. The device and ranks may change."""
    options = config.options
    config.fetch_weights()
    decoding = planner.defaults.model_dump(mode="json", include=set(DecodingSettings.model_fields) - {"remask_method"})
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
