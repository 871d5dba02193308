"""Checks that a checkpoint holds new weights for the served model, without reading the weights."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import tokenizers

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import CheckpointError
from acdir_server.networks.loader.actor_config import ActorConfig, read_actor_config
from acdir_server.networks.loader.checkpoint import first_few, first_line
from acdir_server.networks.lora.adapter_files import ADAPTER_CONFIG
from acdir_server.networks.transformer_config import TransformerConfig

_RESTART = "Only weights can be updated: start a server for this checkpoint."
# The keys of a transformers config that tell how it was saved, not what the model computes.
_SAVING_KEYS = ("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version", "use_cache")


def check_same_model(config: EngineConfig, folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists():
        raise CheckpointError(f"{folder} is an adapter. Load it with load_lora_adapter.")
    new_config = read_actor_config(folder)
    served, new = _settings(config.actor_config), _settings(new_config)
    if changes := [
        f"{name} is {new.get(name)}, not {value}" for name, value in served.items() if new.get(name) != value
    ]:
        raise CheckpointError(f"{folder} holds another model: {first_few(changes)}. {_RESTART}")
    new_config.check_weights(folder)
    if not config.options.tokenizer_path and (folder / "tokenizer.json").exists():
        _check_same_tokens(config, folder / "tokenizer.json")


def _settings(config: ActorConfig) -> dict[str, Any]:
    if isinstance(config, TransformerConfig):
        return {"the family": config.family} | {
            each.name: getattr(config, each.name) for each in fields(config) if each.compare
        }
    own = {name: value for name, value in config.pretrained.to_dict().items() if name not in _SAVING_KEYS}
    return {"the family": config.card.architecture, **own}


def _check_same_tokens(config: EngineConfig, file: Path) -> None:
    """Trainers rewrite the file and add a padding token, so only the vocabulary is compared."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        vocabulary = tokenizers.Tokenizer.from_str(text).get_vocab(with_added_tokens=False)
    except Exception as error:  # The library raises plain `Exception`.
        raise CheckpointError(f"{file} is not readable ({first_line(error)}). Save it again.") from error
    if any(token and config.tokenizer.token_id(token) != number for token, number in vocabulary.items()):
        raise CheckpointError(f"{file} has another vocabulary than the served tokenizer. {_RESTART}")
