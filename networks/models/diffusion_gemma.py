"""DiffusionGemma's network. Each token of a pass is either encoded or denoised, by the same weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..families.diffusion_gemma import LAYER_NORMS, DiffusionGemmaConfig
from ..forward_batch import AttentionLayout, ForwardBatch
from ..kernels.plain import PlainKernels
from ..layers.attention import HeadNorm
from ..layers.block import Block
from ..layers.experts import ExpertMatrices
from ..layers.fp8 import add_stored_scales
from .base import ModelOutput
from .pipeline_stage import PipelineStage
from .transformer import Transformer

_PLAIN = PlainKernels()  # For the matrices that are never quantised.


class _Mlp(nn.Module):
    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__()
        self.gate_up = nn.Linear(config.d_model, 2 * config.mlp_hidden_size, bias=False)
        self.ff_out = nn.Linear(config.mlp_hidden_size, config.d_model, bias=False)

    def forward(self, inputs: Any, modes: Tensor, kernels: PlainKernels) -> Tensor:
        inner = kernels.geglu(kernels.adapted_linear(inputs, self.gate_up, modes))
        return kernels.adapted_linear(inner, self.ff_out, modes)


class _Router(nn.Module):
    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__()
        assert config.experts
        self.per_token, self.epsilon = config.experts.per_token, config.rms_norm_eps
        self.weight = nn.Parameter(torch.randn(config.experts.count, config.d_model))
        self.scale = nn.Parameter(torch.ones(config.d_model))
        self.per_expert_scale = nn.Parameter(torch.ones(config.experts.count))

    def forward(self, residual: Tensor, modes: Tensor, kernels: PlainKernels) -> Any:
        """Return the routing for `mix_experts`."""
        rows = kernels.wide_norm(residual, self.scale, self.epsilon, len(self.scale) ** -0.5)
        adapt = partial(kernels.add_lora, rows, layer=self, modes=modes)
        return kernels.route_by_softmax(rows, self.weight, self.per_expert_scale, self.per_token, adapt)


class _SelfConditioning(nn.Module):
    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__()
        self.epsilon = config.rms_norm_eps
        self.norm = nn.Parameter(torch.ones(config.d_model))
        self.mlp = _Mlp(config)

    def forward(self, embedded: Tensor, expected: Tensor, modes: Tensor, kernels: PlainKernels) -> Tensor:
        """Return the first layer's input. An encoded token keeps its plain embedding."""

        def unquantized(rows: Tensor, layer: nn.Linear) -> Tensor:
            return kernels.add_lora(rows, kernels.head(rows, layer), layer, modes)

        inner = _PLAIN.geglu(unquantized(kernels.wide_norm(expected, self.norm, self.epsilon), self.mlp.gate_up))
        conditioned = kernels.wide_norm(embedded + unquantized(inner, self.mlp.ff_out), None, self.epsilon)
        return torch.where((modes[:, None] & 1).bool(), conditioned, embedded)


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

    def project(self, residual: Tensor, modes: Tensor, kernels: PlainKernels) -> Tensor:
        """Return the normed queries, keys and values, side by side."""
        config, inputs = self.config, kernels.wide_norm_input(residual, self._gain("input_layernorm"), self.epsilon)
        projected, norm = kernels.adapted_linear(inputs, self.qkv, modes), HeadNorm(self.head_norms, self.epsilon)
        # Attention scores are not scaled here, so the queries' gain cancels the kernels' division.
        return kernels.norm_heads(projected, norm, config.n_heads, config.n_kv_heads, config.head_size**0.5)

    def complete(self, residual: Tensor, mixed: Tensor, modes: Tensor, kernels: PlainKernels) -> Tensor:
        """Return the layer's output, given the result of attention."""

        def normed(rows: Tensor, name: str, **further: Any) -> Tensor:
            return kernels.wide_norm(rows, self._gain(name), self.epsilon, **further)

        attended = kernels.adapted_linear(kernels.as_input(mixed), self.attn_out, modes)
        residual = normed(attended, "post_attention_layernorm", addend=residual)

        def dense_mlp() -> Tensor:
            inputs = kernels.wide_norm_input(residual, self._gain("pre_feedforward_layernorm"), self.epsilon)
            return normed(self.mlp(inputs, modes, kernels), "post_feedforward_layernorm_1")

        def before_experts() -> tuple[Tensor, Any]:
            return normed(residual, "pre_feedforward_layernorm_2"), self.router(residual, modes, kernels)

        dense, (rows, routing) = kernels.beside(dense_mlp, before_experts)
        sparse = kernels.mix_experts(rows, self.experts, routing, gelu=True)
        both = normed(sparse, "post_feedforward_layernorm_2", addend=dense)
        return normed(both, "post_feedforward_layernorm", addend=residual, by_mode=(self.scalars, modes))

    def _gain(self, norm: str) -> Tensor:
        return getattr(self, norm)


