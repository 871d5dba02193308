"""DiffusionGemma's network. Each token of a pass is either encoded or denoised, by the same weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..families.diffusion_gemma import LAYER_NORMS, DiffusionGemmaConfig
from ..forward_batch import AttentionLayout, ForwardBatch
from ..kernels.plain import PlainKernels
from ..layers.block import Block
from ..layers.experts import ExpertMatrices
from ..layers.fp8 import add_stored_scales
from ..layers.lora import LoraByMode
from .base import ModelOutput
from .pipeline_stage import PipelineStage
from .transformer import Transformer

_PLAIN = PlainKernels()  # For the matrices that are never quantised.


def _norm(rows: Tensor, weight: Tensor | None, epsilon: float, gain: float = 1.0) -> Tensor:
    """Return the RMS norm times `weight` and `gain`, computed in float32 and rounded once."""
    wide = functional.rms_norm(rows.float(), rows.shape[-1:], None if weight is None else weight.float(), epsilon)
    return (wide if gain == 1 else wide * gain).to(rows.dtype)


def _geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh") * up


def _adapted(layer: nn.Module, rows: Tensor, outputs: Tensor, denoising: Tensor) -> Tensor:
    adapter: LoraByMode | None = getattr(layer, "adapter", None)
    return outputs if adapter is None else adapter(rows, outputs, denoising)


def _linear(layer: nn.Linear, rows: Tensor, denoising: Tensor, kernels: PlainKernels) -> Tensor:
    return _adapted(layer, rows, kernels.linear(kernels.as_input(rows), layer), denoising)


class _Mlp(nn.Module):
    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__()
        self.gate_up = nn.Linear(config.d_model, 2 * config.mlp_hidden_size, bias=False)
        self.ff_out = nn.Linear(config.mlp_hidden_size, config.d_model, bias=False)

    def forward(self, rows: Tensor, denoising: Tensor, kernels: PlainKernels) -> Tensor:
        return _linear(self.ff_out, _geglu(_linear(self.gate_up, rows, denoising, kernels)), denoising, kernels)


class _Router(nn.Module):
    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__()
        assert config.experts
        self.per_token, self.epsilon = config.experts.per_token, config.rms_norm_eps
        self.weight = nn.Parameter(torch.randn(config.experts.count, config.d_model))
        self.scale = nn.Parameter(torch.ones(config.d_model))
        self.per_expert_scale = nn.Parameter(torch.ones(config.experts.count))

    def forward(self, residual: Tensor, denoising: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's experts and their float32 weights, both [rows, per_token]."""
        rows = _norm(residual.float(), self.scale, self.epsilon, len(self.scale) ** -0.5)
        best = _adapted(self, rows, functional.linear(rows, self.weight.float()), denoising).topk(self.per_token)
        return best.indices, best.values.softmax(-1) * self.per_expert_scale[best.indices]


class _SelfConditioning(nn.Module):
    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__()
        self.epsilon = config.rms_norm_eps
        self.norm = nn.Parameter(torch.ones(config.d_model))
        self.mlp = _Mlp(config)

    def forward(self, embedded: Tensor, expected: Tensor, denoising: Tensor) -> Tensor:
        """Return the first layer's input. An encoded token keeps its plain embedding."""
        signal = self.mlp(_norm(expected, self.norm, self.epsilon), denoising, _PLAIN)
        return torch.where(denoising[:, None], _norm(embedded + signal, None, self.epsilon), embedded)


