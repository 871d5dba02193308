"""`acdir stats`: a stats log, summarised by setting."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from acdir_server.errors import UsageError
from acdir_server.metrics.printable import printable
from acdir_server.metrics.stats_log import MAX_GROUPS, RowReader, StatsSummary
from acdir_server.metrics.tables import markdown_table
from acdir_server.settings.in_force import SERVED, in_force

FORMAT_VERSION = 1
SETTING_KEYS = (*SERVED, "top_p", "top_k", "best_of", "torch_version")
_ALWAYS_SHOWN = (
    *("samples", "remask_method", "llada_fast_mode", "gen_length", "block_length", "block_steps", "unmask_policy"),
    *("confidence_threshold", "entropy_bound", "remask_threshold", "remask_rate", "plugins", "backend"),
)
# A judge uses the critic even under remask_method=actor_only, so these are shown unless they have these values.
_SHOWN_UNLESS = {"max_tries": 1, "retry": None, "best_of": 0}
_OFF_IF_NULL = (
    *("adapter_fingerprint", "drafter_hash", "critic_fingerprint", "tokenizer_hash", "chat_template_hash"),
    "edit_threshold",
)
_LABEL_KEYS = ("actor", "adapter", "drafter", "critic", "tokenizer", "chat_template")  # More readable than hashes.
_NAMED_LINES = 20
_SECONDS_BETWEEN_UPDATES = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="A stats log, as `acdir serve --stats_jsonl` writes it; - is standard input.")
    parser.add_argument("-f", "--follow", action="store_true", help="Update as the log grows, until Ctrl-C.")
    parser.add_argument("--by", nargs="+", metavar="KEY", help="Group by these keys. Default: every setting.")
    parser.add_argument("--json", action="store_true", help="Print JSON, one line an update, in place of tables.")


class _Log:
    def __init__(self, args: argparse.Namespace) -> None:
        self.name = "standard input" if args.file == "-" else args.file
        self._by = [key for keys in args.by or () for key in keys.split(",") if key]
        self._as_json = args.json
        self.summary = StatsSummary(self._by or SETTING_KEYS, _LABEL_KEYS)
        self.damaged_count = 0
        self._damaged_lines: list[int] = []

    def add(self, row: dict[str, Any]) -> None:
        self.summary.add(row if self._by else in_force(row))

    def on_damage(self, line: int, cause: str) -> None:
        self.damaged_count += 1
        if self.damaged_count <= _NAMED_LINES:
            self._damaged_lines.append(line)
            print(f"{self.name}, line {line} {cause}. It is skipped.", file=sys.stderr, flush=True)

    def text(self) -> str:
        figures = self.summary.figures()
        if self._as_json:
            damage = {"skipped": self.damaged_count, "skipped_lines": self._damaged_lines}
            return json.dumps({"format_version": FORMAT_VERSION, **figures, **damage})
        skipped = f"; lines skipped: {self.damaged_count}" if self.damaged_count else ""
        title = f"{printable(self.name)}: {figures['all']['count']} rows{skipped}"
        return "\n\n".join([title, *_tables(figures, keep_common=bool(self._by))]) + "\n"

    def check(self) -> None:
        groups = self.summary.figures()["groups"]
        if self.damaged_count > 1 and not groups:
            raise UsageError(f"{self.name} holds no stats row. Give the file that --stats_jsonl names.")
        for key in self._by:
            if groups and all(group["settings"] and group["settings"][key] is None for group in groups):
                raise UsageError(f"No row has the key {key!r}. Give --by a key of the rows, such as remask_method.")


def run(args: argparse.Namespace) -> int:
    log = _Log(args)
    if args.follow:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(args.file, log, redraw=sys.stdout.isatty() and not args.json)
        return 0
    with _open(args.file) as stream:
        for row in RowReader(stream, log.on_damage).rows():
            log.add(row)
    log.check()
    print(log.text())
    return 0


def _follow(file: str, log: _Log, redraw: bool) -> None:
    path = Path(file).expanduser()
    if file == "-" or (path.exists() and not path.is_file()):
        raise UsageError("--follow needs an ordinary file. Give the log's path.")
    if not path.exists():
        print(f"Waiting for {file} to appear.", file=sys.stderr, flush=True)
    shown = None
    while True:
        while not path.exists():
            time.sleep(_SECONDS_BETWEEN_UPDATES)
        with _open(file) as stream:
            reader, is_stale = RowReader(stream, log.on_damage), False
            while not is_stale:
                is_stale = reader.is_stale(path)  # Check before reading, so that the old file is read to its end.
                for row in reader.rows(to_end=is_stale):
                    log.add(row)
                if (text := log.text()) != shown:
                    print("\x1b[H\x1b[J" * redraw + text, flush=True)
                    shown = text
                time.sleep(0 if is_stale else _SECONDS_BETWEEN_UPDATES)


@contextlib.contextmanager
def _open(file: str) -> Iterator[BinaryIO]:
    try:
        stream = sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb")
    except OSError as error:
        raise UsageError(
            f"{file} cannot be read ({error.strerror}). Give the file that --stats_jsonl names."
        ) from error
    with stream:
        yield stream


def _tables(figures: dict[str, Any], keep_common: bool) -> Iterator[str]:
    """Yield tables of numbered groups, then a legend of the settings in which the groups differ."""
    groups = figures["groups"]
    if not groups:
        return
    named = [(str(number), group) for number, group in enumerate(groups, 1)]
    named += [("all", figures["all"])] * (len(groups) > 1)
    for columns in (_speed, _remasks):
        rows = [{"setting": name, **columns(group)} for name, group in named]
        shown = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        if len(shown) > 1:
            yield markdown_table(shown, [[row[name] for name in shown] for row in rows])
    settings = [group["settings"] for group in groups if group["settings"] is not None]
    # Ignore null (an inactive setting, or a row of the original server), except where null means "off".
    values = {key: {row[key] for row in settings} for key in settings[0]}
    differing = [key for key, found in values.items() if len(found if key in _OFF_IF_NULL else found - {None}) > 1]
    judging = [key for key, off in _SHOWN_UNLESS.items() if values.get(key, set()) - {off, None}]
    keys = [key for key in settings[0] if keep_common or key in (*differing, *judging, *_ALWAYS_SHOWN)]
    labels = [key for key in _LABEL_KEYS if f"{key}_fingerprint" in differing or f"{key}_hash" in differing]
    lines = []
    for name, group in named[: len(groups)]:
        group_settings = group["settings"]
        text = group_settings and _settings_text(group_settings | group["labels"], [*keys, *labels])
        lines.append(f"{name}: {text or f'all settings after the first {MAX_GROUPS}'}")
    yield "\n".join(lines)


def _settings_text(settings: dict[str, Any], keys: list[str]) -> str:
    return printable(" ".join(f"{key}={settings[key]}" for key in keys if settings[key] is not None)) or "not recorded"


def _speed(group: dict[str, Any]) -> dict[str, Any]:
    return {
        "rows": group["count"],
        "cancelled": group["cancelled"] or None,
        "failed": group["failed"] or None,
        **{f"{name}, s": value for name, value in group["latency_s"].items()},
        "queue p90, s": group["queue_s"]["p90"],
        "requests/s": group["requests_per_second"],
        "tokens/s": group["tokens_per_second"],
        "chars/s": group["chars_per_second"] if group["tokens_per_second"] is None else None,
    }


def _remasks(group: dict[str, Any]) -> dict[str, Any]:
    shares = group["decision_shares"]
    return {
        "tokens": group["completion_tokens_mean"],
        "passes": group["forward_passes_mean"],
        "tokens/pass": group["tokens_per_forward"],
        "tokens/cycle": group["tokens_per_cycle"],
        "remasks": group["remask_count_mean"],
        "remask ratio": group["remask_ratio_mean"],
        "refills changed": group["effective_change_rate"],
        "decisions 0/1/2, %": None if None in shares else " / ".join(f"{100 * share:.1f}" for share in shares),
    }
