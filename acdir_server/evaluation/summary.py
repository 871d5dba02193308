"""Summarising predictions, for `summary.json` and for the terminal."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from acdir_server.config.identity import has_plugin_critic
from acdir_server.errors import GenerationError
from acdir_server.evaluation.judge import BUILT_IN
from acdir_server.evaluation.predictions import Prediction, mean_of, samples_of
from acdir_server.metrics import intervals, niah
from acdir_server.metrics.intervals import Interval, percentiles, proportion
from acdir_server.metrics.public_sets import REASONING_TASKS
from acdir_server.metrics.stats_log import cycle_counts
from acdir_server.metrics.streaming import BusyTime, ratio
from acdir_server.metrics.tables import markdown_table
from acdir_server.metrics.voting import pass_at, usual_ks
from acdir_server.settings.in_force import SERVED
from acdir_server.version import __version__

FORMAT_VERSION = 2  # For new folders. An existing folder keeps its version.

_AVERAGED = ("forward_passes", "masked_views", "completion_tokens", "remask_count", "effective_change_count")


def summarise(run: dict[str, Any], predictions: Iterable[Prediction]) -> dict[str, Any]:
    """Return the summary. Speed and passes cover the answered problems, and are None if the server omits them."""
    marks, costs = _Scores(run["problems"], run["format_version"]), _Costs()
    for each in predictions:
        marks.add(each)
        if not each.get("refusal"):
            costs.add(each)
    served = {name: costs.longest[name] for name in SERVED if name in costs.longest}
    critic = ("critic", "critic_hash", "critic_fingerprint") if has_plugin_critic(costs.longest) else ()
    return {
        "format_version": run["format_version"],
        "version": __version__,
        **run["problems"],
        **marks.figures(),
        **costs.figures(),
        "settings": {
            **run["settings"],
            **run.get("locations", {}),
            **{name: value for name, value in served.items() if run["settings"].get(name) is None},
            **({"model": served["model"]} if served.get("model") else {}),  # The model that answered.
            **{name: costs.longest[name] for name in critic},
        },
    }


def is_scored(prediction: Prediction, format_version: int) -> bool:
    """Return whether a prediction is scored. One that did not fit the context is not, except as wrong in version 1."""
    return not prediction.get("refusal") or format_version == 1


class _Scores:
    """Accumulates scores. A problem's score is the mean over its samples."""

    def __init__(self, problems: dict[str, Any], format_version: int) -> None:
        self._problems, self._format_version = problems, format_version
        self._scores: list[float] = []
        self._counts: Counter[str] = Counter()
        self._correct: float = 0
        self._metrics: dict[str, float] = defaultdict(float)
        self._by_subject: dict[str, list[float]] = defaultdict(list)
        self._by_place: dict[tuple[int, int], list[tuple[bool, float | None]]] = defaultdict(list)  # For needle tasks.

    def add(self, prediction: Prediction) -> None:
        is_refused = bool(prediction.get("refusal"))
        score = mean_of(prediction, "score") if is_scored(prediction, self._format_version) else None
        self._counts["count"] += 1
        self._counts["refused"] += is_refused
        self._counts["with_fewer_examples"] += "dropped_examples" in prediction
        self._counts["cut"] += "context_cut" in prediction
        measured = prediction["stats"].get("prompt_tokens")
        if "depth" in prediction and (length := prediction.get("length") or (measured and niah.round_length(measured))):
            self._by_place[length, prediction["depth"]].append((is_refused, score))
        if score is not None:
            self._add_scores(prediction, score)

    def _add_scores(self, prediction: Prediction, score: float) -> None:
        samples = samples_of(prediction)
        self._scores.append(score)
        self._correct += mean_of(prediction, "correct")
        for sample in samples:
            self._counts["rescored"] += "earlier_score" in sample
            self._counts["part_marks"] += 0 < sample["score"] < 1
            for name, value in sample.get("metrics", {}).items():
                self._metrics[name] += value / len(samples)
        if len(samples) > 1:
            for k in usual_ks(len(samples)):
                self._metrics[f"pass@{k}"] += pass_at(k, len(samples), sum(each["correct"] for each in samples))
        if "majority_correct" in prediction:
            self._metrics[f"maj@{len(samples)}"] += prediction["majority_correct"]
        if "subject" in prediction:
            self._by_subject[prediction["subject"]].append(score)

    def figures(self) -> dict[str, Any]:
        count, scorer = len(self._scores), self._problems.get("scorer")
        accuracy = proportion(min(self._correct, count), count)
        is_graded = scorer == "rouge" or (scorer not in BUILT_IN and self._counts["part_marks"])
        score = intervals.mean(self._scores) if is_graded and count > 1 else Interval(0, 0, 1)
        by_subject = {name: statistics.fmean(scores) for name, scores in sorted(self._by_subject.items())}
        return {
            "complete": self._counts["count"] >= self._problems["total"],
            "count": self._counts["count"],
            "scored": count,
            "correct": self._correct,
            **{name: self._counts[name] for name in ("refused", "with_fewer_examples", "cut", "rescored")},
            "accuracy": accuracy.estimate,
            "accuracy_interval": [accuracy.low, accuracy.high],
            "score_mean": ratio(sum(self._scores), count),
            "score_interval": [max(score.low, 0), min(score.high, 1)] if is_graded and count else None,
            "metrics": {
                name: total / count
                for name, total in self._metrics.items()
                if not (is_graded and name.startswith(("pass@", "maj@")))
            },
            **({"by_subject": by_subject} if by_subject else {}),
            **({"map": self._needle_map()} if self._problems["task"] == "niah" else {}),
        }

    def _needle_map(self) -> list[dict[str, Any]]:
        return [
            {
                "length": length,
                "depth": depth,
                "count": len(cell),
                "refused": sum(is_refused for is_refused, _ in cell),
                "score": statistics.fmean([score for _, score in cell if score is not None] or [0]),
            }
            for (length, depth), cell in sorted(self._by_place.items())
        ]


