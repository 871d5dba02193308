"""Sets up a run of `acdir train-actor`, checking all input before the model loads."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.identity import fingerprints
from acdir_server.engine.loading.budget import GIB
from acdir_server.engine.loading.devices import choose_device, choose_dtype
from acdir_server.engine.loading.memory import peak_memory_bytes
from acdir_server.errors import UsageError
from acdir_server.evaluation.folder import explain_disk_errors
from acdir_server.networks.loader.transformer_store import load_transformer
from acdir_server.options import EngineOptions
from acdir_server.training.actor.examples import Examples, generator_for
from acdir_server.training.actor.learning import Learning
from acdir_server.training.actor.lora import Lora
from acdir_server.training.actor.memory import REMEDY, Rows, rows_that_fit
from acdir_server.training.actor.network import Network
from acdir_server.training.actor.output import check_disk, write_actor, write_drafter
from acdir_server.training.actor.own_replies import INVENTED_TOKENS, OwnReplies
from acdir_server.training.actor.plan import Plan
from acdir_server.training.clock import Clock
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.recipes import ActorData, ActorRecipe
from acdir_server.training.workspace import Workspace
from acdir_server.version import __version__

_USES_OF_A_REPLY = 3  # In a drafter's training, if there is time to write that many replies.
_WEIGHT_DECAY = 0.01
_PADDING = 16  # An upper bound on the columns that alignment adds.


def train_actor(
    options: EngineOptions, data: ActorData, recipe: ActorRecipe, output: Path, save_seconds: float = 60
) -> str:
    """Train into `output`, or resume the run there. Return a report."""
    # With a canvas of one token, the planner refuses only prompts that fit in no case.
    config = EngineConfig(EngineOptions(**options.named() | {"critic_ckpt_path": "", "gen_length": 1}))
    device = choose_device(options.device)
    plan, dtype = Plan(config, data, recipe, device), choose_dtype(None, device)
    rows, workspace, finished = rows_that_fit(plan, device, dtype), Workspace(output), False
    with explain_disk_errors(output):
        base, run = config.fetch_weights(), _identity(plan, recipe)
        try:
            workspace.claim(run, "to train an actor further, name it as --ckpt_path")
            check_disk(plan, base, output)
            objective, model = plan.objective, load_transformer(base, device, dtype)
            longest = plan.longest + INVENTED_TOKENS + objective.gen_length + 2 * objective.block_length + _PADDING
            network, lora = Network(model, longest), Lora(model, plan.lora_rank, generator_for(options.seed, "lora"))
            optimizer, clock = Optimizer(lora, weight_decay=_WEIGHT_DECAY), Clock(recipe.max_minutes)
            learning = Learning(plan, network, lora, *_examples(plan, network, workspace, clock, rows), rows.trained)
            figures = learning.run(optimizer, workspace, clock, save_seconds)
            record = run | figures | {"version": __version__, "data": Path(data.data or "demo").name}
            record |= {"seconds": round(clock.seconds), "peak_memory_gib": round(peak_memory_bytes(device) / GIB, 1)}
            adapter = list(lora.by_stored_tensor(model))
            if plan.drafts:
                write_drafter(plan, adapter, record, output)
            else:
                write_actor(plan, adapter, record, base, output)
            finished = True
        except torch.OutOfMemoryError as error:
            raise UsageError(
                f"{device} ran out of memory. To resume in smaller passes, add a lower --max_memory_gib. Or: {REMEDY}"
            ) from error
        finally:
            workspace.release(finished)
    cycles = f", and a cycle gains {figures['tokens_per_cycle']:.2f} tokens" if "tokens_per_cycle" in figures else ""
    return (
        f"After {figures['steps_taken']} steps on {figures['examples']} examples, the loss on "
        f"{figures['validation_examples']} others is {figures['validation_loss']:.4f}{cycles}."
    )


def _examples(
    plan: Plan, network: Network, workspace: Workspace, clock: Clock, rows: Rows
) -> tuple[Examples, Examples]:
    """Return the examples for training and for validation. A drafter's replies are written first."""
    if not plan.drafts:
        return plan.training, plan.validation
    config, count = plan.config, max(plan.steps * plan.batch_size // _USES_OF_A_REPLY, plan.batch_size)
    writer = OwnReplies(
        network,
        workspace,
        clock,
        plan.objective.gen_length,
        config.special.ends,
        plan.closing,
        rows.written,
        config.options.seed,
    )
    validation = writer.for_validation(plan.validation)
    return writer.for_training(plan.training, plan.question_lengths, count), validation


def _identity(plan: Plan, recipe: ActorRecipe) -> dict[str, Any]:
    """Return the values that must match to resume a run. The device and its memory may change."""
    return {
        **recipe.model_dump(include={"objective", "max_minutes"}),
        **{name: getattr(plan, name) for name in ("steps", "batch_size", "learning_rate", "lora_rank")},
        **{name: value for name, value in asdict(plan.objective).items() if name.endswith("length")},
        "mask_id": plan.mask,
        "seed": plan.config.options.seed,
        "examples_fingerprint": Examples.join([plan.training, plan.validation]).fingerprint(),
        "actor_hash": fingerprints(plan.config)["actor_hash"],
    }
