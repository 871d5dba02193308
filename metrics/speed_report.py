"""A benchmark's rows as a table, and as a plot of throughput against latency."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .tables import markdown_table

Row = Mapping[str, Any]
_COLUMNS = {
    "case": "case",
    "clients": "clients",
    "tokens/s": "tokens_per_s",
    "requests/s": "requests_per_s",
    "ms/pass": "ms_per_pass",
    "limit": "limit_tokens_per_s",
    "share": "share_of_limit",
    "latency p50, s": "latency_p50_s",
    "p99": "latency_p99_s",
    "first text p50, s": "first_text_p50_s",
    "p99 ": "first_text_p99_s",
    "peak GiB": "peak_memory_gib",
    "start, s": "start_s",
}


def speed_table(rows: Sequence[Row]) -> str:
    shown = [
        {**row, "share_of_limit": f"{row['share_of_limit']:.0%}"} if "share_of_limit" in row else row for row in rows
    ]
    return markdown_table(list(_COLUMNS), [[row.get(key) for key in _COLUMNS.values()] for row in shown])


def draw_speed(rows: Sequence[Row], title: str, path: Path) -> None:
    """Plot a line for each `series`, with a point for each number of clients."""
    from matplotlib.figure import Figure  # Slow to import.

    series = defaultdict(list)
    for row in rows:
        series[row.get("series")].append(row)
    if len(series) > 1:
        series.pop(None, None)  # Drop other workloads, which are not comparable.
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.add_subplot()
    for name, members in series.items():
        points = sorted((row["latency_p50_s"], row["tokens_per_s"], row["clients"]) for row in members)
        axes.plot(
            *list(zip(*points, strict=True))[:2], marker="o", linestyle="-" if name else "", label=name or "cases"
        )
        for latency, rate, clients in points:
            axes.annotate(str(clients), (latency, rate), xytext=(-3, 6), textcoords="offset points", fontsize=8)
    axes.set(title=title, xlabel="median latency of a request, s (labels: clients)", ylabel="tokens/s")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9, columnspacing=1)
    figure.savefig(path, dpi=110)
