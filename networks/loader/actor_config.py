"""Detects the kind of actor from a checkpoint's config.json."""

from pathlib import Path

from ..families import read_family_config
from ..lora.adapter_files import ADAPTER_CONFIG
from ..transformer_config import TransformerConfig
from .checkpoint import CheckpointError
from .masked_lm_config import MaskedLMConfig

ActorConfig = TransformerConfig | MaskedLMConfig


def read_actor_config(folder: Path) -> ActorConfig:
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists():
        raise CheckpointError(f"{folder} is an adapter. Give it as --adapter_path, and its base model as --ckpt_path.")
    return read_family_config(folder) or MaskedLMConfig.read(folder)
