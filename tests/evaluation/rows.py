"""Reading a few rows as a data file, and judging replies to them."""

from acdir_server.metrics.datafile import read_items

from acdir_server.evaluation.judge import Judge
from acdir_server.evaluation.options import TaskOptions
from acdir_server.options import EngineOptions
from tests.evaluation.harness import write_lines


def read_rows(folder, *rows, **options):
    """Return the items of JSON rows, or of one text as a CSV file."""
    if isinstance(rows[0], str):
        (folder / "a.csv").write_text(rows[0])
        return read_items(folder / "a.csv", **options)
    return read_items(write_lines(folder / "a.jsonl", rows), **options)


def is_right(reply, item, scorer="auto"):
    return Judge(scorer, TaskOptions(task="demo"), EngineOptions())(reply, item).correct
