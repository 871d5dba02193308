"""The final comparison: the critic's operating points against the actor's whole threshold sweep."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from acdir_server.metrics.intervals import paired_difference, proportion
from acdir_server.metrics.tables import markdown_table
from acdir_server.training.critic_stages import Stages
from acdir_server.training.validation import Trial, run_trials
from acdir_server.training.workspace import Workspace

FINISHED = "finished_critic"  # The remask method for `count_set` with the critic that will be saved.
_TRIES = 6
_MANY_REMASKS = 8
Settings = dict[str, Any]


class Point(NamedTuple):
    """Overrides of the served settings, and the trial that measured them."""

    settings: Settings
    trial: Trial

    @property
    def has_critic(self) -> bool:
        return self.settings["remask_method"] != "actor_only"

    @property
    def flags(self) -> str:
        shown = {name: value for name, value in self.settings.items() if value != FINISHED}
        return " ".join(f"--{name} {value}" for name, value in shown.items())

    def as_json(self) -> dict[str, Any]:
        figures = {"accuracy": self.trial.accuracy, "passes": self.trial.mean_passes}
        return {"critic": self.has_critic, "flags": self.flags, **figures}


def compare(stages: Stages, workspace: Workspace, with_tries: bool) -> list[Point]:
    """Measure the actor at every threshold, and the critic at its training schedules and the actor's best one."""
    defaults, recipe = stages.engine.planner.defaults, stages.recipe

    def at(threshold: float) -> Settings:
        return {"unmask_policy": "threshold", "confidence_threshold": threshold}

    def measure(name: str, method: str, overrides: list[Settings]) -> list[Point]:
        distinct = [entry for index, entry in enumerate(overrides) if entry not in overrides[:index]]
        settings = [{"remask_method": method, **entry} for entry in distinct]
        stored = workspace.read(name)
        stages.ranks.gather([])  # A barrier: every rank reads before any rank writes.
        if stored:
            trials = [Trial(*fields) for fields in stored[1]["trials"]]
        else:
            trials = run_trials(stages.engine, stages.sets, stages.ranks, settings, stage=name)
            if stages.ranks.leads:
                workspace.write(name, {}, {"trials": trials})
        return [Point(*pair) for pair in zip(settings, trials, strict=True)]

    served = at(defaults.confidence_threshold) if defaults.unmask_policy == "threshold" else {}
    actor = measure("sweep", "actor_only", [served, *map(at, recipe.sweep_thresholds)])
    best = {name: value for name, value in _best(actor).settings.items() if name != "remask_method"}
    schedules = [served, *map(at, recipe.thresholds), best]
    variants = [*schedules, *(at(value) | {"max_remasks_per_step": _MANY_REMASKS} for value in recipe.thresholds)]
    variants += [schedule | {"max_tries": _TRIES} for schedule in schedules if with_tries]
    return actor + measure("comparison", FINISHED, variants)


def rival(point: Point, actor: Sequence[Point]) -> Point:
    """Return the actor's best point up to the first with at least `point`'s passes, so gaps favour the actor."""
    slower = [other.trial.mean_passes for other in actor if other.trial.mean_passes >= point.trial.mean_passes]
    return _best([other for other in actor if not slower or other.trial.mean_passes <= min(slower)])


def comparison_report(points: Sequence[Point]) -> str:
    actor = [point for point in points if not point.has_critic]
    rows, clear_gains = [], []
    for point in sorted(points, key=lambda point: point.trial.mean_passes):
        right, lead = point.trial.right, None
        if point.has_critic:
            change = paired_difference(rival(point, actor).trial.right, right)
            lead = change.difference.percent(sign=True)
            clear_gains += [point] * (change.difference.low > 0)
        figures = [proportion(sum(right), len(right)).percent(), f"{point.trial.mean_passes:.1f}", lead]
        rows.append(["critic" if point.has_critic else "actor", _described(point.settings), *figures])
    table = markdown_table(["", "decoding", "accuracy %", "passes", "over the actor at as many passes"], rows)

    alone = _best(actor)
    as_accurate = [point for point in points if point.trial.accuracy >= alone.trial.accuracy]
    chosen = {
        "Most accurate": _best(points),
        "Fastest at the actor's best accuracy": min(as_accurate, key=lambda point: point.trial.mean_passes),
        "Best without the critic": alone,
    }
    lines = [
        f"{title}: {point.trial}, {'with' if point.has_critic else 'without'} the critic\n    {point.flags}".rstrip()
        for title, point in chosen.items()
    ]
    verdict = (
        f"The critic is clearly above the actor's curve at {len(clear_gains)} of {len(points) - len(actor)} points. "
        "It was calibrated on these problems, so confirm the gain on others with `acdir eval`."
        if clear_gains
        else "The critic is nowhere clearly above the actor's curve. Serve without it, or train with a larger --scale."
    )
    return "\n\n".join([table, "Add these to the flags that you trained with.\n" + "\n".join(lines), verdict])


def _best(points: Sequence[Point]) -> Point:
    """Return the most accurate point, breaking ties by fewest passes."""
    return max(points, key=lambda point: (point.trial.accuracy, -point.trial.mean_passes))


def _described(settings: Settings) -> str:
    words = {
        "confidence_threshold": "threshold {}",
        "max_remasks_per_step": "{} remasks a step",
        "max_tries": "{} tries",
    }
    parts = [form.format(settings[name]) for name, form in words.items() if name in settings]
    return ", ".join(parts if "confidence_threshold" in settings else ["as served", *parts])
