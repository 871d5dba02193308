"""Chooses how the critic is served: the most accurate settings in validation, within a budget of passes."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from acdir_server.metrics.intervals import paired_difference
from acdir_server.training.run import Settings, TrainingRun, at_threshold
from acdir_server.training.validation import ACTOR_ALONE, Point, Search, measure, search

_GATE_THRESHOLDS = (0.7, 0.85, 0.93, 0.97, 0.99, 0.997)
_TRIES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24)
_ACCEPT_SCORES = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.85, 0.9, 0.95)  # Among equals, the first wins.
_FIRST_TRY_SHARE = 0.7  # Of the budget, in the schedule that training mostly uses. Retries need the rest.
_SPENT_SHARE = 0.93
_SCHEDULES_TRIED = 3  # The slowest that fit the budget, of the actor's and of the gate's.
_FEW_TRIES = 3
_WAYS_WITH_MANY_TRIES = 3
_NEAR_BEST = 0.01
_CLEARLY_FEWER_PASSES = 0.8


class Choice(NamedTuple):
    chosen: Point
    rival: Point  # The actor's best within the budget.
    points: list[Point]  # The actor's sweep, and the best point of each way to use the critic.
    budget: float


def sweep_actor(run: TrainingRun) -> list[Point]:
    """Measure the actor under the flags' schedule, and then at each threshold."""
    defaults = run.engine.planner.defaults
    served: Settings = {"unmask_policy": defaults.unmask_policy}
    served |= {"confidence_threshold": defaults.confidence_threshold} if defaults.unmask_policy == "threshold" else {}
    schedules = distinct([served, *map(at_threshold, run.recipe.sweep_thresholds)])
    return measure(run, "actor sweep", [each | ACTOR_ALONE for each in schedules])


def sweep_gate(run: TrainingRun) -> list[Point]:
    return measure(run, "gate sweep", [at_threshold(each, "critic") | ACTOR_ALONE for each in _GATE_THRESHOLDS])


def default_budget(actor: Sequence[Point]) -> float:
    """Return twice the passes at which the actor comes within a point of its best."""
    best = max(point.accuracy for point in actor)
    return 2 * min(point.mean_passes for point in actor if point.accuracy >= best - _NEAR_BEST - 1e-9)


def first_try_schedule(sweep: Sequence[Point], budget: float) -> Settings:
    return schedule_of(min(_useful(sweep), key=lambda point: abs(point.mean_passes - _FIRST_TRY_SHARE * budget)))


def _with_budget_spent(run: TrainingRun, sweep: list[Point], budget: float) -> list[Point]:
    """Return the sweep with one more threshold, which should nearly spend the budget, if that lies between two."""
    passes = _SPENT_SHARE * budget
    by_threshold = [point for point in sweep if 0 < point.settings.get("confidence_threshold", 0) < 1]
    for low, high in pairwise(sorted(by_threshold, key=lambda point: point.settings["confidence_threshold"])):
        if low.mean_passes < _SPENT_SHARE * passes and budget < high.cautious_passes and passes < high.mean_passes:
            doubts = [math.log(1 - point.settings["confidence_threshold"]) for point in (low, high)]
            doubt = math.exp(np.interp(passes, [low.mean_passes, high.mean_passes], doubts))
            threshold = round(1 - float(f"{doubt:.2g}"), 9)
            return sweep + measure(run, "budget's threshold", [low.settings | {"confidence_threshold": threshold}])
    return sweep


def schedule_of(point: Point) -> Settings:
    return {name: value for name, value in point.settings.items() if name != "remask_method"}


def distinct(settings: Sequence[Settings]) -> list[Settings]:
    return [each for index, each in enumerate(settings) if each not in settings[:index]]


def choose(run: TrainingRun, actor: list[Point], gated: list[Point], budget: float, remasks: bool) -> Choice:
    """Try remasks, the gate and both kinds of retry."""
    schedules = [schedule_of(each) for sweep in (actor, gated) for each in _slowest_within(sweep, budget)]
    if run.critic.config.judges_answers:
        methods = ("actor_only", "count_set") if remasks else ("actor_only",)
        ways = [each | {"remask_method": method, "retry": "backtrack"} for each in schedules for method in methods]
        points = _with_retries(run, ways, budget)
    else:
        points = measure(run, "selection", [each | {"remask_method": "count_set"} for each in schedules if remasks])
    actor, gated = (_with_budget_spent(run, sweep, budget) for sweep in (actor, gated))
    return _decide(run, actor, [*gated, *points], _best([*points, *gated] or actor, budget), budget)


