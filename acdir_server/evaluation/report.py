"""A matrix's results as `report.md`, `report.json` and `accuracy.png`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acdir_server.evaluation.matrix import Cell, Matrix
from acdir_server.evaluation.summary import FORMAT_VERSION, Prediction, accuracy_of
from acdir_server.metrics.files import replace_file
from acdir_server.metrics.intervals import PairedDifference, paired_difference
from acdir_server.metrics.tables import markdown_table, printable

_NOTE = (
    "Brackets are 95% intervals: Wilson's for accuracy, and Tango's for the paired difference from the baseline. "
    "Rescued answers were wrong under the baseline and are right here; broken ones are the reverse."
)


@dataclass(frozen=True)
class Outcome:
    """A finished cell."""

    summary: dict[str, Any]
    verdicts: dict[tuple[str, ...], bool]  # By problem.

    @classmethod
    def of(cls, summary: dict[str, Any], predictions: Sequence[Prediction]) -> "Outcome":
        # Settings may word a question differently or take fewer problems, and still pair.
        keys = [(each["id"], *each["references"], str(each["index"])) for each in predictions]
        return cls(summary, {key: each["correct"] for key, each in zip(keys, predictions, strict=True)})


@dataclass(frozen=True)
class _Line:
    """A cell, and how it compares with its baseline."""

    cell: Cell
    outcome: Outcome | None
    against: str | None
    paired: PairedDifference | None


def tables(matrix: Matrix, outcomes: Mapping[Path, Outcome]) -> str:
    """A table for each task. `outcomes` are by the cells' folders."""
    sections = []
    for task, lines in _lines_by_task(matrix, outcomes).items():
        rows = list(map(_row, lines))
        columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        table = markdown_table(columns, [[row[name] for name in columns] for row in rows])
        sections.append(f"## {printable(task)}\n\n{table}")
    if any(cell.published is not None for cell in matrix.cells):
        sections.append("Published figures are quoted from the matrix's file. They were not measured by this run.")
    return "\n\n".join(sections)


def write_report(matrix: Matrix, outcomes: Mapping[Path, Outcome]) -> None:
    from acdir_server.metrics.evaluation_plots import Point, draw_accuracy  # Matplotlib is slow to import.

    lines = [line for lines in _lines_by_task(matrix, outcomes).values() for line in lines]
    panels: dict[str, dict[str, list[Point]]] = {}
    for line in lines:
        if line.outcome:
            point = Point(
                line.outcome.summary["forward_passes_mean"], accuracy_of(line.outcome.summary), line.cell.point
            )
            panels.setdefault(line.cell.task, {}).setdefault(line.cell.setting, []).append(point)
    draw_accuracy(panels, matrix.output / "accuracy.png")
    picture = "![Accuracy against passes](accuracy.png)"
    replace_file(matrix.output / "report.md", f"{tables(matrix, outcomes)}\n\n{_NOTE}\n\n{picture}\n")
    content = {"format_version": FORMAT_VERSION, "cells": list(map(_entry, lines))}
    replace_file(matrix.output / "report.json", json.dumps(content, indent=2) + "\n")


def _lines_by_task(matrix: Matrix, outcomes: Mapping[Path, Outcome]) -> dict[str, list[_Line]]:
    lines: dict[str, list[_Line]] = {}
    for cell in matrix.cells:
        outcome, baseline = outcomes.get(cell.folder), matrix.baseline_of(cell)
        paired = _compare(outcomes.get(baseline.folder) if baseline else None, outcome)
        against = baseline.name if baseline and paired else None
        lines.setdefault(cell.task, []).append(_Line(cell, outcome, against, paired))
    return lines


def _compare(baseline: Outcome | None, outcome: Outcome | None) -> PairedDifference | None:
    if baseline is None or outcome is None:
        return None
    keys = [key for key in outcome.verdicts if key in baseline.verdicts]
    if len(keys) < min(len(outcome.verdicts), len(baseline.verdicts)):  # Other problems, as from another seed.
        return None
    return paired_difference([baseline.verdicts[key] for key in keys], [outcome.verdicts[key] for key in keys])


def _row(line: _Line) -> dict[str, Any]:
    cell, paired, summary = line.cell, line.paired, line.outcome.summary if line.outcome else {}
    return {
        "setting": cell.name,
        "problems": summary.get("count"),
        "refused": summary.get("refused") or None,
        "accuracy, %": accuracy_of(summary).percent() if summary else "not finished",
        "published, %": cell.published,
        "baseline": line.against,
        "difference": paired and paired.difference.percent(sign=True),
        "rescued": paired and paired.rescued,
        "broken": paired and paired.broken,
        "passes": summary.get("forward_passes_mean"),
        "tokens/pass": summary.get("tokens_per_forward"),
        "remasks": summary.get("remask_count_mean"),
        "tokens/s": summary.get("tokens_per_second"),
    }


def _entry(line: _Line) -> dict[str, Any]:
    cell = line.cell
    return {
        "task": cell.task,
        "name": cell.name,
        "setting": cell.setting,
        "folder": cell.folder.as_posix(),
        "published": cell.published,
        "baseline": line.against,
        "paired": line.paired and dataclasses.asdict(line.paired),
        "summary": line.outcome and line.outcome.summary,
    }
