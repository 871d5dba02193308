"""Training for an actor without masks, such as DiffusionGemma: only the judge, whose retries start anew."""

import logging
from typing import Any

from acdir_server.errors import UsageError
from acdir_server.training.judge_training import Exploring, JudgeTraining
from acdir_server.training.problem_sets import ProblemSets
from acdir_server.training.recipes import CriticRecipe
from acdir_server.training.run import Settings, TrainingRun
from acdir_server.training.selection import Choice, choose_restarts, default_budget
from acdir_server.training.validation import ACTOR_ALONE, measure

log = logging.getLogger(__name__)

_OF_THE_JUDGE = {
    *("pass_budget", "scale", "answer_rollouts", "answer_steps", "answer_batch", "accept_score"),
    *("critic_width", "critic_heads"),
}


def judge_only_recipe(recipe: CriticRecipe, flags: set[str], sets: ProblemSets, family: str) -> CriticRecipe:
    """Return the recipe without the other networks' stages, or raise if the given flags or the data need those."""
    if others := sorted(flags - _OF_THE_JUDGE):
        raise UsageError(f"{family} has no masks, so only its judge is trained. Leave --{others[0]} out.")
    if not recipe.answer_steps:
        raise UsageError("There is nothing to train. Give --answer_steps above 0.")
    if sets.unanswered():
        raise UsageError(f"{family} has no slower, careful schedule to stand in for answers. Give data with answers.")
    return recipe.model_copy(update={"supervised_steps": 0, "gate_steps": 0})


def run_judge_stages(run: TrainingRun, rule: Exploring) -> tuple[Choice, dict[str, Any]]:
    """Train the judge in place, as `run_stages` does the whole critic."""
    served: Settings = {"algorithm": run.engine.planner.defaults.algorithm, "retry": "restart"}
    actor = measure(run, "actor sweep", [served | ACTOR_ALONE])
    budget = run.recipe.pass_budget or default_budget(actor)
    log.info("The budget is %.1f passes.", budget)
    judging = JudgeTraining(run, rule, "rejection", retry="restart")
    judging.explore([served])
    judging.refine([served])
    judging.calibrate([served])
    return choose_restarts(run, actor, served | ACTOR_ALONE, budget), {}
