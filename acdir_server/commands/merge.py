"""`acdir merge`: a checkpoint with a LoRA adapter folded into its weights."""

import argparse
import json
import shutil
from pathlib import Path

from acdir_server.networks.actor_config import read_actor_config
from acdir_server.networks.adapter_files import ADAPTER_CONFIG, find_adapter, has_tokenizer
from acdir_server.networks.adapter_vocabulary import table_rows
from acdir_server.networks.checkpoint import (
    ALL_FILES,
    INDEX_FILE,
    TEXT_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Commits,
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
    parser.add_argument("--revision", help="The branch, tag or commit of a base model on the hub.")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="A new folder for the checkpoint.")


def run(args: argparse.Namespace) -> int:
    commits: Commits = {}
    config = read_actor_config(locate(args.ckpt_path, "checkpoint", TEXT_FILES, args.revision, commits))
    adapter = find_adapter(args.adapter_path, commits)
    with new_folder(args.output) as folder:
        base = locate(args.ckpt_path, "checkpoint", (*ALL_FILES, *VOCABULARY_FILES), args.revision, commits)
        config.check_weights(base)
        copied = _files(base, _COPIED)
        if has_tokenizer(adapter):
            copied = copied - _files(base, TOKENIZER_FILES) | _files(adapter, TOKENIZER_FILES)
        for file in copied:
            if file.name != ADAPTER_CONFIG and not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)
        if not Path(args.ckpt_path).expanduser().exists():
            _point_at_hub_code(folder / "config.json", args.ckpt_path)
        if isinstance(config, TransformerConfig):
            _merge_transformer(config, base, adapter, folder)
        else:
            _merge_masked_lm(base, adapter, folder)
    print(f"Wrote {args.output}. Serve it with: acdir serve --ckpt_path {args.output}")
    return 0


def _files(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _point_at_hub_code(path: Path, hub_id: str) -> None:
    """A hub model's code is never downloaded, so tell transformers where it stays."""
    config = read_json(path)
    if isinstance(classes := config.get("auto_map"), dict):
        config["auto_map"] = {key: name if "--" in name else f"{hub_id}--{name}" for key, name in classes.items()}
        path.write_text(json.dumps(config, indent=2) + "\n")


def _merge_transformer(config: TransformerConfig, base: Path, adapter: Path, folder: Path) -> None:
    """Every tensor keeps its dtype and its shard."""
    from safetensors.torch import load_file, save_file

    from acdir_server.networks.lora import merge_adapter
    from acdir_server.networks.transformer_store import with_rows

    shards = {file.name: load_file(file) for file in weight_files(base)}  # Private mappings: the files never change.
    rows = table_rows(config, adapter)
    if (vocab_size := max(rows.values())) > config.embedding_size:
        for shard in shards.values():
            shard |= {name: with_rows(shard[name], vocab_size) for name in rows if name in shard}
        stored = read_json(folder / "config.json")
        stored |= {key: vocab_size for key in ("vocab_size", "embedding_size") if key in stored}
        (folder / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
    merge_adapter({name: tensor for shard in shards.values() for name, tensor in shard.items()}, adapter, rows)
    for name, shard in shards.items():
        save_file(shard, folder / name, metadata={"format": "pt"})
    if (base / INDEX_FILE).exists():
        shutil.copyfile(base / INDEX_FILE, folder / INDEX_FILE)


def _merge_masked_lm(base: Path, adapter: Path, folder: Path) -> None:
    import torch

    from acdir_server.networks.lora import merge_into_model
    from acdir_server.networks.masked_lm_store import load_masked_lm, save_masked_lm

    save_masked_lm(merge_into_model(load_masked_lm(base, torch.device("cpu"), "auto"), adapter), folder)
