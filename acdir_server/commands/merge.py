"""`acdir merge`: a checkpoint with a LoRA adapter folded into its weights."""

import argparse
import json
import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acdir_server.errors import UsageError
from acdir_server.networks.loader.actor_config import read_actor_config
from acdir_server.networks.loader.checkpoint import (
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
from acdir_server.networks.lora.adapter_files import ADAPTER_CONFIG, NEEDS_FLOAT32, find_adapter, has_tokenizer
from acdir_server.networks.lora.vocabulary import table_rows
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.training.files import new_folder

if TYPE_CHECKING:
    from acdir_server.networks.lora.merge import LoadedAdapter

log = logging.getLogger(__name__)

# Copy a local checkpoint's code and licence too, so that other tools load the result like the base model.
_COPIED = (*TEXT_FILES, *VOCABULARY_FILES, "*.py", "LICENSE*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, text in (("ckpt", "The base model"), ("adapter", "The adapter, or a trainer's output")):
        flags = (f"--{name}_path", f"--{name}-path")
        parser.add_argument(*flags, required=True, metavar="PATH", help=f"{text}: a folder or hub id.")
    parser.add_argument("--revision", help="The branch, tag or commit of a base model on the hub.")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="Of the merged weights. Default: the base's, unless rounding to it would spoil the adapter.",
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="A new folder for the checkpoint.")


def run(args: argparse.Namespace) -> int:
    commits: Commits = {}
    config = read_actor_config(locate(args.ckpt_path, "checkpoint", TEXT_FILES, args.revision, commits))
    if isinstance(config, TransformerConfig) and not config.merges_adapters:
        raise UsageError(
            f"{config.family}'s encoder and decoder share their weights but not their adapters, so none can be merged. "
            "Serve it with `acdir serve --adapter_path`."
        )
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
            _merge_transformer(config, base, adapter, folder, args.dtype)
        else:
            _merge_masked_lm(base, adapter, folder, args.dtype)
        flag = " --actor_forward_dtype float32" if read_json(folder / "config.json").get(NEEDS_FLOAT32) else ""
    print(f"Wrote {args.output}. Serve it with: acdir serve --ckpt_path {args.output}{flag}")
    return 0


def _files(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _point_at_hub_code(path: Path, hub_id: str) -> None:
    """Point `auto_map` at the hub repository, because a hub model's code is never downloaded."""
    config = read_json(path)
    if isinstance(classes := config.get("auto_map"), dict):
        config["auto_map"] = {key: name if "--" in name else f"{hub_id}--{name}" for key, name in classes.items()}
        path.write_text(json.dumps(config, indent=2) + "\n")


def _merge_transformer(config: TransformerConfig, base: Path, adapter: Path, folder: Path, dtype: str | None) -> None:
    """Merge the adapter, writing each tensor to its original shard."""
    import torch
    from safetensors.torch import load_file, save_file

    from acdir_server.networks.loader.transformer_store import with_rows
    from acdir_server.networks.lora.merge import AdapterOnWeights

    shards = {file.name: load_file(file) for file in weight_files(base)}  # Copy-on-write: the files never change.
    rows, stored = table_rows(config, adapter), read_json(folder / "config.json")
    changes: dict[str, Any] = {}
    if (vocab_size := max(rows.values())) > config.embedding_size:
        for shard in shards.values():
            shard |= {name: with_rows(shard[name], vocab_size) for name in rows if name in shard}
        changes |= {key: vocab_size for key in ("vocab_size", "embedding_size") if key in stored}
    if dtype:
        for shard in shards.values():  # A router's bias is float32 in a model of any dtype.
            cast = [name for name in shard if not name.endswith(config.tensor_names.router_bias)]
            shard |= {name: shard[name].to(getattr(torch, dtype)) for name in cast}
        changes |= {key: dtype for key in ("dtype", "torch_dtype") if key in stored}
    weights = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    changes |= _merge_checked(AdapterOnWeights(weights, adapter, rows), dtype)
    if changes:
        (folder / "config.json").write_text(json.dumps(stored | changes, indent=2) + "\n")
    for name, shard in shards.items():
        save_file(shard, folder / name, metadata={"format": "pt"})
    if (base / INDEX_FILE).exists():
        index = read_json(base / INDEX_FILE) | {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())}
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")


def _merge_masked_lm(base: Path, adapter: Path, folder: Path, dtype: str | None) -> None:
    import torch

    from acdir_server.networks.loader.masked_lm_store import load_masked_lm, save_masked_lm
    from acdir_server.networks.lora.merge import LoadedAdapter

    model = load_masked_lm(base, torch.device("cpu"), getattr(torch, dtype) if dtype else "auto")
    model.config.update(_merge_checked(LoadedAdapter(model, adapter), dtype))
    save_masked_lm(model, folder)


def _merge_checked(adapter: "LoadedAdapter", dtype: str | None) -> dict[str, bool]:
    """Merge the adapter and return keys for config.json. Refuse if the default dtype's rounding error is too large."""
    import torch

    from acdir_server.networks.lora.merge import MAX_ROUNDING_ERROR

    if (error := adapter.rounding_error()) > MAX_ROUNDING_ERROR:
        problem = f"Rounding to 16 bits changes the adapter's update by {error:.0%}"
        if not dtype:
            raise UsageError(
                f"{problem}. Serve it unmerged, with `acdir serve --adapter_path`, or merge with --dtype float32. "
                "To accept the loss, give --dtype bfloat16."
            )
        log.warning("%s.", problem)
    needs_float32 = dtype == "float32" and adapter.rounding_error(dtype=torch.bfloat16) > MAX_ROUNDING_ERROR
    adapter.merge()
    return {NEEDS_FLOAT32: True} if needs_float32 else {}
