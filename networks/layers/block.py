"""One layer of the transformer, with fused QKV and gate-up projections."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.plain import PlainKernels
from ..transformer_config import TransformerConfig
from .attention import HeadNorm, split_heads
from .experts import Experts


class Block(nn.Module):
    """Attention runs between `begin` and `end`. In an MoE layer, `gate_up` and `ff_out` are the shared expert."""

    def __init__(self, config: TransformerConfig, layer: int = 0) -> None:
        super().__init__()
        width, inner, experts = config.d_model, config.dense_width(layer), config.experts_in(layer)
        self.config, self.layer = config, layer
        self.epsilon = config.rms_norm_eps
        self.attn_norm = nn.Parameter(torch.ones(width))
        self.qkv = nn.Linear(width, sum(config.qkv_widths), bias=config.qkv_bias)
        self.qk_norm = nn.Parameter(torch.ones(2, config.head_size)) if config.qk_norm else None
        self.attn_out = nn.Linear(config.qkv_widths[0], width, bias=False)
        self.ff_norm = nn.Parameter(torch.ones(width))
        self.gate_up = nn.Linear(width, 2 * inner, bias=False)
        self.ff_out = nn.Linear(inner, width, bias=False)
        self.experts = Experts(experts, width) if experts else None

    @property
    def head_norm(self) -> HeadNorm | None:
        return None if self.qk_norm is None else HeadNorm(self.qk_norm, self.epsilon)

    def begin(
        self, residual: Tensor, update: Tensor | None, kernels: PlainKernels, modes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Add the previous block's update; return this block's input, and its queries, keys and values."""
        residual, normed = kernels.add_norm(residual, update, self.attn_norm, self.epsilon)
        return residual, kernels.adapted_linear(normed, self.qkv, modes)

    def heads(self, qkv: Tensor, table_rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`split_heads` for this block."""
        return split_heads(qkv, self.config.n_kv_heads, self.config.head_size, table_rows, self.head_norm)

    def end(
        self, residual: Tensor, mixed: Tensor, kernels: PlainKernels, modes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the residual after attention, and the MLP's update, which the next norm adds."""
        update = kernels.adapted_linear(kernels.as_input(mixed), self.attn_out, modes)
        if not self.experts:
            residual, normed = kernels.add_norm(residual, update, self.ff_norm, self.epsilon)
            return residual, self._mlp(normed, kernels, modes)
        residual, rows = kernels.add_norm_rows(residual, update, self.ff_norm, self.epsilon)
        return residual, kernels.add_experts(rows, self.experts, self._mlp(kernels.as_input(rows), kernels, modes))

    def _mlp(self, inputs: Any, kernels: PlainKernels, modes: Tensor | None) -> Tensor:
        return kernels.adapted_linear(kernels.swiglu_linear(inputs, self.gate_up, modes), self.ff_out, modes)
