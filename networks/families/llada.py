"""LLaDA-8B and LLaDA-1.5: Llama's layers under bidirectional attention, with OLMo's names."""

from typing import Any

from ..config_file import ConfigFile
from ..tensor_names import TensorNames
from ..transformer_config import TransformerConfig

PREFIX = "model.transformer."

# The official code has switches for other architectures. Every released LLaDA sets them like this.
_FIXED: dict[str, Any] = {
    "model_type": "llada",
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "block_group_size": 1,
    **dict.fromkeys(("layer_norm_with_affine", "rope", "rope_full_precision"), True),
    **dict.fromkeys(("alibi", "weight_tying", "scale_logits", "input_emb_norm", "attention_layer_norm"), False),
    **dict.fromkeys(("include_bias", "include_qkv_bias", "bias_for_layer_norm"), False),
}
_SIZES = ("d_model", "n_layers", "n_heads", "mlp_hidden_size", "max_sequence_length")
_NUMBERS = ("rope_theta", "rms_norm_eps")
_IDS = ("mask_token_id", "eos_token_id")


class LLaDAConfig(TransformerConfig):
    family = "LLaDA"
    architectures = ("LLaDAModelLM",)
    model_type = "llada"
    end_tokens = ("<|eot_id|>",)
    runs_on_lmdeploy = True
    tensor_names = TensorNames(
        embedding=f"{PREFIX}wte",
        final_norm=f"{PREFIX}ln_f",
        head=f"{PREFIX}ff_out",
        layer=PREFIX + "blocks.{}",
        attention_norm="attn_norm",
        qkv=("q_proj", "k_proj", "v_proj"),
        attention_out="attn_out",
        mlp_norm="ff_norm",
        mlp="{}",
        mlp_parts=("ff_proj", "up_proj", "ff_out"),
    )

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        file.require({**_FIXED, "n_kv_heads": file.get("n_heads")})
        if file.size("d_model") % file.size("n_heads"):
            raise file.damaged("n_heads must divide d_model")
        return {
            "embedding_size": file.size("embedding_size", file.get("vocab_size")),
            **{key: file.size(key) for key in _SIZES},
            **{key: file.number(key, getattr(cls, key)) for key in _NUMBERS},
            **{key: file.get(key) for key in _IDS},
        }

    def as_json(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in (*_SIZES, *_NUMBERS, *_IDS, "embedding_size", "n_kv_heads")}
        derived = {"vocab_size": self.embedding_size, "pad_token_id": self.eos_token_id}
        return {"architectures": list(self.architectures), **own, **derived, **_FIXED}
