"""Decodes the validation problems, to calibrate a critic and report the answers that it rescued and broke."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from acdir_server.engine.engine import Engine
from acdir_server.metrics.intervals import paired_difference, proportion
from acdir_server.metrics.tables import markdown_table
from acdir_server.settings import RequestSettings
from acdir_server.training.problem_sets import ProblemSets
from acdir_server.training.progress import Progress
from acdir_server.training.ranks import Ranks


class Trial(NamedTuple):
    """One setting's results, per problem."""

    right: list[bool]
    passes: list[int]

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.right)

    @property
    def mean_passes(self) -> float:
        return statistics.fmean(self.passes)

    def merit(self, baseline: "Trial", pass_cost: float) -> float:
        return self.accuracy - pass_cost * self.mean_passes / baseline.mean_passes

    def __str__(self) -> str:
        return f"{self.accuracy:.1%} right in {self.mean_passes:.1f} passes"


def run_trials(
    engine: Engine, sets: ProblemSets, ranks: Ranks, settings: Sequence[dict[str, Any]], stage: str = "calibration"
) -> list[Trial]:
    """Return a trial for each of `settings`, applied over the served ones. A problem keeps its seed across trials."""
    rows = ranks.share(len(sets.validation))
    jobs = [
        engine.planner.jobs([sets.validation[index].messages], RequestSettings(**overrides, seed=index))[0]
        for index in rows
        for overrides in settings
    ]
    results = Progress(stage, 0, len(sets.validation) * len(settings)).decode(engine, jobs, ranks=ranks.count)
    outcomes = ranks.gather(
        [
            (sets.is_right(sets.validation[rows[place // len(settings)]], result), result.stats["forward_passes"])
            for place, result in enumerate(results)
        ]
    )
    columns = (outcomes[place :: len(settings)] for place in range(len(settings)))
    return [Trial([right for right, _ in column], [passes for _, passes in column]) for column in columns]


def summary(baseline: Trial, critic: Trial) -> dict[str, Any]:
    change = paired_difference(baseline.right, critic.right)
    return {
        "problems": change.count,
        "actor_only": {"accuracy": baseline.accuracy, "passes": baseline.mean_passes},
        "count_set": {"accuracy": critic.accuracy, "passes": critic.mean_passes},
        "rescued": change.rescued,
        "broken": change.broken,
    }


def report(baseline: Trial, trials: dict[str, Trial], kept: str) -> str:
    """Return a table and a summary of the token network's effect under the served schedule, after each stage."""
    count = len(baseline.right)
    rows = [["actor_only", proportion(sum(baseline.right), count).percent(), f"{baseline.mean_passes:.1f}", "", "", ""]]
    for stage, trial in trials.items():
        change = paired_difference(baseline.right, trial.right)
        figures = [proportion(sum(trial.right), count).percent(), f"{trial.mean_passes:.1f}"]
        figures += [change.difference.percent(sign=True), str(change.rescued), str(change.broken)]
        rows.append([f"critic, {stage}" + " (kept)" * (stage == kept), *figures])
    table = markdown_table(["", "accuracy %", "passes", "change", "rescued", "broken"], rows)
    change = paired_difference(baseline.right, trials[kept].right)
    verdict = (
        "It was calibrated on them, so confirm the gain on others with `acdir eval`."
        if change.difference.low > 0
        else "That is no clear gain from remasking single tokens."
    )
    outcome = f"On {count} validation problems the critic rescued {change.rescued} and broke {change.broken}."
    return f"{table}\n\n{outcome} {verdict}"
