"""From predictions to `summary.json`, and to the lines that a person reads."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from acdir_server.errors import UsageError
from acdir_server.metrics import niah
from acdir_server.metrics.intervals import Interval, percentiles, proportion
from acdir_server.metrics.streaming import BusyTime, ratio
from acdir_server.metrics.tables import markdown_table
from acdir_server.settings import DecodingSettings
from acdir_server.version import __version__

FORMAT_VERSION = 1
Prediction = dict[str, Any]

_SERVED = (*DecodingSettings.model_fields, "model", "backend", "dtype", "quantization")
_SCHEDULE = ("gen_length", "steps", "block_steps")


def summarise(run: dict[str, Any], predictions: Sequence[Prediction]) -> dict[str, Any]:
    """A refused problem counts as wrong. Speed and passes are over the answered ones; None where a server is silent."""
    answered = [each for each in predictions if not each.get("refusal")]
    rows = [each["stats"] for each in answered]
    correct = sum(each["correct"] for each in predictions)
    accuracy = proportion(correct, len(predictions))
    busy = BusyTime()
    for each in sorted(answered, key=lambda each: each["finished"]):
        busy.add(each["started"], each["finished"])
    tokens, passes = _total(rows, "completion_tokens"), _total(rows, "forward_passes")
    longest: dict[str, Any] = max(rows, key=lambda row: row.get("gen_length", 0), default={})
    served = {name: longest[name] for name in _SERVED if name in longest}
    summary = {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        **run["problems"],
        "complete": len(predictions) >= run["problems"]["total"],
        "count": len(predictions),
        "correct": correct,
        "refused": len(predictions) - len(answered),
        "truncated": sum(each.get("finish_reason") == "length" for each in answered),
        "accuracy": accuracy.estimate,
        "accuracy_interval": [accuracy.low, accuracy.high],
        "score_mean": ratio(sum(each["score"] for each in predictions), len(predictions)),
        "forward_passes_mean": ratio(passes, len(rows)),
        "completion_tokens_mean": ratio(tokens, len(rows)),
        "tokens_per_forward": ratio(tokens, passes),
        "remask_count_mean": ratio(_total(rows, "remask_count"), len(rows)),
        "effective_change_count_mean": ratio(_total(rows, "effective_change_count"), len(rows)),
        "elapsed_s": busy.seconds,
        "tokens_per_second": ratio(tokens, busy.seconds),
        "latency_s": percentiles([each["finished"] - each["started"] for each in answered]),
        "devices": sorted({str(row["device"]) for row in rows if "device" in row}),
        "settings": {
            **run["settings"],
            **run.get("locations", {}),
            **{name: value for name, value in served.items() if run["settings"].get(name) is None},
        },
    }
    if run["problems"]["task"] == "niah":
        summary["map"] = _needle_map(predictions)
    return summary


def check_served(earlier: dict[str, Any], row: dict[str, Any]) -> None:
    """Refuse a reply made with other settings than the earlier ones, as after a server's restart with other flags."""
    names = [name for name in _SERVED if name in earlier and name in row and earlier[name] != row[name]]
    if "gen_length" in names:
        # A canvas shrinks where a long prompt fills the context. Then that sequence is the longer of the two.
        short, long = sorted((earlier, row), key=lambda each: each["gen_length"])
        if sum(short.get(name, 0) - long.get(name, 0) for name in ("prompt_tokens", "gen_length")) >= 0:
            names = [name for name in names if name not in _SCHEDULE]
    if names:
        told = "; ".join(f"{name} was {earlier[name]!r}, now {row[name]!r}" for name in names)
        raise UsageError(
            f"These replies come from other settings than the earlier ones: {told}. "
            "Restore the server's flags or the device, or choose another --output."
        )


def accuracy_of(summary: dict[str, Any]) -> Interval:
    return Interval(summary["accuracy"], *summary["accuracy_interval"])


def describe(summary: dict[str, Any]) -> str:
    figures = {
        "task": summary["task"],
        "problems": summary["count"] if summary["complete"] else f"{summary['count']} of {summary['total']}",
        "accuracy, % [95%]": accuracy_of(summary).percent(),
        "passes": summary["forward_passes_mean"],
        "tokens/pass": summary["tokens_per_forward"],
        "remasks": summary["remask_count_mean"],
        "tokens/s": summary["tokens_per_second"],
    }
    parts = [markdown_table(list(figures), [list(figures.values())])]
    if summary.get("map"):
        parts.append(_map_table(summary["map"]))
    if summary["refused"]:
        parts.append(f"{summary['refused']} problems did not fit the context, and count as wrong.")
    if summary["truncated"]:
        parts.append(f"{summary['truncated']} replies reached the length limit; see --gen_length and --max_tokens.")
    return "\n\n".join(parts)


def _needle_map(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    cells = defaultdict(list)
    for each in predictions:
        measured = each["stats"].get("prompt_tokens")
        length = each.get("length") or (measured and niah.round_length(measured))
        if length and "depth" in each:
            cells[length, each["depth"]].append(each)
    return [
        {
            "length": length,
            "depth": depth,
            "count": len(cell),
            "refused": sum(bool(each.get("refusal")) for each in cell),
            "score": statistics.fmean(each["score"] for each in cell),
        }
        for (length, depth), cell in sorted(cells.items())
    ]


def _map_table(cells: list[dict[str, Any]]) -> str:
    lengths, depths, grid = niah.map_grid(cells)
    rows = [[f"{depth}%", *map(niah.map_label, row)] for depth, row in zip(depths, grid, strict=True)]
    return markdown_table(["found, % by depth and length", *map(str, lengths)], rows)


def _total(rows: Sequence[dict[str, Any]], name: str) -> float | None:
    return sum(row[name] for row in rows) if all(isinstance(row.get(name), int | float) for row in rows) else None
