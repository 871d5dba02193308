"""The stages of a critic's training, in order. Each finds its own results in the workspace, so a run can resume."""

import logging
from typing import Any

from acdir_server.settings.algorithms import SCHEDULE_SETTINGS
from acdir_server.training.careful_answers import allow_gated_answers, answer_questions
from acdir_server.training.judge_training import Exploring, JudgeTraining
from acdir_server.training.run import TrainingRun, at_threshold
from acdir_server.training.selection import (
    Choice,
    choose,
    default_budget,
    distinct,
    first_try_schedule,
    schedule_of,
    sweep_actor,
    sweep_gate,
)
from acdir_server.training.token_training import calibrate_remasks, collect_first_answers, train_token_network
from acdir_server.training.validation import scored_again

log = logging.getLogger(__name__)


def run_stages(run: TrainingRun, rule: Exploring) -> tuple[Choice, dict[str, Any]]:
    """Train the critic in place. Return the choice of settings, and what else the stages decided."""
    recipe, critic = run.recipe, run.critic
    if run.sets.unanswered():
        answer_questions(run)
    actor = sweep_actor(run)
    budget = recipe.pass_budget or default_budget(actor)
    main = first_try_schedule(actor, budget)
    names_schedule = not run.engine.config.options.named().keys().isdisjoint(("unmask_policy", *SCHEDULE_SETTINGS))
    schedules = distinct([main, *[schedule_of(actor[0])] * names_schedule, *map(at_threshold, recipe.thresholds)])
    log.info("The budget is %.1f passes.", budget)

    labels: str = recipe.labels
    if recipe.supervised_steps or recipe.answer_steps:
        rollouts, labels = collect_first_answers(run, schedules)
        train_token_network(run, rollouts, labels)
    offset, remasks = calibrate_remasks(run, main)

    judging = JudgeTraining(run, rule, labels) if recipe.answer_steps else None
    if judging:
        judging.explore([main, *schedules])
    if critic.gate and not run.sets.has_references:
        allow_gated_answers(run)
        actor = [scored_again(run, point) for point in actor]
    gated = sweep_gate(run) if critic.gate else []
    if judging:
        served = [main, *([first_try_schedule(gated, budget)] if gated else [])]
        with_remasks = [each | {"remask_method": "count_set"} for each in schedules if remasks]
        # The schedules that will probably be served take two turns, so that they give about half of the tries.
        judging.refine([*served, *served, *(with_remasks or schedules[1:])])
        judging.calibrate([*served, *with_remasks[:1]])
    return choose(run, actor, gated, budget, remasks), {"chosen_labels": labels, "calibration_offset": offset}
