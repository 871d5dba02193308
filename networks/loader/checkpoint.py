"""Finding a checkpoint's files and checking them, without torch and without reading the weights."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

log = logging.getLogger(__name__)

Shape = tuple[int, ...]
Commits = dict[tuple[str, str | None], str]  # (Hub id, revision) -> the commit that the pair first resolved to.
INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_FILE = "model.safetensors"
TEXT_FILES = ("*.json", "*.jinja")
ALL_FILES = (*TEXT_FILES, "*.safetensors")
TOKENIZER_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
)
VOCABULARY_FILES = ("vocab.txt", "merges.txt", "*.model")  # Tokenizer formats that predate tokenizer.json.
MISMATCH_REMEDY = "Check that its config and weights belong together."


class CheckpointError(ValueError):
    """A checkpoint, adapter or critic that is missing, damaged or does not fit."""


def locate(
    name: str,
    what: str,
    patterns: Sequence[str] = ALL_FILES,
    revision: str | None = None,
    commits: Commits | None = None,
) -> Path:
    """Return the local path of `name`, which is a path or a hub id. Only data files are downloaded, never code.

    Calls that share `commits` get all of a repository's files from one commit, even if its branch moves between them.
    """
    path = Path(name).expanduser()
    if path.exists():
        if revision:
            raise CheckpointError(f"--revision is for a hub id, and the {what} {name} is local. Leave the flag out.")
        return path
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"The {what} {name} does not exist. Give a local path, or a hub id such as owner/name.")
    commits = {} if commits is None else commits
    try:
        folder = _download(name, patterns, commits.get((name, revision), revision))
    except Exception as error:  # The hub client also raises its HTTP library's errors, which vary by version.
        advice = " ".join(str(error).split())[:1000].rstrip(".")  # Keep all lines: a gated model's remedy comes last.
        raise CheckpointError(
            f"The {what} {name} is no local path, and the hub did not supply it ({advice}). "
            "Check the name, the network and HF_TOKEN, or download it and give the folder."
        ) from error
    commits[name, revision] = folder.name  # The hub's cache names a snapshot after its commit.
    return folder


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download  # Slow to import, and a local start does not need it.

    # The hub's `*` also matches a slash, and so would fetch the shards of every checkpoint-N folder.
    ignored = None if any("/" in pattern for pattern in patterns) else ["*/*"]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), ignore_patterns=ignored))
    except errors.LocalEntryNotFoundError as error:
        # Offline, another program may have cached only some files. Use that snapshot; needed files are checked later.
        try:
            cached = snapshot_download(name, revision=revision, ignore_patterns=["*"], local_files_only=True)
        except errors.LocalEntryNotFoundError:
            raise error from None
        log.warning("The hub cannot be reached, so only the cached files of %s are used.", name)
        return Path(cached)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise CheckpointError(f"{path} is missing. Give the folder that holds {path.name}.") from error
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is not readable JSON ({error}). Copy or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Copy or download it again.")
    return content


def tensor_shapes(file: Path) -> dict[str, Shape]:
    """Return the tensor shapes from a safetensors header. A truncated file raises here."""
    if not file.is_file():
        raise CheckpointError(f"{file} is missing. Copy or download it again.")
    try:
        with safe_open(file, framework="numpy") as tensors:
            names = tensors.keys()
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in names}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{file} is no whole safetensors file ({error}). Copy or download it again.") from error


def weight_files(folder: Path) -> list[Path]:
    """Return the shards that the index names, or the single weights file."""
    if (folder / INDEX_FILE).exists():
        shards = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(shards, dict):
            raise CheckpointError(f"{folder / INDEX_FILE} has no weight_map. Copy or download it again.")
        return [folder / name for name in sorted({str(shard) for shard in shards.values()})]
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    raise CheckpointError(
        f"{folder} holds neither {WEIGHTS_FILE} nor {INDEX_FILE}. Pickled weights are never read: convert them to "
        "safetensors. To measure speed without weights, pass --random_weights."
    )


def check_tensors(
    found: Mapping[str, Shape], expected: Mapping[str, Shape], source: object, remedy: str = MISMATCH_REMEDY
) -> None:
    """Raise unless `found` has exactly the expected tensor names and shapes."""
    problems = {
        "lacks": [name for name in expected if name not in found],
        "has unknown tensors:": [name for name in found if name not in expected],
        "has wrong shapes:": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    messages = [f"{kind} {first_few(names)}" for kind, names in problems.items() if names]
    if messages:
        raise CheckpointError(f"{source} {'; it '.join(messages)}. {remedy}")


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting in an error message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")


def first_few(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
