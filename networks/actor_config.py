"""Telling from a checkpoint's config.json which kind of actor it holds."""

from pathlib import Path

from .adapter_files import ADAPTER_CONFIG
from .checkpoint import CheckpointError, read_json
from .llada_config import LLaDAConfig
from .masked_lm_config import MaskedLMConfig

ActorConfig = LLaDAConfig | MaskedLMConfig


def read_actor_config(folder: Path) -> ActorConfig:
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists():
        raise CheckpointError(f"{folder} is an adapter. Give it as --adapter_path, and its base model as --ckpt_path.")
    is_llada = read_json(folder / "config.json").get("model_type") == "llada"
    return LLaDAConfig.read(folder) if is_llada else MaskedLMConfig.read(folder)
