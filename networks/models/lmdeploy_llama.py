"""LLaDA on stock LMDeploy's Llama, as a `Model`. Importing this module imports LMDeploy.

The layers, norms, activations and linear modules are LMDeploy's. RoPE and attention are ours: LMDeploy rotates in the
model's dtype where LLaDA needs float32, its paged attention is causal, and its unpaged kernel addresses keys with 32
bits and launches a grid by the number of sequences, which a captured graph does not know.
"""

import threading
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from lmdeploy.pytorch.backends import selector
from lmdeploy.pytorch.backends.attention import PagedAttentionBuildSpec
from lmdeploy.pytorch.backends.default import DefaultOpsBackend
from lmdeploy.pytorch.models.llama import LlamaForCausalLM
from torch import Tensor, nn
from transformers import LlamaConfig

from ..forward_batch import AttentionLayout, ForwardBatch, single_sequence
from .base import ModelOutput
from .transformer import Transformer

_BUILDING = threading.Lock()
_BLOCK_NAMES = {
    "attn_norm": "input_layernorm.weight",
    "qkv.weight": "self_attn.qkv_proj.weight",
    "attn_out.weight": "self_attn.o_proj.weight",
    "ff_norm": "post_attention_layernorm.weight",
    "gate_up.weight": "mlp.gate_up_proj.weight",
    "ff_out.weight": "mlp.down_proj.weight",
}


class LMDeployActor:
    """Shares the weights, KV cache and rotary table of `base`, and so takes no extra memory."""

    def __init__(self, base: Transformer) -> None:
        self.base = base
        self.card = base.card
        self.capturable = base.capturable
        self.cache_bytes_per_token = base.cache_bytes_per_token
        self.activation_bytes_per_token = base.activation_bytes_per_token
        self.llama = _build(base)
        self._run_trial_pass()

    def allocate_cache(self, scratch_slots: int, cache_slots: int) -> None:
        self.base.allocate_cache(scratch_slots, cache_slots)

    def copy_cache(self, source: int, target: int, length: int) -> None:
        self.base.copy_cache(source, target, length)

    def forward(self, batch: ForwardBatch) -> tuple[Tensor, ...]:
        output = self.llama(batch.ids, batch.positions, [None] * self.card.layers, attn_metadata=batch)
        if isinstance(output, dict):
            return batch.ids, output["aux_hidden_states"], output["hidden_states"]
        return batch.ids, self.llama.get_input_embeddings()(batch.ids), output  # With one layer, middle is the input.

    def finish(self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool) -> ModelOutput:
        ids, inner, features = states
        if not with_hidden:
            return ModelOutput(features, None)
        layers = _inner_layers(self.base)
        by_layer = dict(zip(sorted(layers), inner.split(self.card.width, dim=-1), strict=True))
        middle, *extra = (by_layer[layer] for layer in layers)
        return ModelOutput(features, self.base.hidden(ids, middle, features, *extra))

    def embed(self, ids: Tensor) -> Tensor:
        return self.base.embed(ids)

    def compute_logits(self, features: Tensor) -> Tensor:
        return self.llama.get_logits(features)

    @torch.inference_mode()
    def _run_trial_pass(self, tokens: int = 17) -> None:
        """Fail early if a kernel cannot compile. 17 tokens compile the variant for lengths not divisible by 16."""
        self.allocate_cache(tokens, 0)
        self.compute_logits(self.forward(single_sequence(self.base.ln_f.new_zeros(tokens)))[-1]).cpu()


class _SelfAttention(nn.Module):
    """LMDeploy's projections around attention on our KV cache."""

    def __init__(self, stock: Any, base: Transformer, layer: int) -> None:
        super().__init__()
        self.qkv_proj, self.o_proj = stock.qkv_proj, stock.o_proj
        self.stages, self.layer = base.stages, layer

    def forward(self, hidden_states: Tensor, attn_metadata: ForwardBatch, **unused: Any) -> Tensor:
        stage, block = self.stages[0], self.stages[0].blocks[self.layer]
        queries = stage.store(block, self.qkv_proj(hidden_states), attn_metadata)
        return self.o_proj(stage.attend(block, queries, attn_metadata.layout))


class _NoRotaryTable(nn.Module):
    def forward(self, hidden_states: Tensor, positions: Tensor) -> tuple[list[None], list[None]]:
        return [None], [None]


def _inner_layers(model: Transformer) -> list[int]:
    """Return the layers whose inputs a pass keeps. LMDeploy concatenates these states in ascending order."""
    return [model.config.n_layers // 2, *model.extra_layers]


def _build(model: Transformer) -> Any:
    config = model.config
    llama_config = LlamaConfig(
        vocab_size=config.embedding_size,
        hidden_size=config.d_model,
        intermediate_size=config.mlp_hidden_size,
        num_hidden_layers=config.n_layers,
        num_attention_heads=config.n_heads,
        rms_norm_eps=config.rms_norm_eps,
        aux_hidden_state_layers=_inner_layers(model) if config.n_layers > 1 else [],
    )
    # LMDeploy's modules read their operators from a global, with no public way to set it for a CPU.
    with _BUILDING, mock.patch.object(selector, "_get_backend", return_value=_operators(triton=model.capturable)):
        llama = LlamaForCausalLM(llama_config, ctx_mgr=None, dtype=model.ln_f.dtype, device=torch.device("meta"))
    llama.model.rotary_emb = _NoRotaryTable()
    weights = {
        "model.embed_tokens.weight": model.wte.weight,
        "model.norm.weight": model.ln_f,
        "lm_head.weight": model.head.weight,
    }
    for index, (layer, block) in enumerate(zip(llama.model.layers, model.blocks, strict=True)):
        layer.self_attn = _SelfAttention(layer.self_attn, model, index)
        weights |= {f"model.layers.{index}.{_BLOCK_NAMES[name]}": tensor for name, tensor in block.named_parameters()}
    llama.requires_grad_(False).load_state_dict(weights, assign=True)  # Strict, which LMDeploy's own loader is not.
    return llama.eval()


def _operators(triton: bool) -> type:
    """Return LMDeploy's Triton or PyTorch operators, without the paged attention that we replace."""
    stock: Any = selector.get_backend("cuda") if triton else DefaultOpsBackend

    class Operators(stock):
        @classmethod
        def build_op(cls, spec: Any, **options: Any) -> Any:
            return None if isinstance(spec, PagedAttentionBuildSpec) else super().build_op(spec, **options)

    return Operators
