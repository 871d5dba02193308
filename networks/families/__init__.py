"""The model families: one file each, with a subclass of `TransformerConfig`. See docs/guides/plugins.md."""

import importlib
import pkgutil
from pathlib import Path

from ..config_file import ConfigFile
from ..loader.checkpoint import CheckpointError
from ..transformer_config import TransformerConfig


def all_families() -> list[type[TransformerConfig]]:
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, TransformerConfig) and value.__module__ == module.__name__
    ]


def family_list() -> str:
    """For messages."""
    return ", ".join(f"{family.family} ({', '.join(family.architectures)})" for family in all_families())


def read_family_config(folder: Path) -> TransformerConfig | None:
    """None if no family claims the checkpoint."""
    file, families = ConfigFile(folder), all_families()
    for family in families:
        if set(file.architectures) & set(family.architectures):
            return family.read(folder)
    for family in families:  # A trainer may have renamed the class; but other models borrow a `model_type` too.
        if file.get("model_type") == family.model_type:
            try:
                return family.read(folder)
            except CheckpointError as error:
                if not file.architectures:
                    raise
                raise CheckpointError(
                    f"{file.path} describes {', '.join(file.architectures)}, a family that ACDiR does not have. "
                    f"Give a checkpoint of one of these: {family_list()}."
                ) from error
    return None