class _Costs:
    """Accumulates the passes, tokens and time of the answered problems. Means are per sample."""

    def __init__(self) -> None:
        self.longest: dict[str, Any] = {}  # The row with the longest canvas, which no long prompt has shortened.
        self._spans: list[tuple[float, float]] = []  # Finished, started.
        self._rows = self._truncated = self._empty = 0
        self._totals: dict[str, float | None] = dict.fromkeys(_AVERAGED, 0)
        self._cycles = self._cycle_tokens = 0.0
        self._devices: set[str] = set()

    def add(self, prediction: Prediction) -> None:
        self._spans.append((prediction["finished"], prediction["started"]))
        for sample in samples_of(prediction):
            row = sample["stats"]
            self._rows += 1
            self._truncated += sample.get("finish_reason") == "length"
            self._empty += "loglikelihoods" not in sample and not sample.get("text", "").strip()
            self._devices.update([str(row["device"])] if "device" in row else [])
            if not self.longest or row.get("gen_length", 0) > self.longest.get("gen_length", 0):
                self.longest = row
            cycles, tokens = cycle_counts(row)
            self._cycles, self._cycle_tokens = self._cycles + cycles, self._cycle_tokens + tokens
            for name, total in self._totals.items():
                is_known = total is not None and isinstance(row.get(name), int | float)
                self._totals[name] = total + row[name] if is_known else None

    def figures(self) -> dict[str, Any]:
        busy, tokens = BusyTime(), self._totals["completion_tokens"]
        for finished, started in sorted(self._spans):
            busy.add(started, finished)
        return {
            "truncated": self._truncated,
            "empty": self._empty,
            **{f"{name}_mean": ratio(total, self._rows) for name, total in self._totals.items()},
            "tokens_per_forward": ratio(tokens, self._totals["forward_passes"]),
            **({"tokens_per_cycle": self._cycle_tokens / self._cycles} if self._cycles else {}),
            "elapsed_s": busy.seconds,
            "tokens_per_second": ratio(tokens, busy.seconds),
            "problems_per_second": ratio(len(self._spans), busy.seconds),
            "latency_s": percentiles([finished - started for finished, started in self._spans]),
            "devices": sorted(self._devices),
        }


