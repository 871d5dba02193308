"""A Llama or Qwen that `acdir train-actor` has made a diffusion model. Like Dream, it predicts the next position."""

from typing import Any

from ..config_file import ConfigFile
from ..transformer_config import TransformerConfig
from .llama import LlamaConfig


class ConvertedConfig(LlamaConfig):
    family = "Converted"
    architectures = ("ACDiRConvertedModel",)
    model_type = "acdir_converted"

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        return super().fields_from(file) | {key: bool(file.get(key)) for key in ("qkv_bias", "qk_norm")}

    @classmethod
    def json_from(cls, base: TransformerConfig, mask_id: int) -> dict[str, Any]:
        """Return the config.json of `base` once it is converted."""
        kept = {key: value for key, value in base.source.items() if key not in ("attention_bias", "auto_map")}
        names = {"architectures": list(cls.architectures), "model_type": cls.model_type}
        return kept | names | {"mask_token_id": mask_id, "qkv_bias": base.qkv_bias, "qk_norm": base.qk_norm}

    def decoding(self) -> dict[str, Any]:
        defaults = {"unmask_policy": "threshold", "confidence_threshold": 0.99}
        return {"logit_shift": 1, "schedule": "dream", "defaults": defaults}
