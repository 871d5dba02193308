"""Progress on standard error: a bar on a terminal, and periodic lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def show_progress(label: str, total: int, marks: Sequence[float | None]) -> Iterator[Callable[[float | None], None]]:
    """Yield a function to call with each problem's mark: its share of right samples, or None if it did not fit.

    `marks` belong to the problems that are already done.
    """
    done, answered, correct = len(marks), len(marks) - marks.count(None), sum(filter(None, marks))
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[right]}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=2, speed_estimate_period=600)
    task = bar.add_task(label, total=total, completed=done, right="")
    on_terminal, first, started = sys.stderr.isatty(), done, time.monotonic()
    last_line = started

    def advance(mark: float | None) -> None:
        nonlocal done, answered, correct, last_line
        done, answered, correct, now = done + 1, answered + (mark is not None), correct + (mark or 0), time.monotonic()
        right = f"{correct / max(answered, 1):.1%} right"
        if on_terminal:
            bar.update(task, completed=done, right=right)
        elif done == total or now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line, left = now, (now - started) * (total - done) / (done - first)
            timing = f"about {left:.0f} s left" if done < total else f"took {now - started:.1f} s"
            print(f"{label}: {done}/{total}, {right}, {timing}", file=sys.stderr, flush=True)

    print(f"{label}: {done}/{total}" + (", resuming" if done else ""), file=sys.stderr, flush=True)
    with bar if on_terminal else contextlib.nullcontext():
        yield advance