def check_some_fit(summary: dict[str, Any]) -> None:
    if summary["complete"] and summary["refused"] == summary["count"]:
        raise GenerationError(
            "No problem fits the context. Lower --gen_length or --max_tokens, or raise --max_model_len, with "
            "--rope_scaling if need be. Then give a new --output."
        )


def accuracy_of(summary: dict[str, Any]) -> Interval:
    return Interval(summary["accuracy"], *summary["accuracy_interval"])


def headline_of(summary: dict[str, Any]) -> tuple[str, Interval]:
    """Return the headline metric's name and value: the accuracy, or the mean score under partial credit."""
    if summary.get("score_interval"):
        return "score", Interval(summary["score_mean"], *summary["score_interval"])
    return "accuracy", accuracy_of(summary)


def percent_metrics(summary: dict[str, Any]) -> dict[str, float]:
    """Return the other metrics in percent, by table heading."""
    return {f"{name}, %": 100 * value for name, value in summary.get("metrics", {}).items()}


def describe(summary: dict[str, Any]) -> str:
    name, headline = headline_of(summary)
    figures = {
        "task": summary["task"],
        "problems": summary["count"] if summary["complete"] else f"{summary['count']} of {summary['total']}",
        f"{name}, % [95%]": headline.percent() if summary["scored"] else None,
        **{name: f"{value:.1f}" for name, value in percent_metrics(summary).items()},
    }
    if summary.get("scorer") == "likelihood":
        figures["masks"], figures["problems/s"] = summary["masked_views_mean"], summary["problems_per_second"]
    else:
        figures["passes"] = summary["forward_passes_mean"]
        figures["tokens/pass"], figures["remasks"] = summary["tokens_per_forward"], summary["remask_count_mean"]
        if "tokens_per_cycle" in summary:
            figures["tokens/cycle"] = summary["tokens_per_cycle"]
        figures["tokens/s"] = summary["tokens_per_second"]
    parts = [markdown_table(list(figures), [list(figures.values())])]
    if summary.get("map"):
        parts.append(_map_table(summary["map"]))
    if summary["task"] in REASONING_TASKS and summary.get("by_subject"):
        rows = [[subject, f"{100 * score:.1f}"] for subject, score in summary["by_subject"].items()]
        parts.append(markdown_table(["subject", f"{name}, %"], rows))
    if summary["refused"]:
        fate = "count as wrong" if summary["format_version"] == 1 else f"are left out: {summary['scored']} are scored"
        parts.append(f"{summary['refused']} problems did not fit the context, and {fate}.")
    if summary["with_fewer_examples"]:
        parts.append(f"{summary['with_fewer_examples']} problems got fewer examples, so as to fit the context.")
    if summary["cut"]:
        parts.append(f"{summary['cut']} problems were cut on the left, so as to fit the context.")
    if summary["empty"]:
        parts.append(f"{summary['empty']} replies were empty.")
    if summary["truncated"]:
        parts.append(f"{summary['truncated']} replies reached the length limit; see --gen_length and --max_tokens.")
    if summary.get("rescored"):
        parts.append(f"{summary['rescored']} replies had another score from an earlier version of the scorer.")
    return "\n\n".join(parts)


def _map_table(cells: list[dict[str, Any]]) -> str:
    lengths, depths, grid = niah.map_grid(cells)
    rows = [[f"{depth}%", *map(niah.map_label, row)] for depth, row in zip(depths, grid, strict=True)]
    return markdown_table(["found, % by depth and length", *map(str, lengths)], rows)
