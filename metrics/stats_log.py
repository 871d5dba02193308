"""Reading and summarising a server's stats log, a row at a time and in constant memory."""

import json
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, BinaryIO

from .streaming import BusyTime, Histogram, ratio

Row = dict[str, Any]

MAX_GROUPS = 200
_LONGEST_LINE = 2**22
_LONGEST_VALUE = 200
_PERCENTILES = (50, 90, 99)
_SUMMED = (
    *("prompt_tokens", "completion_tokens", "output_chars", "forward_passes", "remask_ratio", "policy_decisions"),
    *("count0_decisions", "count1_decisions", "count2_decisions"),
    *("remask_count", "same_token_refill_count", "effective_change_count"),
)


def without_output_counts(row: Row) -> Row:
    """Return a scoring row without output counts, whose zeros would lower the means of generated replies."""
    counts = ("completion_tokens", "output_chars", "tokens_per_forward", "remask_ratio", "remask_count")
    return {name: value for name, value in row.items() if name not in (*counts, "effective_change_count")}


def cycle_counts(row: Row) -> tuple[float, float]:
    """Return a row's cycles of self-speculation, and the tokens that they gained."""
    if not (_is_number(row.get("cycles")) and _is_number(row.get("tokens_per_cycle"))):
        return 0, 0
    return row["cycles"], row["cycles"] * row["tokens_per_cycle"]


class RowReader:
    """Reads rows from a stream that may be growing. `on_damage` gets a bad line's number and the problem."""

    def __init__(self, stream: BinaryIO, on_damage: Callable[[int, str], None]) -> None:
        self._stream, self._on_damage = stream, on_damage
        self._line_number = 0
        self._unfinished = b""

    def rows(self, to_end: bool = True) -> Iterator[Row]:
        """Yield the rows available now. Without `to_end`, a partial last line is buffered until the rest arrives."""
        while piece := self._stream.readline(_LONGEST_LINE):
            self._unfinished = (self._unfinished + piece)[:_LONGEST_LINE]
            if piece.endswith(b"\n"):
                yield from self._parse()
        if to_end and self._unfinished:
            yield from self._parse()

    def is_stale(self, path: str | os.PathLike[str]) -> bool:
        """Return whether the path now names another file, or this one was emptied, as log rotation does."""
        try:
            now = os.stat(path)
        except OSError:
            return False
        return not os.path.samestat(now, os.fstat(self._stream.fileno())) or now.st_size < self._stream.tell()

    def _parse(self) -> Iterator[Row]:
        # Without its zero bytes, the UTF-16 that PowerShell's `>` writes is ASCII, as are the rows.
        line = self._unfinished.replace(b"\0", b"").decode(errors="replace").strip("\ufeff\ufffd\x1a \t\r\n")
        self._line_number, self._unfinished = self._line_number + 1, b""
        if not line:
            return
        row = _load(line)
        if row is None:
            self._on_damage(self._line_number, "is torn or not JSON")
            # After a kill in mid-line, a restarted server appends its next row to the partial line.
            row = _load(line[line.rfind('{"') :])
        elif not _is_row(row):
            self._on_damage(self._line_number, "is no stats row: it has no number `elapsed_s`")
        if _is_row(row):
            yield row


