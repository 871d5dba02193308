"""Finding a PEFT LoRA adapter and checking its files, without torch."""

import logging
import re
from pathlib import Path

from ..loader.checkpoint import TOKENIZER_FILES, CheckpointError, Commits, locate, read_json, tensor_shapes

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
NEEDS_FLOAT32 = "acdir_needs_float32"  # The config.json key that marks a merged update too small to survive 16 bits.
STARTS_THAT_KEEP_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")  # Values of `init_lora_weights`.
# With these options the adapter is not a fixed update to the base model's weights.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")


def find_adapter(name: str, commits: Commits | None = None) -> Path:
    """Return the adapter's checked folder. `name` is a folder, a file in one, a trainer's output or a hub id."""
    commits = {} if commits is None else commits
    root = locate(name, "adapter", (ADAPTER_CONFIG, f"checkpoint-*/{ADAPTER_CONFIG}"), commits=commits)
    if root.is_file() and root.name not in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"):
        raise CheckpointError(f"{name} is no file of a PEFT adapter. Give the folder that holds {ADAPTER_CONFIG}.")
    root = root.parent if root.is_file() else root
    folder = root if (root / ADAPTER_CONFIG).exists() else _latest_checkpoint(root)
    wanted = [(folder / file).relative_to(root).as_posix() for file in (ADAPTER_WEIGHTS, *TOKENIZER_FILES)]
    locate(name, "adapter", wanted, commits=commits)  # From a hub, download only this folder's files.
    _check(folder)
    return folder


def has_tokenizer(folder: Path) -> bool:
    """Return whether the folder has a tokenizer, as trainers save with the adapter's template and added tokens."""
    return (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()


def _latest_checkpoint(root: Path) -> Path:
    """Return the latest complete checkpoint. PEFT writes the config last, so an interrupted save has none."""
    found = [file.parent for file in root.glob(f"checkpoint-*/{ADAPTER_CONFIG}")]
    steps = {int(step[1]): folder for folder in found if (step := re.fullmatch(r"checkpoint-(\d+)", folder.name))}
    if (final := root / "checkpoint-final") in found:
        steps[max(steps, default=0) + 1] = final
    if not steps:
        raise CheckpointError(
            f"{root} holds neither {ADAPTER_CONFIG} nor a folder checkpoint-N with one. Give the folder that PEFT "
            "wrote; a whole model goes in --ckpt_path."
        )
    latest = steps[max(steps)]
    log.info("Of the adapters in %s, taking the latest, %s.", root, latest.name)
    return latest


def _check(folder: Path) -> None:
    config = read_json(folder / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise CheckpointError(
            f"{folder} is an adapter of type {config.get('peft_type')}, not LORA. Merge it with PEFT, and serve the "
            "merged checkpoint."
        )
    for option in _UNMERGEABLE:
        if config.get(option):
            raise CheckpointError(f"The adapter {folder} sets {option}, so it cannot be merged. Train it without that.")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise CheckpointError(
            f"{folder / ADAPTER_WEIGHTS} is missing. Pickled weights (adapter_model.bin) are never read: save the "
            "adapter as safetensors."
        )
    tensor_shapes(folder / ADAPTER_WEIGHTS)
