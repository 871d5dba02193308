"""Ordinary autoregressive checkpoints: Llama and SmolLM2, Qwen2 and Qwen3."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ..config_file import ConfigFile
from ..transformer_config import TransformerConfig
from .dream import QWEN_SPLIT

if TYPE_CHECKING:
    from torch import Tensor

_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class LlamaConfig(TransformerConfig):
    family = "Llama"
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    model_type = "llama"
    claims_model_type = False  # Diffusion fine-tunes and classifiers keep it, under architectures of their own.
    default_context = 32768

    llama3_rope: tuple[float, ...] = ()  # The values of `_LLAMA3_ROPE`, from Llama 3.1 on.

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        file.require({"attention_bias": False, "mlp_bias": False})
        rope, llama3_rope = file.get("rope_scaling") or file.get("rope_parameters"), tuple[float, ...]()
        if isinstance(rope, dict) and rope.get("rope_type") == "llama3":
            file.values = file.values | rope | {"rope_type": "default", "rope_scaling": None}
            llama3_rope = tuple(map(file.number, _LLAMA3_ROPE))
        if not (isinstance(rope, dict) and "rope_theta" in rope):  # The first Llamas' configs leave it to the code.
            file.values = {"rope_theta": 10000.0} | file.values
        return file.llama_sizes() | {"llama3_rope": llama3_rope}

    def decoding(self) -> dict[str, Any]:
        return {
            "algorithms": ("autoregressive",),
            "block_causal": True,
            "logit_shift": 1,
            "fast_modes": ("full_window",),
            "defaults": {"algorithm": "autoregressive", "block_length": 1, "block_steps": 1},
        }

    def scale_frequencies(self, frequencies: "Tensor") -> "Tensor":
        """Llama 3.1 slows the rotations with long wavelengths by `factor`, and blends those in between."""
        if not self.llama3_rope:
            return frequencies
        factor, low, high, trained_context = self.llama3_rope
        unscaled_share = ((trained_context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        return frequencies * (unscaled_share + (1 - unscaled_share) / factor)


class Qwen2Config(LlamaConfig):
    family = "Qwen2"
    architectures = ("Qwen2ForCausalLM",)
    model_type = "qwen2"
    bpe_split = QWEN_SPLIT

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        return super().fields_from(file) | {"qkv_bias": True}


class Qwen3Config(LlamaConfig):
    family = "Qwen3"
    architectures = ("Qwen3ForCausalLM",)
    model_type = "qwen3"
    bpe_split = QWEN_SPLIT

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        return super().fields_from(file) | {"qk_norm": True}
