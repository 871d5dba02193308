"""A matrix's results as tables (Markdown, CSV, LaTeX, JSON), figures, and one HTML page."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from acdir_server.evaluation.comparison import CellResult, Comparison, compare, sweeps_without_effect
from acdir_server.evaluation.html_report import render_page
from acdir_server.evaluation.matrix import Cell, Matrix, shown
from acdir_server.evaluation.report_files import check_replaceable, replace_report_files
from acdir_server.evaluation.summary import FORMAT_VERSION, headline_of, percent_metrics
from acdir_server.metrics.streaming import ratio
from acdir_server.metrics.tables import csv_table, latex_table, markdown_table, markdown_text

Table = tuple[list[str], list[list[Any]]]  # The header and the rows.
Axis = Literal["passes", "time"]

_REPORTS = ("report.md", "report.json", "report.csv", "report.tex", "report.html")
_NOTE = (
    "Brackets are 95% intervals: Wilson's for accuracy, and Tango's for the paired difference from the baseline. "
    "Rescued answers were wrong under the baseline and are right here; broken ones are the reverse. With several "
    "samples or part marks, they are the problems whose mean rose and fell, and the difference has Student's interval."
)
_PUBLISHED = "Published figures are quoted from the matrix's file. They were not measured by this run."
_LISTED_IDS = 30
_COSTS = {
    "passes": "forward_passes_mean",
    "masks": "masked_views_mean",
    "tokens/pass": "tokens_per_forward",
    "tokens/cycle": "tokens_per_cycle",
    "remasks": "remask_count_mean",
    "tokens/s": "tokens_per_second",
}


def tables(matrix: Matrix, outcomes: Mapping[Path, CellResult]) -> str:
    """Return a Markdown table for each task. `outcomes` is keyed by cell folder."""
    sections = []
    for task, lines in compare(matrix, outcomes).items():
        sections += [f"## {markdown_text(task)}", markdown_table(*_table(lines, _row))]
        sections += map(markdown_text, sweeps_without_effect(lines))
    return "\n\n".join(sections + [_PUBLISHED] * any(cell.published is not None for cell in matrix.cells))


def check_report_folder(matrix: Matrix, formats: Sequence[str] = (), against: Axis = "passes") -> None:
    """Raise the `UsageError` that `write_report` would raise for a file that it must not replace."""
    check_replaceable(matrix.output, [*_REPORTS, *_figure_names(formats, against).values()])


def write_report(
    matrix: Matrix, outcomes: Mapping[Path, CellResult], formats: Sequence[str] = (), against: Axis = "passes"
) -> None:
    """Write the tables and the page, and the figure as PNG and in each of `formats`."""
    by_task, figure_names = compare(matrix, outcomes), _figure_names(formats, against)
    lines = [line for lines in by_task.values() for line in lines]
    images = _draw(by_task, figure_names, against)
    picture = f"![Accuracy against {against}]({figure_names['png']})"
    shown_tables = {task: _table(each, _row) for task, each in by_task.items()}
    latex = [latex_table(task, *table) for task, table in shown_tables.items()]
    notes = [_NOTE, *[_PUBLISHED] * any(cell.published is not None for cell in matrix.cells)]
    texts = {
        "report.md": "\n\n".join([tables(matrix, outcomes), _NOTE, picture, *_changes(lines)]),
        "report.json": json.dumps({"format_version": FORMAT_VERSION, "cells": list(map(_entry, lines))}, indent=2),
        "report.tex": "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *latex]),
    }
    contents = {
        **{name: f"{text}\n".encode() for name, text in texts.items()},
        "report.csv": csv_table(*_table(lines, _numbers)).encode("utf-8-sig"),
        "report.html": render_page(matrix.output, by_task, shown_tables, notes, images["png"]),
        **{figure_names[file_format]: image for file_format, image in images.items()},
    }
    replace_report_files(matrix.output, contents)


def _figure_names(formats: Sequence[str], against: Axis) -> dict[str, str]:
    stem = "accuracy" if against == "passes" else "accuracy_time"
    return {each: f"{stem}.{each}" for each in ("png", *formats)}


def _table(lines: list[Comparison], row_of: Callable[[Comparison, list[str], list[str]], dict[str, Any]]) -> Table:
    """Return a table with a column for each swept flag and each metric of any line. Empty columns are dropped."""
    swept = list(dict.fromkeys(flag for line in lines for flag in line.cell.swept))
    summaries = [line.result.summary for line in lines if line.result]
    metrics = list(dict.fromkeys(name for summary in summaries for name in percent_metrics(summary)))
    rows = [row_of(line, swept, metrics) for line in lines]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    is_graded = any(headline_of(summary)[0] == "score" for summary in summaries)
    header = ["score, %" if is_graded and name == "accuracy, %" else name.removeprefix("=") for name in columns]
    return header, [[row[name] for name in columns] for row in rows]


def _row(line: Comparison, swept: list[str], metrics: list[str]) -> dict[str, Any]:
    """Return a formatted row. Keys of swept flags begin with `=`, to avoid clashes with other columns."""
    cell, paired, summary = line.cell, line.paired, line.result.summary if line.result else {}
    measured = percent_metrics(summary)
    return {
        "setting": cell.setting,
        **{f"={flag}": shown(cell.swept[flag]) if flag in cell.swept else None for flag in swept},
        "problems": summary.get("count"),
        "refused": summary.get("refused") or None,
        "accuracy, %": headline_of(summary)[1].percent() if summary else "not finished",
        **{name: f"{measured[name]:.1f}" if name in measured else None for name in metrics},
        "published, %": cell.published,
        "baseline": line.baseline and line.baseline.name,
        "difference": paired and paired.difference.percent(sign=True),
        "rescued": paired and paired.rescued,
        "broken": paired and paired.broken,
        **{name: summary.get(key) for name, key in _COSTS.items()},
        "problems/s": summary.get("problems_per_second") if summary.get("scorer") == "likelihood" else None,
        "note": line.result and line.result.note,
    }


def _numbers(line: Comparison, swept: list[str], metrics: list[str]) -> dict[str, Any]:
    """Return a machine-readable row: one number in each cell, and shares in percent."""
    cell, paired, summary = line.cell, line.paired, line.result.summary if line.result else {}
    measure, value = headline_of(summary) if summary else (None, None)
    ends = {"": "estimate", "_low": "low", "_high": "high"}
    values = {flag: each if type(each) in (int, float) else shown(each) for flag, each in cell.swept.items()}
    return {
        "task": cell.task,
        "setting": cell.setting,
        **{f"={flag}": values.get(flag) for flag in swept},
        "problems": summary.get("count"),
        "refused": summary.get("refused"),
        "measure": measure,
        **{f"percent{end}": value and 100 * getattr(value, name) for end, name in ends.items()},
        **{name.removesuffix(", %"): percent_metrics(summary).get(name) for name in metrics},
        "published": cell.published,
        "baseline": line.baseline and line.baseline.name,
        **{f"difference{end}": paired and 100 * getattr(paired.difference, name) for end, name in ends.items()},
        **{name: paired and getattr(paired, name) for name in ("rescued", "broken", "p_value")},
        **{key: summary.get(key) for key in (*_COSTS.values(), "problems_per_second")},
        "note": line.result.note if line.result else "not finished",
    }


def _entry(line: Comparison) -> dict[str, Any]:
    cell = line.cell
    return {
        "task": cell.task,
        "name": cell.name,
        "setting": cell.setting,
        "swept": cell.swept,
        "folder": cell.folder.as_posix(),
        "published": cell.published,
        "baseline": line.baseline and line.baseline.name,
        "paired": line.paired and dataclasses.asdict(line.paired),
        "rescued": [{"index": int(key[-1]), "id": key[0]} for key in line.rescued],
        "broken": [{"index": int(key[-1]), "id": key[0]} for key in line.broken],
        "note": line.result and line.result.note,
        "summary": line.result and line.result.summary,
    }


def _changes(lines: list[Comparison]) -> list[str]:
    def listed(keys: list[tuple[str, ...]]) -> str:
        more = f", and {len(keys) - _LISTED_IDS} more" if len(keys) > _LISTED_IDS else ""
        return ", ".join(key[0] for key in keys[:_LISTED_IDS]) + more or "none"

    entries = [
        markdown_text(
            f"{line.cell.task}, {line.cell.name} against {line.baseline.name}. "
            f"Rescued: {listed(line.rescued)}. Broken: {listed(line.broken)}."
        )
        for line in lines
        if line.baseline and (line.rescued or line.broken)
    ]
    opening = ["## Rescued and broken problems", "By id. [report.html](report.html) shows their answers side by side."]
    return [*opening, "\n".join(f"- {entry}" for entry in entries)] if entries else []


def _draw(by_task: dict[str, list[Comparison]], formats: Iterable[str], against: Axis) -> dict[str, bytes]:
    from acdir_server.metrics.evaluation_plots import Point, accuracy_figure, image_bytes  # Slow to import.

    panels: dict[str, dict[str, list[Point]]] = {}
    measures = {}
    for task, lines in by_task.items():
        for line in lines:
            if line.result:
                summary, (curve, note) = line.result.summary, _curve_of(line.cell, [each.cell for each in lines])
                measures[task], value = headline_of(summary)
                # Each masked copy costs one forward pass.
                passes = summary.get("masked_views_mean") or summary["forward_passes_mean"]
                point = Point(passes, value, note, ratio(summary["elapsed_s"], summary["count"]))
                panels.setdefault(task, {}).setdefault(curve, []).append(point)
    figure = accuracy_figure(panels, against, measures)
    return {each: image_bytes(figure, each) for each in formats}


def _curve_of(cell: Cell, cells: list[Cell]) -> tuple[str, str]:
    """Return a cell's curve name and its point's label. A curve follows the longest numeric sweep."""

    def rank(flag: str) -> tuple[bool, int]:
        values = {shown(each.swept[flag]) for each in cells if each.setting == cell.setting}
        return type(cell.swept[flag]) in (int, float), len(values)

    along = max(reversed(cell.swept), key=rank, default=None)
    fixed = [f"{flag}={shown(value)}" for flag, value in cell.swept.items() if flag != along]
    return ", ".join([cell.setting, *fixed]), "" if along is None else f"{along}={shown(cell.swept[along])}"
