"""Ordinary autoregressive checkpoints: Llama and SmolLM2, Qwen2 and Qwen3."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ..config_file import ConfigFile
from ..loader.checkpoint import CheckpointError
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
        file.require({"attention_bias": False, "mlp_bias": False, "is_causal": True})
        parameters, scaling = file.get("rope_parameters", {}), file.get("rope_scaling", {})
        if not (isinstance(parameters, dict) and isinstance(scaling, dict)):
            raise file.damaged("rope_parameters and rope_scaling must be objects")
        rope = scaling or parameters
        kind, llama3_rope = rope.get("rope_type", rope.get("type", "default")), tuple[float, ...]()
        if kind not in ("default", "llama3"):
            raise CheckpointError(f"{file.path} scales positions by {kind!r}. Only 'llama3' is supported.")
        # The first Llamas' configs leave `rope_theta` to the code. As in transformers, the object's own value wins.
        file.values = {"rope_theta": 10000.0} | parameters | file.values | rope
        file.values |= {"rope_type": "default", "rope_scaling": None}
        if kind == "llama3":
            llama3_rope = tuple(map(file.number, _LLAMA3_ROPE))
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
        file.values = file.values | {"attention_bias": False}  # Qwen2's code ignores this key.
        return super().fields_from(file) | {"qkv_bias": True}


class Qwen3Config(LlamaConfig):
    family = "Qwen3"
    architectures = ("Qwen3ForCausalLM",)
    model_type = "qwen3"
    bpe_split = QWEN_SPLIT

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        return super().fields_from(file) | {"qk_norm": True}
