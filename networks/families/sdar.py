"""SDAR and TraDo: Qwen3 under block-causal attention."""

from dataclasses import dataclass
from typing import Any

from ..config_file import ConfigFile
from ..transformer_config import TransformerConfig
from .dream import QWEN_SPLIT


@dataclass(frozen=True)
class SDARConfig(TransformerConfig):
    family = "SDAR"
    architectures = ("SDARForCausalLM",)
    model_type = "sdar"
    end_tokens = ("<|im_end|>", "<|endoftext|>")
    bpe_split = QWEN_SPLIT

    block_length: int = 4  # That of its training. Only some configs name it.

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        file.require({"attention_bias": False})
        return file.llama_sizes() | {"qk_norm": True, "block_length": file.size("block_size", cls.block_length)}

    def decoding(self) -> dict[str, Any]:
        return {
            "block_causal": True,
            "fast_modes": ("full_window",),
            "confidence": "tempered",
            "defaults": {"block_length": self.block_length, "block_steps": self.block_length},
        }
