"""Decodes the validation problems under several settings. The workspace keeps the results for a resumed run."""

import json
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from acdir_server.jobs import Result
from acdir_server.metrics.datafile import Item
from acdir_server.training.parts import decode_parts
from acdir_server.training.progress import Progress
from acdir_server.training.run import Settings, TrainingRun
from acdir_server.training.tries import split_tries

ACTOR_ALONE: Settings = {"remask_method": "actor_only"}


class Point(NamedTuple):
    """Settings, and each validation problem's outcome under them."""

    settings: Settings
    right: list[bool]
    passes: list[int]
    accept_score: float | None = None  # Set if there is more than one try.
    replies: Sequence[str] = ()

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.right)

    @property
    def mean_passes(self) -> float:
        return statistics.fmean(self.passes)

    @property
    def cautious_passes(self) -> float:
        """The mean plus its standard error, since other problems may take longer."""
        return self.mean_passes + statistics.pstdev(self.passes) / math.sqrt(len(self.passes))

    def __str__(self) -> str:
        return f"{self.accuracy:.1%} right in {self.mean_passes:.1f} passes"


class Outcome(NamedTuple):
    score: float
    right: bool
    passes: int  # Of this try and all before it.


class Search(NamedTuple):
    """Each validation problem's tries. Their order does not depend on when they stop, so one run gives many points."""

    settings: Settings
    tries: list[list[Outcome]]

    def point(self, max_tries: int, accept_score: float) -> Point:
        right, passes = [], []
        for tries in (own[:max_tries] for own in self.tries):
            last = next((index for index, each in enumerate(tries) if each.score >= accept_score), len(tries) - 1)
            right.append(max(tries[: last + 1], key=lambda each: each.score).right)
            passes.append(tries[last].passes)
        return Point(self.settings | {"max_tries": max_tries}, right, passes, accept_score if max_tries > 1 else None)


def measure(run: TrainingRun, stage: str, settings: Sequence[Settings]) -> list[Point]:
    def outcome(item: Item, result: Result) -> tuple[bool, int, str]:
        return run.sets.is_right(item, result.text), result.stats["forward_passes"], result.text

    columns = (map(list, zip(*own, strict=True)) for own in _outcomes(run, stage, settings, outcome))
    return [
        Point(each, right, passes, replies=replies)
        for each, (right, passes, replies) in zip(settings, columns, strict=True)
    ]


def scored_again(run: TrainingRun, point: Point) -> Point:
    """Return a point of `measure` as the validation problems' present references score it."""
    items, rows = run.sets.validation, run.ranks.share(len(point.replies))
    return point._replace(right=run.ranks.gather([run.sets.is_right(items[row], point.replies[row]) for row in rows]))


def search(run: TrainingRun, stage: str, settings: Sequence[Settings], accept_score: float) -> list[Search]:
    def outcomes(item: Item, result: Result) -> list[Outcome]:
        tries = split_tries(result, run.engine.config)
        return [Outcome(score, run.sets.is_right(item, own.text), passes) for own, score, passes in tries]

    run.engine.models.rules["count_set"].accept_score = accept_score
    found = _outcomes(run, stage, [each | {"trace": True} for each in settings], outcomes)
    return [
        Search(each, [[Outcome(*fields) for fields in tries] for tries in own])
        for each, own in zip(settings, found, strict=True)
    ]


def _outcomes(
    run: TrainingRun, stage: str, settings: Sequence[Settings], read: Callable[[Item, Result], Any]
) -> list[list[Any]]:
    """Return what `read` makes of each problem under each of `settings`. A problem keeps its seed throughout."""
    items, ranks, keys = run.sets.validation, run.ranks, [json.dumps(each, sort_keys=True) for each in settings]
    known = stored[1] if (stored := run.workspace.read(f"validation of {stage}")) else {}
    ranks.gather([])  # A barrier: every rank reads before any rank writes.
    missing = {key: own for key, own in zip(keys, settings, strict=True) if key not in known}
    done, rows = (len(keys) - len(missing)) * len(items), ranks.share(len(items))
    progress = Progress(stage, done, len(keys) * len(items))
    parts = ([(items[row], run.job(items[row], row, own)) for row in rows] for own in missing.values())
    for key, decoded in zip(missing, decode_parts(run, parts, progress, len(items)), strict=True):
        known[key] = ranks.gather([read(item, result) for item, result in decoded])
        if ranks.leads:
            run.workspace.write(f"validation of {stage}", {}, known)
        if progress.due(done := done + len(items)):
            progress.show(done)
    return [known[key] for key in keys]
