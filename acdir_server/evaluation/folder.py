"""A run's folder: `run.json` describes the run, and each shard appends predictions to its own file.

Any number of processes may share a folder, and any may be killed at any moment. A prediction exists once its line is
complete. When all exist, the shards' files are merged into one `predictions.jsonl`, in problem order.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from acdir_server.errors import UsageError
from acdir_server.evaluation.options import Shard
from acdir_server.evaluation.predictions import Prediction
from acdir_server.evaluation.report_files import NEEDLE_MAP, check_replaceable
from acdir_server.evaluation.same_run import OTHER_PROBLEMS, check_served, differences, with_hashes
from acdir_server.evaluation.stored import StoredPredictions
from acdir_server.evaluation.summary import FORMAT_VERSION, summarise
from acdir_server.metrics.files import replace_file

PREDICTIONS = "predictions.jsonl"
_CHUNK_BYTES = 2**16


class FolderBusyError(UsageError):
    """Another process is writing the same shard."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def run(self) -> dict[str, Any]:
        """Return the content of `run.json`: `problems`, `settings` and `locations`."""
        file = self.path / "run.json"
        try:
            run = json.loads(file.read_bytes())
            version, _, _ = run["format_version"], run["problems"]["total"], run["settings"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{file} is missing or damaged, so {self.path} is no run of `acdir eval`. Give another folder."
            ) from error
        if version not in range(1, FORMAT_VERSION + 1):
            raise UsageError(f"{file} has format {version}; this ACDiR reads up to {FORMAT_VERSION}. Upgrade ACDiR.")
        return run

    def begun(self) -> dict[str, Any] | None:
        """Return `run.json` if the folder has predictions, else None. Until then the run's options may change."""
        if not (self.path / "run.json").exists():
            return None
        with self.lock("folder"):
            return self.run() if any(each.stat().st_size for each in self._files()) else None

    def stored(self) -> StoredPredictions:
        with self.lock("folder"):
            return StoredPredictions(self._files(), self._scorer_version())

    def check(self, run: dict[str, Any], across_shards: bool = False) -> None:
        """Raise a `UsageError` if `run` differs from the stored run. Each shard may have its own server."""
        stored = self.run()
        changes = differences(stored, run, across_shards)
        if (
            changes == [OTHER_PROBLEMS]
            and "scorer_version" not in stored["problems"]
            and stored.get("locations", {}).get("data")
        ):
            raise UsageError(
                f"{self.path} holds a run of an earlier ACDiR, and {OTHER_PROBLEMS}. If the data file is the same, "
                "that version misread it: it dropped passages, options and system prompts, and sent a chat's gold "
                "reply. Its replies cannot be mixed with new ones. Choose another --output; this one stays as it is."
            )
        if changes == [OTHER_PROBLEMS] and stored.get("locations", {}).get("data"):
            raise UsageError(
                f"{self.path} holds a run with other settings: {OTHER_PROBLEMS}. To resume it, use its data file and "
                "settings. If they are the same, an earlier ACDiR read the file otherwise, and CHANGELOG.md gives "
                "the flag for that reading. Or choose another --output; this one stays as it is."
            )
        if changes:
            raise UsageError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "To resume it, use its settings. Otherwise choose another --output, or delete the folder."
            )

    @contextlib.contextmanager
    def writer(self, run: dict[str, Any], shard: Shard) -> Iterator[Callable[[Prediction], None]]:
        """Start or resume `run`, lock the shard's file, and yield a function that appends a prediction."""
        file = self.path / (PREDICTIONS if shard.count == 1 else f"predictions.{shard.index}-of-{shard.count}.jsonl")
        with contextlib.ExitStack() as stack:
            with self.lock("folder"):
                if self._is_busy(file):
                    raise FolderBusyError(f"Another process is writing {file}. Wait, or choose another --output.")
                if run["problems"].get("task") == "niah":
                    check_replaceable(self.path, [NEEDLE_MAP])
                # A start that failed before its first prediction leaves the folder free for corrected options.
                if any(each.stat().st_size or self._is_busy(each) for each in self._files()):
                    self.check(run, across_shards=shard.count > 1 or len(self._files()) > file.exists())
                    self._note_scorer_version(run["problems"].get("scorer_version"))
                else:
                    if (self.path / "run.json").exists() or (self.path / "summary.json").exists():
                        self.run()  # Raises for another program's files, which must not be replaced.
                    replace_file(self.path / "run.json", json.dumps(run, indent=2) + "\n")
                stack.enter_context(self.lock(file.name))
                stream = stack.enter_context(file.open("a+b"))
                _drop_partial_line(stream)

            def write(prediction: Prediction) -> None:
                stream.write(json.dumps(prediction).encode() + b"\n")
                stream.flush()

            yield write

    def write_summary(self) -> dict[str, Any]:
        """Write and return the summary of the stored predictions. Merge the shards if the run is complete."""
        with self.lock("finish"), self.stored() as stored:
            summary = summarise(self.run(), stored)
            if summary["complete"]:
                with self.lock("folder"):
                    replace_file(self.path / PREDICTIONS, map(stored.line, stored.current()))
                    for file in set(self._files()) - {self.path / PREDICTIONS}:
                        file.unlink()
            if stored.entries:
                replace_file(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")
        return summary

    def absorb(self, other: "RunFolder") -> None:
        """Copy in the predictions of a shard that ran elsewhere."""
        run = other.run()
        if self._files():
            self.check(run, across_shards=True)
            if self._scorer_version() != other._scorer_version():
                raise UsageError(
                    f"{other.path} was scored by another version of the scorer than {self.path}. Run each shard's "
                    "command again, which only scores its replies anew, and merge them into a new folder."
                )
            run = self.run()
        with self.writer(run, Shard()) as write, self.stored() as have, other.stored() as offered:
            new = sorted(set(offered.current()) - set(have.current()))
            served = have.first_stats
            for index in new:
                row = offered[index]["stats"]
                check_served(served, row)
                served = with_hashes(served, row)
            for index in new:
                write(offered[index])

    def _scorer_version(self) -> str | None:
        return self.run()["problems"].get("scorer_version") if (self.path / "run.json").exists() else None

    def _note_scorer_version(self, version: str | None) -> None:
        """Store the scorer's version. Predictions of another version do not count until they are scored again."""
        if version != self._scorer_version():
            run = self.run()
            run["problems"]["scorer_version"] = version
            replace_file(self.path / "run.json", json.dumps(run, indent=2) + "\n")

    def _files(self) -> list[Path]:
        return sorted([*self.path.glob(PREDICTIONS), *self.path.glob("predictions.*-of-*.jsonl")])

    def lock(self, name: str) -> FileLock:
        (self.path / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / ".locks" / name)

    def _is_busy(self, file: Path) -> bool:
        try:
            with self.lock(file.name).acquire(timeout=0):
                return False
        except Timeout:
            return True


@contextlib.contextmanager
def explain_disk_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"{error.filename or output} cannot be used ({error.strerror or error}). "
            "Check --output and the disk; what was written is kept."
        ) from error


def _drop_partial_line(stream: BinaryIO) -> None:
    end = stream.seek(0, os.SEEK_END)
    while end > 0:
        start = stream.seek(max(end - _CHUNK_BYTES, 0))
        kept = stream.read(end - start).rfind(b"\n") + 1
        end = start + kept
        if kept:
            break
    stream.truncate(end)
