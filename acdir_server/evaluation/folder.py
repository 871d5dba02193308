"""A run's folder: `run.json` says what is run, and predictions are appended as they come, one file a shard.

Any number of processes may share a folder, and any may be killed at any moment. A prediction exists once its line is
whole. When all are there, the shards' files become one `predictions.jsonl`, in the order of the problems.
"""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from acdir_server.errors import UsageError
from acdir_server.evaluation.options import Shard
from acdir_server.evaluation.summary import FORMAT_VERSION, Prediction, check_served, summarise
from acdir_server.metrics.files import replace_file

log = logging.getLogger(__name__)

PREDICTIONS = "predictions.jsonl"
_PREDICTION_KEYS = {"index", "id", "correct", "score", "started", "finished", "stats"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def run(self) -> dict[str, Any]:
        """What `run.json` holds: `problems`, `settings` and `locations`."""
        file = self.path / "run.json"
        try:
            run = json.loads(file.read_bytes())
            version, _, _ = run["format_version"], run["problems"]["total"], run["settings"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{file} is missing or damaged, so {self.path} is no run of `acdir eval`. Give another folder."
            ) from error
        if version != FORMAT_VERSION:
            raise UsageError(f"{file} has format {version}, and this ACDiR reads {FORMAT_VERSION}. Upgrade ACDiR.")
        return run

    def predictions(self) -> dict[int, Prediction]:
        found: dict[int, Prediction] = {}
        with self._lock("folder"):
            for file in self._files():
                # What follows the last line end is being written, or was torn by a kill.
                for number, line in enumerate(file.read_bytes().split(b"\n")[:-1], 1):
                    prediction = _parse(line)
                    if prediction is not None:
                        found.setdefault(prediction["index"], prediction)
                    elif line.strip():
                        log.warning("%s, line %d is damaged. Its problem counts as not yet done.", file, number)
        return found

    def check(self, run: dict[str, Any], across_shards: bool = False) -> None:
        """Refuse to mix runs. Each shard may have a server of its own."""
        stored = self.run()
        old, new = ({**each["problems"], **each["settings"]} for each in (stored, json.loads(json.dumps(run))))
        # An engine's settings are all listed, so one that is absent came with an upgrade. An endpoint's are as named.
        names = old.keys() | new.keys() if "url" in old or "url" in new else old.keys() & new.keys()
        if ("url" in old) != ("url" in new):
            names = {"url"}
        elif across_shards:
            names.discard("url")
        changes = [
            f"{name} was {old.get(name)!r}, now {new.get(name)!r}"
            for name in sorted(names)
            if old.get(name) != new.get(name)
        ]
        if changes:
            told = "; ".join("the problems differ" if each.startswith("problems_") else each for each in changes)
            raise UsageError(
                f"{self.path} holds a run with other settings: {told}. "
                "To resume it, use its settings. Otherwise choose another --output, or delete the folder."
            )

    @contextlib.contextmanager
    def writer(self, run: dict[str, Any], shard: Shard) -> Iterator[Callable[[Prediction], None]]:
        """Start or resume `run` here, and be the only one who appends to the shard's file."""
        file = self.path / (PREDICTIONS if shard.count == 1 else f"predictions.{shard.index}-of-{shard.count}.jsonl")
        with contextlib.ExitStack() as stack:
            with self._lock("folder"):
                if self._is_busy(file):
                    raise UsageError(f"Another process is writing {file}. Wait for it, or choose another --output.")
                # A start that failed before its first prediction leaves the folder free for corrected options.
                if any(each.stat().st_size or self._is_busy(each) for each in self._files()):
                    self.check(run, across_shards=shard.count > 1 or len(self._files()) > file.exists())
                else:
                    if (self.path / "run.json").exists() or (self.path / "summary.json").exists():
                        self.run()  # Another program's files are not ours to replace.
                    replace_file(self.path / "run.json", json.dumps(run, indent=2) + "\n")
                stack.enter_context(self._lock(file.name))
                stream = stack.enter_context(file.open("a+b"))
                stream.seek(0)
                stream.truncate(stream.read().rfind(b"\n") + 1)

            def write(prediction: Prediction) -> None:
                stream.write(_line(prediction).encode())
                stream.flush()

            yield write

    def finish(self) -> tuple[dict[str, Any], list[Prediction]]:
        """Write the summary of all that is here. If that is everything, join the shards."""
        with self._lock("finish"):
            run, found = self.run(), self.predictions()
            predictions = [found[index] for index in sorted(found)]
            summary = summarise(run, predictions)
            if summary["complete"]:
                with self._lock("folder"):
                    replace_file(self.path / PREDICTIONS, "".join(map(_line, predictions)))
                    for file in set(self._files()) - {self.path / PREDICTIONS}:
                        file.unlink()
            if predictions:
                replace_file(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")
        return summary, predictions

    def absorb(self, other: "RunFolder") -> None:
        """Copy in the predictions of a shard that ran elsewhere."""
        run = other.run()
        if self._files():
            self.check(run, across_shards=True)
            run = self.run()
        with self.writer(run, Shard()) as write:
            have = self.predictions()
            new = [prediction for index, prediction in other.predictions().items() if index not in have]
            reference: dict[str, Any] = next((each["stats"] for each in have.values() if each["stats"]), {})
            for prediction in new:
                check_served(reference, prediction["stats"])
            for prediction in new:
                write(prediction)

    def _files(self) -> list[Path]:
        return sorted([*self.path.glob(PREDICTIONS), *self.path.glob("predictions.*-of-*.jsonl")])

    def _lock(self, name: str) -> FileLock:
        (self.path / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / ".locks" / name)

    def _is_busy(self, file: Path) -> bool:
        try:
            with self._lock(file.name).acquire(timeout=0):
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


def _line(prediction: Prediction) -> str:
    return json.dumps(prediction) + "\n"


def _parse(line: bytes) -> Prediction | None:
    try:
        prediction = json.loads(line)
    except ValueError:
        return None
    return prediction if isinstance(prediction, dict) and prediction.keys() >= _PREDICTION_KEYS else None
