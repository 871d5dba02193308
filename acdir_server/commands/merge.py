"""`acdir merge`: a checkpoint with a LoRA adapter folded into its weights."""

import argparse
import json
import shutil
from pathlib import Path

from acdir_server.networks.actor_config import read_actor_config
from acdir_server.networks.adapter_files import ADAPTER_CONFIG, find_adapter
from acdir_server.networks.checkpoint import (
    ALL_FILES,
    INDEX_FILE,
    TEXT_FILES,
    VOCABULARY_FILES,
    locate,
    read_json,
    weight_files,
)
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.training.files import new_folder

# A local checkpoint's own code and licence come along, so that other tools load the result as they did the base.
_COPIED = (*TEXT_FILES, *VOCABULARY_FILES, "*.py", "LICENSE*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, text in (("ckpt", "The base model"), ("adapter", "The adapter, or a trainer's output")):
        flags = (f"--{name}_path", f"--{name}-path")
        parser.add_argument(*flags, required=True, metavar="PATH", help=f"{text}: a folder or hub id.")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="A new folder for the checkpoint.")


def run(args: argparse.Namespace) -> int:
    config = read_actor_config(locate(args.ckpt_path, "checkpoint", TEXT_FILES))
    adapter = find_adapter(args.adapter_path)
    with new_folder(args.output) as folder:
        base = locate(args.ckpt_path, "checkpoint", (*ALL_FILES, *VOCABULARY_FILES))
        config.check_weights(base)
        for file in {file for pattern in _COPIED for file in base.glob(pattern) if file.is_file()}:
            if file.name != ADAPTER_CONFIG and not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)
        if not Path(args.ckpt_path).expanduser().exists():
            _point_at_hub_code(folder / "config.json", args.ckpt_path)
        (_merge_transformer if isinstance(config, TransformerConfig) else _merge_masked_lm)(base, adapter, folder)
    print(f"Wrote {args.output}. Serve it with: acdir serve --ckpt_path {args.output}")
    return 0


def _point_at_hub_code(path: Path, hub_id: str) -> None:
    """A hub model's code is never downloaded, so tell transformers where it stays."""
    config = read_json(path)
    if isinstance(classes := config.get("auto_map"), dict):
        config["auto_map"] = {key: name if "--" in name else f"{hub_id}--{name}" for key, name in classes.items()}
        path.write_text(json.dumps(config, indent=2) + "\n")


def _merge_transformer(base: Path, adapter: Path, folder: Path) -> None:
    """Every tensor keeps its dtype and its shard."""
    from safetensors.torch import load_file, save_file

    from acdir_server.networks.lora import merge_adapter

    shards = {file.name: load_file(file) for file in weight_files(base)}  # Private mappings: the files never change.
    merge_adapter({name: tensor for shard in shards.values() for name, tensor in shard.items()}, adapter)
    for name, shard in shards.items():
        save_file(shard, folder / name, metadata={"format": "pt"})
    if (base / INDEX_FILE).exists():
        shutil.copyfile(base / INDEX_FILE, folder / INDEX_FILE)


def _merge_masked_lm(base: Path, adapter: Path, folder: Path) -> None:
    import torch

    from acdir_server.networks.lora import merge_into_model
    from acdir_server.networks.masked_lm_store import load_masked_lm, save_masked_lm

    save_masked_lm(merge_into_model(load_masked_lm(base, torch.device("cpu"), "auto"), adapter), folder)
