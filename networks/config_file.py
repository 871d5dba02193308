"""A checkpoint's config.json, read with errors that name the key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .loader.checkpoint import CheckpointError, read_json


class ConfigFile:
    """A key whose value is null counts as absent."""

    def __init__(self, folder: Path, name: str = "config.json") -> None:
        self.folder, self.path = folder, folder / name
        self.values = {key: value for key, value in read_json(self.path).items() if value is not None}

    @property
    def architectures(self) -> list[str]:
        named = self.get("architectures", [])
        return [str(name) for name in (named if isinstance(named, list) else [named])]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise self.damaged(f"{key} must be a whole number of at least {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not value > 0:
            raise self.damaged(f"{key} must be a positive number")
        return value

    def require(self, supported: Mapping[str, Any]) -> None:
        """Raise if a key is set to anything but its supported value."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise CheckpointError(f"{self.path} sets {key} to {self.get(key)!r}. Only {value!r} is supported.")

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}. Correct it, or copy or download it again.")

    def llama_sizes(self) -> dict[str, Any]:
        """Return the fields of a `TransformerConfig`, from the keys that Llama, Qwen and their descendants use."""
        self.require({"hidden_act": "silu", "rope_scaling": None, "use_sliding_window": False})
        rope = self.get("rope_parameters")  # Where transformers 5 saves the rope settings.
        if isinstance(rope, dict):
            self.values = rope | self.values
        self.require({"rope_type": "default"})
        heads = self.size("num_attention_heads")
        eos = self.get("eos_token_id")
        eos, *other_ends = eos if isinstance(eos, list) and eos else [eos]
        return {
            "d_model": self.size("hidden_size"),
            "n_layers": self.size("num_hidden_layers"),
            "n_heads": heads,
            "key_value_heads": self.size("num_key_value_heads", heads),
            "head_dim": self.size("head_dim", self.size("hidden_size") // heads),
            "mlp_hidden_size": self.size("intermediate_size"),
            "embedding_size": self.size("vocab_size"),
            "mask_token_id": self.get("mask_token_id"),
            "eos_token_id": eos,
            "other_end_ids": tuple(other_ends),
            "max_sequence_length": self.size("max_position_embeddings"),
            "rope_theta": self.number("rope_theta"),
            "rms_norm_eps": self.number("rms_norm_eps", 1e-6),
            "tied_head": bool(self.get("tie_word_embeddings")),
        }
