"""Writes a drafter or a whole checkpoint. The config that marks the folder as usable is written last."""

import json
import logging
import math
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save, save_file

from acdir_server.engine.loading.budget import GIB
from acdir_server.errors import UsageError
from acdir_server.networks.critic.store import write_whole
from acdir_server.networks.families.converted import ConvertedConfig
from acdir_server.networks.layers.lora import LoraUpdate
from acdir_server.networks.loader.checkpoint import INDEX_FILE, TOKENIZER_FILES, read_json, weight_files
from acdir_server.networks.lora.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from acdir_server.networks.lora.drafter_files import DRAFTER_CONFIG, lora_names
from acdir_server.networks.tensor_names import StoredTensor
from acdir_server.text.prompts import PROMPT_SETTINGS
from acdir_server.training.actor.diffusion import CanvasObjective
from acdir_server.training.actor.plan import Plan

log = logging.getLogger(__name__)

Adapter = list[tuple[StoredTensor, LoraUpdate]]
_COPIED = (*TOKENIZER_FILES, "*.model", "LICENSE*", INDEX_FILE)


def check_disk(plan: Plan, base: Path, output: Path) -> None:
    """Raise if the disk has no room for the result and two checkpoints of the LoRA with its optimiser."""
    layers = range(plan.family.n_layers)
    matrices = [each for at in layers for each in plan.family.layer_tensors(at) if each.parameter.endswith(".weight")]
    needed = 28 * plan.lora_rank * sum(sum(each.shape) for each in matrices)
    needed += 0 if plan.drafts else sum(file.stat().st_size for file in weight_files(base))
    written = sum(file.stat().st_size for file in output.rglob("*.safetensors"))
    if needed > (free := shutil.disk_usage(output).free + written):
        raise UsageError(
            f"The result needs {needed / GIB:.2f} GiB, and the disk of {output} has {free / GIB:.2f}. Make room, or "
            "give another --output."
        )


def write_drafter(plan: Plan, adapter: Adapter, record: dict[str, Any], output: Path) -> None:
    _write_json(output / "training.json", record)
    _write_json(output / DRAFTER_CONFIG, {"mask_token_id": plan.mask, "block_size": plan.objective.block_length})
    _write_adapter(plan, adapter, output)


def write_actor(plan: Plan, adapter: Adapter, record: dict[str, Any], base: Path, output: Path) -> None:
    """Write the base checkpoint with the adapter merged in, and with the decoding defaults that it was trained for."""
    config, family = plan.config, plan.family
    _write_json(output / "training.json", record)
    for pattern in _COPIED:
        for file in filter(Path.is_file, config.actor_folder.glob(pattern)):
            shutil.copyfile(file, output / file.name)
    if config.given_template:
        write_whole(output / "chat_template.jinja", config.given_template.encode())
    if config.drafter:
        (folder := output / config.drafter.folder.name).mkdir(exist_ok=True)
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            shutil.copyfile(config.drafter.folder / name, folder / name)
    if not plan.converts:
        _write_adapter(plan, adapter, output / "adapter")
    _merge(adapter, base, output)
    _write_json(output / "generation_config.json", _generation_config(plan))
    stored = ConvertedConfig.json_from(family, plan.mask) if plan.converts else read_json(base / "config.json")
    _write_json(output / "config.json", stored)


def _generation_config(plan: Plan) -> dict[str, Any]:
    config, objective = plan.config, plan.objective
    stored = read_json(path) if (path := config.actor_folder / "generation_config.json").exists() else {}
    # A version's defaults follow from the base checkpoint's name, which the new folder does not have.
    by_version = {name for each in config.card.version_defaults.values() for name in each}
    defaults = {name: value for name, value in config.defaults().items() if name in by_version}
    defaults |= {} if plan.converts else stored.get("acdir", {})
    defaults |= config.options.model_dump(mode="json", include=config.options.model_fields_set & PROMPT_SETTINGS)
    defaults |= {"block_length": objective.block_length}
    if isinstance(objective, CanvasObjective):  # A block-causal reply needs no canvas.
        defaults["gen_length"] = objective.gen_length
        if plan.converts or defaults.get("max_gen_length", math.inf) < objective.gen_length:
            defaults["max_gen_length"] = objective.gen_length
    return stored | {"acdir": defaults}


def _merge(adapter: Adapter, base: Path, output: Path) -> None:
    """Write each shard with its updates added, and warn if the weights' type rounds much of them away."""
    updates, lost, whole = {stored.name: update for stored, update in adapter}, 0.0, 0.0
    for file in weight_files(base):
        shard = load_file(file)
        for name in shard.keys() & updates.keys():
            change = updates[name].up @ updates[name].down
            exact = shard[name].to(change) + change
            rounded = exact.to(shard[name].dtype)
            lost, whole = lost + float((rounded - exact).square().sum()), whole + float(change.square().sum())
            shard[name] = rounded.cpu()
        save_file(shard, output / file.name, metadata={"format": "pt"})
        shutil.copymode(output / "training.json", output / file.name)  # safetensors writes owner-only files.
    if whole and (error := math.sqrt(lost / whole)) > 0.25:
        log.warning("The update is so small that rounding to 16 bits changes it by %.0f%%. Train longer.", 100 * error)


def _write_adapter(plan: Plan, adapter: Adapter, folder: Path) -> None:
    """Write the adapter in PEFT's format."""
    folder.mkdir(exist_ok=True)
    tensors = {
        name: matrix.contiguous().to("cpu", copy=True)
        for stored, update in adapter
        for name, matrix in zip(lora_names(stored), (update.down, update.up), strict=True)
    }
    write_whole(folder / ADAPTER_WEIGHTS, save(tensors, {"format": "pt"}))
    targets = sorted(stored.name.removesuffix(".weight") for stored, _ in adapter)
    config = {"peft_type": "LORA", "base_model_name_or_path": plan.config.options.ckpt_path, "target_modules": targets}
    _write_json(folder / ADAPTER_CONFIG, config | {"r": plan.lora_rank, "lora_alpha": plan.lora_rank})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, f"{json.dumps(content, indent=2)}\n".encode())
