"""Reading a folder's predictions one at a time. Only their file offsets are kept in memory."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from acdir_server.evaluation.predictions import Prediction, mean_of
from acdir_server.evaluation.same_run import with_hashes

log = logging.getLogger(__name__)

_PREDICTION_KEYS = {"index", "id", "correct", "score", "started", "finished", "stats"}


class Entry(NamedTuple):
    is_current: bool  # Whether the run's present scorer gave its scores.
    has_trace: bool
    correct: float
    is_refused: bool
    stream: BinaryIO
    offset: int


class StoredPredictions:
    """A snapshot of the predictions. The files stay open until `close`, so merging or replacing them is harmless.

    A rescored or traced problem has several lines. The first current line counts, unless a later one has a trace.
    """

    def __init__(self, files: Iterable[Path], scorer_version: str | None) -> None:
        self.entries: dict[int, Entry] = {}
        self.first_stats: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            for file in files:
                self._scan(stack.enter_context(file.open("rb")), scorer_version)
            self.close = stack.pop_all().close

    def _scan(self, stream: BinaryIO, scorer_version: str | None) -> None:
        offset = 0
        for number, line in enumerate(stream, 1):
            if not line.endswith(b"\n"):  # The line is being written, or a kill cut it short.
                break
            if prediction := _parse(line):
                is_current = prediction.get("scorer_version") == scorer_version
                correct, is_refused = mean_of(prediction, "correct"), bool(prediction.get("refusal"))
                entry = Entry(is_current, "trace" in prediction, correct, is_refused, stream, offset)
                if prediction["index"] not in self.entries or entry[:2] > self.entries[prediction["index"]][:2]:
                    self.entries[prediction["index"]] = entry
                self.first_stats = with_hashes(self.first_stats, prediction["stats"])
            elif line.strip():
                log.warning("%s, line %d is damaged. Its problem counts as not yet done.", stream.name, number)
            offset += len(line)

    def current(self) -> list[int]:
        return sorted(index for index, entry in self.entries.items() if entry.is_current)

    def line(self, index: int) -> bytes:
        entry = self.entries[index]
        entry.stream.seek(entry.offset)
        return entry.stream.readline()

    def __getitem__(self, index: int) -> Prediction:
        return json.loads(self.line(index))

    def __iter__(self) -> Iterator[Prediction]:
        """Yield the current predictions, in the order of the problems."""
        return map(self.__getitem__, self.current())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _parse(line: bytes) -> Prediction | None:
    try:
        prediction = json.loads(line)
    except ValueError:
        return None
    return prediction if isinstance(prediction, dict) and prediction.keys() >= _PREDICTION_KEYS else None
