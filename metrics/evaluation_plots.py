"""The plots of evaluations. They use no pyplot, and so need no display and change no global state."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import niah
from .files import replace_file
from .intervals import Interval

_MARKERS = "osD^vPX"


@dataclass(frozen=True)
class Point:
    passes: float | None  # None where the server does not tell.
    accuracy: Interval
    note: str = ""  # The swept value.


def draw_accuracy(panels: Mapping[str, Mapping[str, Sequence[Point]]], path: Path) -> None:
    """Accuracy against passes: a panel for each task, and in it a line, or a lone point, for each setting."""
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(7.5 * columns, 5 * rows), layout="constrained")
    for number, (task, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        handles = [_draw_line(axes, points, names.index(name)) for name, points in lines.items()]
        axes.set(title=_literal(task), xlabel="forward passes per answer", ylabel="accuracy, % (95% interval)")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(handles, map(_literal, lines), fontsize=9, frameon=False)
    _save(figure, path)


def _draw_line(axes: Axes, points: Sequence[Point], number: int) -> Artist:
    colour = f"C{number % 10}"
    placed = [(point.passes, point) for point in points if point.passes is not None]
    for passes, point in placed:
        axes.vlines(passes, 100 * point.accuracy.low, 100 * point.accuracy.high, color=colour, alpha=0.4)
        place = (passes, 100 * point.accuracy.estimate)
        axes.annotate(_literal(point.note), place, (5, -10), textcoords="offset points", fontsize=7, color=colour)
    (line,) = axes.plot(
        [passes for passes, _ in placed],
        [100 * point.accuracy.estimate for _, point in placed],
        color=colour,
        marker=_MARKERS[number % len(_MARKERS)],
        markersize=5,
        linestyle="-" if len(placed) > 1 else "none",
    )
    for point in points:
        if point.passes is None:
            line = axes.axhline(100 * point.accuracy.estimate, color=colour, linestyle="--", linewidth=1)
    return line


def draw_needle_map(cells: Sequence[niah.MapCell], path: Path) -> None:
    lengths, depths, grid = niah.map_grid(cells)
    scores = [
        [100 * cell["score"] if cell and cell["refused"] < cell["count"] else math.nan for cell in row] for row in grid
    ]
    figure = Figure(figsize=(3.5 + 0.8 * len(lengths), 1.8 + 0.45 * len(depths)), layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(scores, cmap=colormaps["viridis"].with_extremes(bad="0.88"), vmin=0, vmax=100, aspect="auto")
    for row, column in itertools.product(range(len(depths)), range(len(lengths))):
        colour = "white" if scores[row][column] < 55 else "black"
        axes.text(column, row, niah.map_label(grid[row][column]) or "", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
    axes.set(xlabel="tokens of prompt and answer", ylabel="depth of the needle")
    figure.colorbar(image, label="needles found, %")
    _save(figure, path)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib reads dollar signs as a formula's.


def _save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    replace_file(path, image.getvalue())