class Group:
    """The running totals of the rows that share a setting. Only successful rows count, except in `statuses`."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self._latency, self._queue = Histogram(), Histogram()
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        # The original server's rows count no tokens, so their time must not dilute tokens per second.
        self._busy, self._busy_with_tokens = BusyTime(), BusyTime()

    def add(self, row: Row) -> None:
        status = row.get("status") or "ok"
        self.statuses[status if status in ("ok", "cancelled") else "failed"] += 1
        if status != "ok":
            return
        if row.get("work") in ("loglikelihood", "judge"):
            row = {**without_output_counts(row), "forward_passes": None}
        self._latency.add(row["elapsed_s"])
        if _is_number(row.get("queue_s")):
            self._queue.add(row["queue_s"])
        for name in _SUMMED:
            if _is_number(row.get(name)):
                self._sums[name] = self._sums.get(name, 0) + row[name]
                self._counts[name] += 1
        for name, count in zip(("cycles", "cycle_tokens"), cycle_counts(row), strict=True):
            self._sums[name] = self._sums.get(name, 0) + count
        end = _seconds(row.get("timestamp"))
        end = self._busy.end + row["elapsed_s"] if end is None else end
        self._busy.add(end - row["elapsed_s"], end)
        if _is_number(row.get("completion_tokens")):
            self._busy_with_tokens.add(end - row["elapsed_s"], end)

    def figures(self) -> dict[str, Any]:
        """Return the group's metrics. A metric that the rows do not provide is None."""
        total = self._sums.get
        refills = total("same_token_refill_count", 0) + total("effective_change_count", 0)
        means = ("prompt_tokens", "completion_tokens", "forward_passes", "remask_count", "remask_ratio")
        return {
            "count": self.statuses.total(),
            **{status: self.statuses[status] for status in ("ok", "cancelled", "failed")},
            "latency_s": {f"p{point}": self._latency.percentile(point) for point in _PERCENTILES},
            "queue_s": {f"p{point}": self._queue.percentile(point) for point in _PERCENTILES},
            "busy_s": self._busy.seconds,
            "requests_per_second": ratio(self.statuses["ok"], self._busy.seconds),
            "tokens_per_second": ratio(total("completion_tokens"), self._busy_with_tokens.seconds),
            "chars_per_second": ratio(total("output_chars"), self._busy.seconds),
            "tokens_per_forward": ratio(total("completion_tokens"), total("forward_passes")),
            "tokens_per_cycle": ratio(total("cycle_tokens"), total("cycles")),
            **{f"{name}_mean": ratio(total(name), self._counts[name]) for name in means},
            "decision_shares": [ratio(total(f"count{n}_decisions"), total("policy_decisions")) for n in range(3)],
            "effective_change_rate": ratio(total("effective_change_count"), refills),
        }


class StatsSummary:
    """Groups of rows, by the values of `keys`. Settings beyond the first `MAX_GROUPS` share one group.

    A group also reports the `labels` of its first row. Labels do not split groups.
    """

    def __init__(self, keys: Sequence[str], labels: Sequence[str] = ()) -> None:
        self._keys, self._label_keys = keys, labels
        self._labels: dict[tuple[Any, ...] | None, dict[str, Any]] = {}
        self._groups: dict[tuple[Any, ...] | None, Group] = {}
        self._all = Group()

    def add(self, row: Row) -> None:
        values = tuple(_hashable(row.get(key)) for key in self._keys)
        name = values if values in self._groups or len(self._groups) < MAX_GROUPS else None
        if name not in self._groups:
            self._groups[name] = Group()
            self._labels[name] = {key: _hashable(row.get(key)) for key in self._label_keys}
        self._groups[name].add(row)
        self._all.add(row)

    def figures(self) -> dict[str, Any]:
        groups = [
            {
                "settings": None if values is None else dict(zip(self._keys, values, strict=True)),
                "labels": self._labels[values],
                **group.figures(),
            }
            for values, group in self._groups.items()
        ]
        return {"all": self._all.figures(), "groups": groups}


def _load(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_row(row: Any) -> bool:
    return isinstance(row, dict) and _is_number(row.get("elapsed_s"))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.maxsize  # NaN fails the comparison.


def _seconds(timestamp: Any) -> float | None:
    if _is_number(timestamp):
        return timestamp
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except (TypeError, ValueError, OverflowError):
        return None


def _hashable(value: Any) -> Any:
    is_plain = value is None or (isinstance(value, int | float) and abs(value) <= sys.maxsize)
    if is_plain:
        return value
    text = json.dumps(value, sort_keys=True, separators=(",", ":")) if isinstance(value, dict) else str(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:_LONGEST_VALUE]}...{zlib.crc32(text.encode(errors='replace')):08x}"  # Keeps long values distinct.