class GemmaBlock(Block):
    """A dense MLP and routed experts side by side, with a norm before and after each part."""

    config: DiffusionGemmaConfig
    experts: Any

    def __init__(self, config: DiffusionGemmaConfig, layer: int) -> None:
        nn.Module.__init__(self)
        assert config.experts
        self.config, self.layer, self.epsilon, self.qk_norm = config, layer, config.rms_norm_eps, None
        for name in LAYER_NORMS:
            self.register_parameter(name, nn.Parameter(torch.ones(config.d_model)))
        self.qkv = nn.Linear(config.d_model, sum(config.projected_widths), bias=False)
        self.head_norms = nn.Parameter(torch.ones(2, config.head_size))  # The queries', then the keys'.
        self.attn_out = nn.Linear(config.qkv_widths[0], config.d_model, bias=False)
        self.mlp, self.router = _Mlp(config), _Router(config)
        self.experts = ExpertMatrices(config.experts, config.d_model)
        self.scalars = nn.Parameter(torch.ones(2, 1))  # For encoding, then for denoising.
        if config.stored_in_fp8:
            add_stored_scales(self)

    def project(self, residual: Tensor, denoising: Tensor, kernels: PlainKernels) -> Tensor:
        """Return the normed queries, keys and values, side by side."""
        size = self.config.head_size
        projected = _linear(self.qkv, self._normed(residual, "input_layernorm"), denoising, kernels)
        parts = [part.unflatten(1, (-1, size)) for part in projected.split(self.config.projected_widths, dim=1)]
        # Attention scores are not scaled here, so the queries' gain cancels the kernels' division.
        queries = _norm(parts[0], self.head_norms[0], self.epsilon, size**0.5)
        keys, values = _norm(parts[1], self.head_norms[1], self.epsilon), _norm(parts[-1], None, self.epsilon)
        return torch.cat((queries, keys, values), dim=1).flatten(1)

    def complete(self, residual: Tensor, mixed: Tensor, denoising: Tensor, kernels: PlainKernels) -> Tensor:
        """Return the layer's output, given the result of attention."""
        normed = self._normed
        residual = residual + normed(_linear(self.attn_out, mixed, denoising, kernels), "post_attention_layernorm")
        dense = self.mlp(normed(residual, "pre_feedforward_layernorm"), denoising, kernels)
        rows, (chosen, weights) = normed(residual, "pre_feedforward_layernorm_2"), self.router(residual, denoising)
        sparse = kernels.mix_experts(rows, self.experts, chosen, weights, _geglu)
        both = normed(dense, "post_feedforward_layernorm_1") + normed(sparse, "post_feedforward_layernorm_2")
        return (residual + normed(both, "post_feedforward_layernorm")) * self.scalars[denoising.long()]

    def _normed(self, rows: Tensor, name: str) -> Tensor:
        return _norm(rows, getattr(self, name), self.epsilon)


class DiffusionGemma(Transformer):
    """Denoising needs logits for every row, so `forward` runs all layers and `finish` only the final norm."""

    config: DiffusionGemmaConfig
    block_class = GemmaBlock

    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__(config)
        self.self_conditioning = _SelfConditioning(config)

    def forward(self, batch: ForwardBatch, stages: Sequence[PipelineStage] = ()) -> tuple[Tensor, ...]:
        assert batch.denoising is not None
        assert batch.conditioning is not None
        residual = middle = self.self_conditioning(self.embed(batch.ids), batch.conditioning, batch.denoising)
        for stage in stages or self.stages:
            with stage.running(batch) as inputs:
                residual = residual.to(stage.device)
                for block in stage.layers():
                    if block.layer == self.config.n_layers // 2:
                        middle = residual
                    own = inputs.windowed if block.config.sliding_window else inputs
                    (queries,) = stage.in_pieces(partial(_store, stage, block, own), residual, inputs.denoising)
                    mixed = stage.attend(block, queries, (own or inputs).layout)
                    (residual,) = stage.in_pieces(partial(_complete, stage, block), residual, mixed, inputs.denoising)
        return batch.ids, middle.to(batch.ids.device), residual.to(batch.ids.device)

    def finish(
        self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool, stages: Sequence[PipelineStage] = ()
    ) -> ModelOutput:
        ids, middle, residual = states
        features = _norm(residual, self.ln_f, self.config.rms_norm_eps)
        return ModelOutput(features, self.hidden(ids, middle, features) if with_hidden else None)

    def compute_logits(self, features: Tensor) -> Tensor:
        cap = self.config.logit_cap
        return (super().compute_logits(features).float() / cap).tanh_().mul_(cap)

    def embed(self, ids: Tensor) -> Tensor:
        return self._scaled(self.wte(ids))

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        """Return each row's mean embedding under these probabilities, which conditions the next denoising step."""
        return self._scaled(probabilities.to(self.wte.weight.dtype) @ self.wte.weight)

    def _scaled(self, embedded: Tensor) -> Tensor:
        # As in transformers, the factor is first rounded to the model's dtype.
        return embedded * torch.tensor(self.config.d_model**0.5, dtype=embedded.dtype, device="cpu").item()


def _store(
    stage: PipelineStage, block: Any, batch: Any, rows: slice, residual: Tensor, denoising: Tensor
) -> tuple[Tensor]:
    return (stage.store(block, block.project(residual, denoising, stage.kernels), batch.piece(rows)),)


def _complete(
    stage: PipelineStage, block: Any, rows: slice, residual: Tensor, mixed: Tensor, denoising: Tensor
) -> tuple[Tensor]:
    return (block.complete(residual, mixed, denoising, stage.kernels),)
