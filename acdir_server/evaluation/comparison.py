"""Reading the results of a matrix's cells from their folders, and comparing each cell with its baseline."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acdir_server.errors import UsageError
from acdir_server.evaluation.folder import RunFolder
from acdir_server.evaluation.matrix import Cell, Matrix
from acdir_server.evaluation.predictions import Prediction, mean_of, samples_of
from acdir_server.evaluation.summary import is_scored, summarise
from acdir_server.metrics.intervals import PairedDifference, paired_difference, paired_mean_difference

Key = tuple[str, ...]  # A problem's id, references and index. Cells with different prompts still pair.


@dataclass(frozen=True)
class CellResult:
    """A finished cell."""

    summary: dict[str, Any]
    # By problem: 0 or 1, or the mean under several samples or partial credit. None if the problem is not scored.
    verdicts: dict[Key, float | None]
    replies_sha256: str = ""
    note: str | None = None

    @classmethod
    def of(cls, summary: dict[str, Any], predictions: Iterable[Prediction]) -> "CellResult":
        mark, verdicts, replies = "score" if summary.get("score_interval") else "correct", {}, hashlib.sha256()
        for each in predictions:
            verdict = mean_of(each, mark) if is_scored(each, summary["format_version"]) else None
            verdicts[each["id"], *each["references"], str(each["index"])] = verdict
            for sample in samples_of(each):
                told = [sample.get(name) for name in ("text", "loglikelihoods", "score")]
                replies.update(ascii([*told, sample["stats"].get("forward_passes")]).encode())
        return cls(summary, verdicts, replies.hexdigest())

    @classmethod
    def read(cls, path: Path) -> "CellResult | None":
        """Return the folder's result, or None unless it holds a finished run with a score."""
        folder = RunFolder(path)
        try:
            run = folder.run()
        except UsageError:
            return None
        with folder.stored() as stored:
            if len(stored.current()) < run["problems"]["total"]:
                return None
            summary = summarise(run, stored)
            return cls.of(summary, stored) if summary["scored"] else None


@dataclass(frozen=True)
class Comparison:
    """A cell, and how it compares with its baseline. `baseline` is None where the two do not pair."""

    cell: Cell
    result: CellResult | None
    baseline: Cell | None = None
    paired: PairedDifference | None = None
    rescued: list[Key] = field(default_factory=list)
    broken: list[Key] = field(default_factory=list)


def compare(matrix: Matrix, results: Mapping[Path, CellResult]) -> dict[str, list[Comparison]]:
    """Return the comparisons by task. `results` is keyed by cell folder."""
    by_task: dict[str, list[Comparison]] = {}
    for cell in matrix.cells:
        line, baseline = Comparison(cell, results.get(cell.folder)), matrix.baseline_of(cell)
        if baseline and line.result and baseline.folder in results:
            line = _paired(line, baseline, results[baseline.folder].verdicts, line.result.verdicts)
        by_task.setdefault(cell.task, []).append(line)
    return by_task


def _paired(
    line: Comparison, baseline: Cell, all_old: dict[Key, float | None], all_new: dict[Key, float | None]
) -> Comparison:
    if len(all_old.keys() & all_new.keys()) < min(len(all_old), len(all_new)):  # The cells have different problems.
        return line
    old, new = ({key: mark for key, mark in each.items() if mark is not None} for each in (all_old, all_new))
    if not (keys := [key for key in new if key in old]):
        return line
    before, after = [old[key] for key in keys], [new[key] for key in keys]
    if {*before, *after} <= {0, 1}:
        paired = paired_difference(list(map(bool, before)), list(map(bool, after)))
    else:
        paired = paired_mean_difference(before, after)
    changed = sorted((key for key in keys if old[key] != new[key]), key=lambda key: -abs(new[key] - old[key]))
    rescued, broken = ([key for key in changed if (new[key] > old[key]) == rose] for rose in (True, False))
    return replace(line, baseline=baseline, paired=paired, rescued=rescued, broken=broken)


def changed_problems(matrix: Matrix, results: Mapping[Path, CellResult]) -> dict[Path, set[int]]:
    """Return, by folder, the problems that a cell rescued or broke. A baseline gets those of its compared cells."""
    changed: dict[Path, set[int]] = {}
    for line in (line for lines in compare(matrix, results).values() for line in lines):
        for cell in (line.cell, line.baseline) if line.baseline else ():
            changed.setdefault(cell.folder, set()).update(int(key[-1]) for key in (*line.rescued, *line.broken))
    return changed


def sweeps_without_effect(lines: list[Comparison]) -> Iterator[str]:
    """Yield a sentence for each swept flag whose values all gave identical replies."""
    for setting in dict.fromkeys(line.cell.setting for line in lines):
        points = [(line.cell.swept, line.result) for line in lines if line.cell.setting == setting and line.result]
        for flag in points[0][0] if points else ():
            groups: dict[str, list[str]] = {}
            for swept, result in points:
                groups.setdefault(repr({**swept, flag: None}), []).append(result.replies_sha256)
            if all(len(group) > 1 and len(set(group)) == 1 for group in groups.values()):
                yield f"In {setting}, every value of {flag} gave the same replies in the same number of passes."
