"""Trains the token network: rollouts, supervised steps, and a calibration of how readily it remasks."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from acdir_server.networks.critic.inputs import COUNTS, WINDOWS
from acdir_server.training.fitting import Plan, fit
from acdir_server.training.mistakes import Examples, MistakeMaker, supervised_loss
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.parts import Decoded
from acdir_server.training.recipes import NEVER_REMASK
from acdir_server.training.references import ReferenceMistakes, choose_labels
from acdir_server.training.rollouts import Labelled, collect_rollouts, plan_rollouts
from acdir_server.training.run import Settings, TrainingRun
from acdir_server.training.trajectories import Trajectories
from acdir_server.training.validation import ACTOR_ALONE, measure

log = logging.getLogger(__name__)

_DROPOUT = 0.2  # On the hidden states, which are so wide that reused examples would be memorised.
_WIDE_EVERY = 3  # Every third batch trains the window head.


def collect_first_answers(run: TrainingRun, schedules: Sequence[Settings]) -> tuple[Trajectories, str]:
    """Return the rollouts, and the kind of labels that suits them. A token network that was trained before remasks."""
    recipe, config = run.recipe, run.engine.config
    method = "count_set" if run.critic.config.training and recipe.supervised_steps else "actor_only"
    plan = partial(plan_rollouts, run, "job", [each | {"remask_method": method, "trace": True} for each in schedules])

    def label(numbers: range, decoded: Decoded) -> Labelled:
        judged = [(item, result, run.sets.is_right(item, result.text)) for item, result in decoded]
        return Trajectories.of(judged, config, run.seed("references", numbers.start)), [each[2] for each in judged]

    found = collect_rollouts(run, "rollouts", recipe.rollouts, plan, label)
    return found, choose_labels(found, config.special.ends) if recipe.labels == "auto" else recipe.labels


def train_token_network(run: TrainingRun, rollouts: Trajectories, labels: str) -> None:
    recipe, critic, probe = run.recipe, run.critic, run.probe
    rejected = MistakeMaker(probe, probe.block_length, recipe.late_share)
    by_reference = ReferenceMistakes(probe, run.engine, recipe.late_share)

    def examples(numbers: range) -> Examples:
        window = WINDOWS if numbers.start // recipe.supervised_batch % _WIDE_EVERY == _WIDE_EVERY - 1 else 1
        if labels == "reference":
            return by_reference.examples(rollouts, run.sets.training(numbers.start, len(numbers)), window)
        return rejected.examples(rollouts[torch.randint(len(rollouts), (len(numbers),), device=run.device)], window)

    # The same weights without the judge and the gate, so that the optimizer and the checkpoint leave those out.
    network = nn.Module()
    network.register_parameter("summary", critic.summary)
    network.register_buffer("frequencies", critic.frequencies)
    for name in ("from_hidden", "from_scalars", "from_time", "layers", "norm", "heads"):
        network.add_module(name, critic.get_submodule(name))
    matrices = [critic.from_hidden.weight, *(weight for weight in critic.layers.parameters() if weight.dim() == 2)]
    sizes = (recipe.supervised_steps, recipe.supervised_batch, recipe.example_reuse, recipe.supervised_learning_rate)
    fit(
        run,
        Plan("supervised", *sizes),
        Optimizer(network, matrices),
        examples,
        lambda batch: supervised_loss(critic(batch.seen, dropout=_DROPOUT), batch),
    )


def calibrate_remasks(run: TrainingRun, schedule: Settings) -> tuple[float, bool]:
    """Add the best offset to the count head's bias. Return that offset, and whether remasks beat none at all.

    `NEVER_REMASK` is not added, so that a request or a later round can still turn remasks on.
    """
    merits = dict.fromkeys(run.recipe.calibration_offsets, 0.0)
    if len(merits) > 1:
        biased = [
            schedule | {"remask_method": "count_set", "count_logit_bias": [count * offset for count in range(COUNTS)]}
            for offset in merits
        ]
        baseline, *points = measure(run, "calibration", [schedule | ACTOR_ALONE, *biased])
        for offset, point in zip(merits, points, strict=True):
            log.info("calibration: offset %+g: %s; the actor alone is %s", offset, point, baseline)
            merits[offset] = point.accuracy - run.recipe.pass_cost * point.mean_passes / baseline.mean_passes
    ranked = sorted(merits, key=lambda offset: (-merits[offset], abs(offset)))
    added = next((offset for offset in ranked if offset > NEVER_REMASK), 0.0)
    run.critic.shift_counts(added)
    return added, ranked[0] > NEVER_REMASK
