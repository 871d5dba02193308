"""A training run's state files. Each is replaced atomically, so a run can resume after a kill at any moment."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from acdir_server.errors import UsageError
from acdir_server.networks.critic.config import CONFIG_FILE
from acdir_server.networks.critic.store import write_whole

FORMAT_VERSION = 3
STATE_FOLDER = "training-state"
_READ_OTHERWISE = " If an earlier ACDiR read the same file otherwise, CHANGELOG.md gives the flag for that reading."
_BUILT_IN_SCORER = re.compile(r"^\d{1,3}\b(?:, any)?")  # The scorer's version, and the former default for list answers.


def _agree(name: str, begun: Any, now: Any) -> bool:
    """Return whether a stored setting allows resuming. A newer format or scorer does, as do dropped options."""
    if name == "scorer_version":
        begun, now = (_BUILT_IN_SCORER.sub("", str(value)) for value in (begun, now))
    return name == "format_version" or name.startswith("reward_") or begun == now


class Workspace:
    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output / STATE_FOLDER
        self._lock = FileLock(self.folder / "lock", timeout=0)

    def claim(self, run: Mapping[str, Any], advice: str = "") -> None:
        """Lock the folder and begin `run`, or check that `run` matches the stored run. Only one rank calls this."""
        if not self.folder.is_dir() and self.output.exists() and any(self.output.iterdir()):
            holds = "already holds a model" if (self.output / CONFIG_FILE).exists() else "is not empty"
            raise UsageError(f"{self.output} {holds}. Give a new --output{advice and '; '}{advice}.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise UsageError(f"Another run is training in {self.output}. Stop it, or give a new --output.") from error
        run = json.loads(json.dumps({"format_version": FORMAT_VERSION, **run}))
        if not (begun := self.begun()):
            self.write("run", {}, run)
        # Only settings that both releases have can be compared.
        elif changed := [name for name in begun if not _agree(name, begun[name], run.get(name))]:
            differences = ", ".join(f"{name} was {begun[name]!r}" for name in changed)
            raise UsageError(
                f"{self.output} holds another unfinished run: {differences}. Repeat its command to resume it, "
                "or give a new --output." + (_READ_OTHERWISE if "problems_fingerprint" in changed else "")
            )

    def begun(self) -> dict[str, Any]:
        """Return the stored run's settings, or {} if it saved no work yet, in which case the flags may still change."""
        has_work = any(path.stem != "run" for path in self.folder.glob("*.safetensors"))
        begun = stored[1] if has_work and (stored := self.read("run")) else {}
        if begun.get("format_version", 1) > FORMAT_VERSION:
            raise UsageError(f"A newer release began the run in {self.output}. Upgrade ACDiR, or give a new --output.")
        return begun

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def read(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if not self.has(name):
            return None
        try:
            with safe_open(self._path(name), framework="pt") as file:
                names = file.keys()
                return {key: file.get_tensor(key) for key in names}, json.loads(file.metadata()["notes"])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{self._path(name)} is damaged ({error}). Delete it, and that part is redone.") from error

    def restore(self, name: str, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Copy a checkpoint into the tensors of `state`, and return its notes. Without one, return {}."""
        tensors, notes = self.read(name) or ({}, {})
        for key, tensor in tensors.items():
            state[key].copy_(tensor)
        return notes

    def write(self, name: str, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
        on_host = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        write_whole(self._path(name), save(on_host, {"notes": json.dumps(notes)}))

    def release(self, finished: bool) -> None:
        if self._lock.is_locked:
            if finished:
                shutil.rmtree(self.folder)
            self._lock.release()

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
