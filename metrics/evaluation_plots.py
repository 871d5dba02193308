"""The plots of evaluations. They use no pyplot, and so need no display and change no global state."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from . import niah
from .files import replace_file
from .intervals import Interval
from .tables import printable

_MARKERS = "osD^vPX"
_COSTS = {"passes": "forward passes per answer", "time": "seconds of the run per problem"}


@dataclass(frozen=True)
class Point:
    passes: float | None  # None where the server does not tell.
    accuracy: Interval
    note: str = ""  # The swept value.
    seconds: float | None = None  # Of the run, for each problem.


_Placed = Sequence[tuple[float | None, Point]]  # Each point with its place on the horizontal axis.


def draw_accuracy(
    panels: Mapping[str, Mapping[str, Sequence[Point]]],
    path: Path,
    against: Literal["passes", "time"] = "passes",
    measures: Mapping[str, str] | None = None,
) -> None:
    """A panel for each task, and in it a line, or a lone point, for each setting. The path's suffix is the format.

    `measures` names, by task, what is plotted where that is not the accuracy.
    """
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(7.5 * columns, 5 * rows), layout="constrained")
    for number, (task, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        placed = {
            name: [(point.passes if against == "passes" else point.seconds, point) for point in points]
            for name, points in lines.items()
        }
        handles = [_draw_line(axes, points, names.index(name)) for name, points in placed.items()]
        _write_notes(axes, placed, names)
        measure = (measures or {}).get(task, "accuracy")
        axes.set(title=_literal(task), xlabel=_COSTS[against], ylabel=f"{measure}, % (95% interval)")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(handles, map(_literal, lines), fontsize=9, frameon=False)
    _save(figure, path)


def _draw_line(axes: Axes, points: _Placed, number: int) -> Artist:
    colour = f"C{number % 10}"
    known = sorted(((cost, point.accuracy) for cost, point in points if cost is not None), key=lambda each: each[0])
    for cost, accuracy in known:
        axes.vlines(cost, 100 * accuracy.low, 100 * accuracy.high, color=colour, alpha=0.4)
    (line,) = axes.plot(
        [cost for cost, _ in known],
        [100 * accuracy.estimate for _, accuracy in known],
        color=colour,
        marker=_MARKERS[number % len(_MARKERS)],
        markersize=5,
        linestyle="-" if len(known) > 1 else "none",
    )
    for known_cost, point in points:
        if known_cost is None:
            line = axes.axhline(100 * point.accuracy.estimate, color=colour, linestyle="--", linewidth=1)
    return line


def _write_notes(axes: Axes, lines: Mapping[str, _Placed], names: list[str]) -> None:
    """Each note goes below its point, and further down while another is in the way."""
    axes.margins(0.08)
    axes.autoscale_view()
    taken: list[Bbox] = []
    for name, points in lines.items():
        for cost, point in points:
            if cost is not None and point.note:
                place, colour = (cost, 100 * point.accuracy.estimate), f"C{names.index(name) % 10}"
                note = axes.annotate(
                    _literal(point.note), place, (5, -10), textcoords="offset points", fontsize=7, color=colour
                )
                while note.get_window_extent().padded(1).count_overlaps(taken):
                    note.set_y(note.get_position()[1] - 4)
                taken.append(note.get_window_extent())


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
    return printable(text).replace("$", r"\$")  # Matplotlib reads dollar signs as a formula's.


def _save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3 fonts.
        figure.savefig(image, format=path.suffix[1:] if path.suffix in (".pdf", ".svg") else "png", dpi=130)
    replace_file(path, image.getvalue())
