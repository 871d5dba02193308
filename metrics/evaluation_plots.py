"""The plots of evaluations. They use no pyplot, and so need no display and change no global state."""

import io
import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from matplotlib import colormaps, rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from . import niah
from .intervals import Interval
from .plot_text import Lettering

_MARKERS = "osD^vPX"
_PANEL_INCHES = (7.5, 5)
_LEGEND_WRAP = 80  # Characters.
_NOTE_DISTANCES = range(5, 125, 10)  # Above or below its point, in typographic points.
_COSTS = {"passes": "forward passes per answer", "time": "seconds of the run per problem"}


@dataclass(frozen=True)
class Point:
    passes: float | None  # None if the server does not report passes.
    accuracy: Interval
    note: str = ""  # The swept flag and its value.
    seconds: float | None = None  # The run's time per problem.


_Placed = Sequence[tuple[float | None, Point]]  # Each point with its place on the horizontal axis.


def accuracy_figure(
    panels: Mapping[str, Mapping[str, Sequence[Point]]],
    against: Literal["passes", "time"] = "passes",
    measures: Mapping[str, str] | None = None,
) -> Figure:
    """Draw a panel for each task, and in it a line, or a lone point, for each setting. The legend is below them.

    `measures` names, by task, what is plotted where that is not the accuracy.
    """
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    notes = [point.note for lines in panels.values() for points in lines.values() for point in points]
    lettering = Lettering([*panels, *names, *notes])
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    handles: dict[str, Artist] = {}
    drawn = []
    with rc_context({"font.family": lettering.families}):
        figure = Figure(figsize=(_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows), layout="constrained")
        FigureCanvasAgg(figure)  # Texts are measured with one renderer.
        for number, (task, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            placed = {
                name: [(point.passes if against == "passes" else point.seconds, point) for point in points]
                for name, points in lines.items()
            }
            handles |= {name: _draw_line(axes, points, names.index(name)) for name, points in placed.items()}
            measure = (measures or {}).get(task, "accuracy")
            axes.set(title=lettering.literal(task), xlabel=_COSTS[against], ylabel=f"{measure}, % (95% interval)")
            axes.grid(alpha=0.25)
            axes.margins(0.08)
            axes.spines[["top", "right"]].set_visible(False)
            drawn.append((axes, placed))
        _add_legend(figure, [handles[name] for name in names], list(map(lettering.literal, names)))
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # The notes are placed for this layout.
        for axes, placed in drawn:
            _write_notes(axes, placed, names, lettering)
    return figure


def _add_legend(figure: Figure, handles: list[Artist], labels: list[str]) -> None:
    """Add the legend in as many columns as fit, and make the figure taller by its height."""
    # Two names can have one spelling in Latin letters. Their numbers are their order in the tables.
    labels = [f"{label} ({number})" if labels.count(label) > 1 else label for number, label in enumerate(labels, 1)]
    labels = [textwrap.fill(label, _LEGEND_WRAP) for label in labels]
    style: dict[str, Any] = {"loc": "outside lower center", "fontsize": 9, "frameon": False}
    one_column = figure.legend(handles, labels, **style)
    columns = max(int(figure.bbox.width // (one_column.get_window_extent().width + 0.3 * figure.dpi)), 1)
    one_column.remove()
    legend = figure.legend(handles, labels, ncols=columns, **style)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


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


def _write_notes(axes: Axes, lines: Mapping[str, _Placed], names: list[str], lettering: Lettering) -> None:
    """Write each note at the nearest free place in the panel, with a line to its point, or else leave it out."""
    scale = axes.figure.dpi / 72
    points = [
        ((cost, 100 * point.accuracy.estimate), point.note, f"C{names.index(name) % 10}")
        for name, placed in lines.items()
        for cost, point in placed
        if cost is not None
    ]
    taken = [Bbox([axes.transData.transform(place)] * 2).padded(3 * scale) for place, _, _ in points]
    for place, text, colour in points:
        if not text:
            continue
        note = axes.annotate(
            lettering.literal(text), place, (0, 0), textcoords="offset points", va="bottom", fontsize=8, color=colour
        )
        box = note.get_window_extent()
        note.remove()
        width, height = box.width / scale, box.height / scale
        for x, y in ((x, y) for far in _NOTE_DISTANCES for y in (-far - height, far) for x in (5, -5 - width)):
            moved = box.translated(x * scale, y * scale)
            if all(axes.bbox.contains(*corner) for corner in moved.corners()) and not moved.count_overlaps(taken):
                note.set_position((x, y))
                note.set_bbox({"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5})
                axes.add_artist(note)
                leader = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "linestyle": ":", "shrinkA": 0}
                corner = (math.copysign(5, x), y + height / 2)
                axes.annotate("", place, corner, textcoords="offset points", arrowprops=leader, zorder=1)
                taken.append(moved.padded(scale))
                break


def needle_map_png(cells: Sequence[niah.MapCell]) -> bytes:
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
    return image_bytes(figure, "png")


def image_bytes(figure: Figure, file_format: str) -> bytes:
    """Return the figure as a `png`, `pdf` or `svg` file."""
    image = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3 fonts.
        figure.savefig(image, format=file_format, dpi=130)
    return image.getvalue()
