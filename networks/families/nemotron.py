"""Nemotron-Labs-Diffusion: Ministral 3, which also fills a block of masks after a causal context."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..config_file import ConfigFile
from ..tensor_names import TensorNames
from ..transformer_config import TransformerConfig

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class NemotronConfig(TransformerConfig):
    family = "Nemotron"
    architectures = ("NemotronLabsDiffusionModel",)
    model_type = "nemotron_labs_diffusion"
    tensor_names = TensorNames("encoder.embed_tokens", "encoder.norm", "diffusion_head", "encoder.layers.{}")
    default_context = 16384  # The longest sequence in training.
    own_drafter = "linear_spec_lora"

    block_length: int = 32
    original_context: int = 16384
    yarn_factor: float = 1.0
    yarn_turns: tuple[float, float] = (32.0, 1.0)  # `beta_fast` and `beta_slow`
    yarn_gain: float = 1.0  # Of queries and of keys.
    query_growth: float = 0.0  # `llama_4_scaling_beta`

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        rope = file.get("rope_parameters")
        if not isinstance(rope, dict):
            raise file.damaged("rope_parameters must be an object")
        file.values = file.values | {key: value for key, value in rope.items() if value is not None}
        file.require({"attention_bias": False, "mlp_bias": False, "sliding_window": None})
        file.require({"rope_type": "yarn", "truncate": True})
        file.values |= {"rope_type": "default"}
        factor = file.number("factor")
        return file.llama_sizes() | {
            "block_length": file.size("block_size", cls.block_length),
            "original_context": file.size("original_max_position_embeddings"),
            "yarn_factor": factor,
            "yarn_turns": tuple(map(file.number, ("beta_fast", "beta_slow"), cls.yarn_turns)),
            "yarn_gain": file.number("attention_factor", _yarn_gain(file, factor)),
            "query_growth": file.number("llama_4_scaling_beta") if file.get("llama_4_scaling_beta") else 0.0,
        }

    def decoding(self) -> dict[str, Any]:
        return {
            "algorithms": ("self_speculation", "autoregressive", "diffusion"),
            "block_causal": True,
            "seeded_blocks": True,
            "logit_shift": 1,
            "fast_modes": ("full_window",),
            "defaults": {"algorithm": "self_speculation", "block_length": self.block_length},
        }

    def scale_frequencies(self, frequencies: "Tensor") -> "Tensor":
        """YaRN slows the rotations that turn rarely within the original context, and blends those in between."""
        fast, slow = (
            self.rotary_size * math.log(self.original_context / (2 * math.pi * turns)) / (2 * math.log(self.rope_theta))
            for turns in self.yarn_turns
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), self.rotary_size - 1)
        slowed = ((frequencies.new_tensor(range(len(frequencies))) - low) / (high - low or 0.001)).clamp(0, 1)
        return frequencies * (1 - slowed + slowed / self.yarn_factor)

    def query_scale(self, position: int) -> float:
        """The keys' gain is applied to the queries too, which gives the same scores."""
        return self.yarn_gain**2 * (1 + self.query_growth * math.log1p(position // self.original_context))


def _yarn_gain(file: ConfigFile, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if file.get("mscale") and file.get("mscale_all_dim"):
        return gain(file.number("mscale")) / gain(file.number("mscale_all_dim"))
    return gain(1)