class DiffusionGemma(Transformer):
    """Denoising needs logits for every row, so `forward` runs all layers and `finish` only the final norm."""

    config: DiffusionGemmaConfig
    block_class = GemmaBlock

    def __init__(self, config: DiffusionGemmaConfig) -> None:
        super().__init__(config)
        self.self_conditioning = _SelfConditioning(config)

    def forward(self, batch: ForwardBatch, stages: Sequence[PipelineStage] = ()) -> tuple[Tensor, ...]:
        assert batch.modes is not None
        assert batch.conditioning is not None
        stages, embedded = stages or self.stages, self.embed(batch.ids)
        residual = middle = self.self_conditioning(embedded, batch.conditioning, batch.modes, stages[0].kernels)
        for stage in stages:
            with stage.running(batch) as inputs:
                residual = residual.to(stage.device)
                for block in stage.layers():
                    if block.layer == self.config.n_layers // 2:
                        middle = residual
                    own = inputs.windowed if block.config.sliding_window else inputs
                    (queries,) = stage.in_pieces(partial(_store, stage, block, own), residual, inputs.modes)
                    mixed = stage.attend(block, queries, (own or inputs).layout)
                    (residual,) = stage.in_pieces(partial(_complete, stage, block), residual, mixed, inputs.modes)
        return batch.ids, middle.to(batch.ids.device), residual.to(batch.ids.device)

    def finish(
        self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool, stages: Sequence[PipelineStage] = ()
    ) -> ModelOutput:
        ids, middle, residual = states
        features = (stages or self.stages)[0].kernels.wide_norm(residual, self.ln_f, self.config.rms_norm_eps)
        return ModelOutput(features, self.hidden(ids, middle, features) if with_hidden else None)

    def compute_logits(self, features: Tensor) -> Tensor:
        return self.kernels.cap_logits(super().compute_logits(features), self.config.logit_cap)

    def trial_batch(self, ids: Tensor) -> ForwardBatch:
        batch = super().trial_batch(ids)
        windowed = replace(batch, layout=replace(batch.layout, key_starts=torch.zeros_like(batch.ids)))
        return replace(batch, windowed=windowed, modes=torch.ones_like(batch.ids), conditioning=self.embed(ids))

    def embed(self, ids: Tensor) -> Tensor:
        return self._scaled(self.wte(ids))

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        """Return each row's mean embedding under these probabilities, which conditions the next denoising step."""
        # Each product has one canvas's rows, since cuBLAS would split the sums otherwise for another number.
        size, parts = self.config.canvas_length, []
        for rows in probabilities.to(self.wte.weight.dtype).split(size):
            whole = rows if len(rows) == size else functional.pad(rows, (0, 0, 0, size - len(rows)))
            parts.append((whole @ self.wte.weight)[: len(rows)])
        return self._scaled(torch.cat(parts))

    def _scaled(self, embedded: Tensor) -> Tensor:
        # As in transformers, the factor is first rounded to the model's dtype.
        return embedded * torch.tensor(self.config.d_model**0.5, dtype=embedded.dtype, device="cpu").item()


def _store(stage: PipelineStage, block: Any, batch: Any, rows: slice, residual: Tensor, modes: Tensor) -> tuple[Tensor]:
    return (stage.store(block, block.project(residual, modes, stage.kernels), batch.piece(rows)),)


def _complete(
    stage: PipelineStage, block: Any, rows: slice, residual: Tensor, mixed: Tensor, modes: Tensor
) -> tuple[Tensor]:
    return (block.complete(residual, mixed, modes, stage.kernels),)