def choose_restarts(run: TrainingRun, actor: list[Point], way: Settings, budget: float) -> Choice:
    """Try only restarts, for an actor that has no other way to use the critic."""
    points = _with_retries(run, [way], budget)
    return _decide(run, actor, points, _best(points, budget), budget)


def _decide(run: TrainingRun, actor: list[Point], others: list[Point], with_critic: Point, budget: float) -> Choice:
    """Return the critic's point if it leads the actor by more than noise would.

    Without references, the actor's careful answers stand in, and a mistake of theirs that the critic mends counts
    against it. So there the critic need only trail by less than noise would.
    """
    rival = _best(actor, budget)
    change = paired_difference(rival.right, with_critic.right)
    lead = change.rescued - change.broken
    noise = math.sqrt(change.rescued + change.broken)
    is_better = lead > (noise if run.sets.has_references else -noise)
    is_faster = lead >= 0 and with_critic.mean_passes < _CLEARLY_FEWER_PASSES * rival.mean_passes
    fits = with_critic.cautious_passes <= max(budget, rival.cautious_passes)
    return Choice(with_critic if fits and (is_better or is_faster) else rival, rival, [*actor, *others], budget)


def _with_retries(run: TrainingRun, ways: Sequence[Settings], budget: float) -> list[Point]:
    """Return each way's best number of tries and cut-off. All ways get a few tries, and the best few get many."""
    scores = _ACCEPT_SCORES if run.recipe.accept_score is None else (run.recipe.accept_score,)

    def best_of(found: Search) -> Point:
        # One try without remasks needs no judge, and the sweeps have measured it so.
        least = 1 if found.settings["remask_method"] == "count_set" else 2
        counts = [count for count in _TRIES if least <= count <= found.settings["max_tries"]]
        return _best([found.point(count, score) for count in counts for score in scores], budget)

    def with_many_tries(found: Search, retry: str) -> list[Point]:
        affordable = [score for score in scores if found.point(_FEW_TRIES, score).cautious_passes < budget]
        if not (affordable and any(each.right for tries in found.tries for each in tries)):
            return []
        settings = found.settings | {"max_tries": _TRIES[-1], "retry": retry}
        return [best_of(each) for each in search(run, "selection", [settings], max(affordable))]

    searches = search(run, "selection", [each | {"max_tries": _FEW_TRIES} for each in ways], max(scores))
    points = list(map(best_of, searches))
    ranked = sorted(range(len(points)), key=lambda index: _rank(points[index], budget), reverse=True)
    for index in ranked[:_WAYS_WITH_MANY_TRIES]:
        points[index] = _best([points[index], *with_many_tries(searches[index], ways[index]["retry"])], budget)
    return points if ways[0]["retry"] == "restart" else points + with_many_tries(searches[ranked[0]], "restart")


def _best(points: Sequence[Point], budget: float) -> Point:
    return max(points, key=lambda point: _rank(point, budget))


def _rank(point: Point, budget: float) -> tuple[float, float]:
    """Within the budget, the more accurate point ranks higher. Among equals, and beyond it, the faster does."""
    return point.accuracy if point.cautious_passes <= budget else -1, -point.mean_passes


def _slowest_within(sweep: Sequence[Point], passes: float) -> list[Point]:
    useful = _useful(sweep)
    return [point for point in useful if point.mean_passes <= passes][-_SCHEDULES_TRIED:] or useful[:1]


def _useful(sweep: Sequence[Point]) -> list[Point]:
    """Return the points from the fastest to the slowest, leaving out any that a faster one clearly beats."""
    return [
        point
        for point in sorted(sweep, key=lambda point: point.mean_passes)
        if not any(
            other.mean_passes <= point.mean_passes and other.accuracy > point.accuracy + _NEAR_BEST for other in sweep
        )
    ]
