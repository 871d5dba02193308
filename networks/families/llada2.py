"""LLaDA2.0 and 2.1: routed experts under block-causal attention. Only their names tell the two apart."""

from typing import Any

from ..config_file import ConfigFile
from ..tensor_names import TensorNames
from ..transformer_config import ExpertsConfig, TransformerConfig

_FIXED: dict[str, Any] = {
    "score_function": "sigmoid",
    **dict.fromkeys(("moe_router_enable_expert_bias", "norm_topk_prob", "use_rmsnorm"), True),
    **dict.fromkeys(("use_bias", "norm_head", "norm_softmax", "using_split_qkv_in_self_attention"), False),
}


class LLaDA2Config(TransformerConfig):
    family = "LLaDA2"
    architectures = ("LLaDA2MoeModelLM",)
    model_type = "llada2_moe"
    end_tokens = ("<|role_end|>",)
    tensor_names = TensorNames(
        embedding="model.word_embeddings",
        qkv=("attention.query_key_value",),
        qk_norms=("attention.query_layernorm", "attention.key_layernorm"),
        attention_out="attention.dense",
    )

    @classmethod
    def fields_from(cls, file: ConfigFile) -> dict[str, Any]:
        file.require(_FIXED)
        sizes = file.llama_sizes()
        experts = ExpertsConfig(
            count=file.size("num_experts"),
            per_token=file.size("num_experts_per_tok", least=2),
            width=file.size("moe_intermediate_size"),
            shared_width=file.size("num_shared_experts") * file.size("moe_intermediate_size"),
            groups=file.size("n_group"),
            groups_per_token=file.size("topk_group"),
            scale=file.number("routed_scaling_factor", 1.0),
            dense_layers=file.size("first_k_dense_replace", 0, least=0),
        )
        group_size, rest = divmod(experts.count, experts.groups)
        reachable = experts.groups_per_token * group_size
        if rest or group_size < 2 or not experts.per_token <= reachable <= experts.count:
            raise file.damaged("num_experts, n_group, topk_group and num_experts_per_tok do not fit together")
        return sizes | {
            "rotary_dim": int(sizes["head_dim"] * file.number("partial_rotary_factor", 0.5)),
            "qkv_bias": bool(file.get("use_qkv_bias")),
            "qk_norm": bool(file.get("use_qk_norm", True)),
            "experts": experts,
        }

    def decoding(self) -> dict[str, Any]:
        schedule = {"block_length": 32, "block_steps": 32, "unmask_policy": "threshold", "confidence_threshold": 0.95}
        return {
            "block_causal": True,
            "fast_modes": ("full_window",),
            "edits": True,
            "confidence": "truncated",
            "steps_per_block": True,
            "defaults": schedule,
            "version_defaults": {"2.0": {}, "2.1": {"confidence_threshold": 0.7, "edit_threshold": 0.5}},
        }
