"""Dream, Dream-Coder and DiffuCoder: Qwen2 under bidirectional attention, which still predicts the next position."""

from typing import Any

from ..config_file import ConfigFile
from ..transformer_config import TransformerConfig

# Qwen2's tokenizers have it in their code, and in no data file but tokenizer.json.
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class DreamConfig(TransformerConfig):
    family = "Dream"
    architectures = ("DreamModel",)
    model_type = "Dream"
    end_tokens = ("<|im_end|>", "<|dlm_pad|>")  # DiffuCoder pads with the second.
    bpe_split = QWEN_SPLIT
    default_context = 2048  # What the authors call usable. The config has Qwen2.5's 131,072.

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        return file.llama_sizes() | {"qkv_bias": True}

    def decoding(self) -> dict[str, Any]:
        return {
            "logit_shift": 1,
            "schedule": "dream",
            "confidence": "truncated",
            "top_p_first": True,
            "eos_after_continuation": True,
            "raw_bos": "<|beginoftext|>",
            "defaults": {"unmask_policy": "entropy"},
        }
