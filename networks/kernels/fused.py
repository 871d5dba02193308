"""The operations of a pass as Triton kernels, which can be captured in a CUDA graph."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor, nn

from ..forward_batch import AttentionLayout, ForwardBatch
from ..kv_cache import KVCache
from ..layers.attention import HeadNorm
from ..layers.experts import ExpertMatrices, Experts
from ..layers.invariant import InvariantLinear
from ..layers.linear import LinearMethod, Matrix, Scaled
from ..layers.lora import LoraLinear
from ..layers.lora_by_mode import LoraByMode
from . import fused_attention, fused_experts, fused_linear, fused_product, triton_lora
from .fused_sampling import FusedSampling
from .launch import overlapped, row_launch
from .plain import PlainKernels
from .triton_linear import InvariantLayer
from .triton_norm import add_norm_kernel, gated_kernel, norm_heads_kernel, quantize_kernel, wide_norm_kernel

_GATED_AT_ONCE = 2048


class FusedKernels(FusedSampling, PlainKernels):
    name = "triton"
    capturable = True
    linear_method: LinearMethod = InvariantLinear()

    def prepare_critic(self, critic: nn.Module) -> None:
        """Switch the critic to batch-invariant TF32 matmuls. Its 16-bit inputs are no more precise than TF32."""
        for layer in critic.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = InvariantLayer

    def linear(self, inputs: Any, layer: nn.Linear) -> Tensor:
        return _apply(self.linear_method, inputs, layer)

    def swiglu_linear(self, inputs: Any, gate_up: nn.Linear, modes: Tensor | None) -> Any:
        is_adapted = isinstance(gate_up, LoraLinear) or (modes is not None and hasattr(gate_up, "adapter"))
        gated = None if is_adapted else fused_linear.multiply_with_swiglu(self.linear_method, inputs, gate_up)
        return super().swiglu_linear(inputs, gate_up, modes) if gated is None else self.as_input(gated)

    def beside(self, first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
        """In a CUDA graph, `second` becomes a branch. Otherwise its launches would take longer than its work."""
        if not (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
            return super().beside(first, second)
        main, branch = torch.cuda.current_stream(), _branch_stream(torch.cuda.current_device())
        branch.wait_stream(main)
        with torch.cuda.stream(branch):
            second_result = second()
        first_result = first()
        main.wait_stream(branch)
        return first_result, second_result

    def lora(self, inputs: Any, outputs: Tensor, adapter: LoraByMode, modes: Tensor) -> Tensor:
        return (triton_lora.add_update if triton_lora.suits(adapter) else super().lora)(inputs, outputs, adapter, modes)

    def head(self, features: Tensor, layer: nn.Linear) -> Tensor:
        return _apply(InvariantLinear(), features, layer)

    def as_input(self, rows: Tensor) -> Any:
        if not self.linear_method.fp8_inputs:
            return super().as_input(rows)
        out = Scaled.empty(rows, rows.shape[1])
        quantize_kernel[(len(rows),)](rows, *out, **row_launch(rows.shape[1], rows.device))
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Any]:
        if not self.linear_method.fp8_inputs:
            return super().add_norm(residual, update, weight, epsilon)
        scaled = Scaled.empty(residual, residual.shape[1])
        return _add_norm(residual, update, weight, epsilon, *scaled), scaled

    def add_norm_rows(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(residual)
        return _add_norm(residual, update, weight, epsilon, out, None), out

    def wide_norm(
        self,
        rows: Tensor,
        weight: Tensor | None,
        epsilon: float,
        gain: float = 1.0,
        addend: Tensor | None = None,
        by_mode: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        out, launch = torch.empty_like(rows), row_launch(rows.shape[1], rows.device)
        wide_norm_kernel[(len(rows),)](
            rows, weight, addend, *(by_mode or (None, None)), out, None, epsilon, gain, **launch
        )
        return out

    def wide_norm_input(self, rows: Tensor, weight: Tensor, epsilon: float) -> Any:
        if not self.linear_method.fp8_inputs:
            return super().wide_norm_input(rows, weight, epsilon)
        out, launch = Scaled.empty(rows, rows.shape[1]), row_launch(rows.shape[1], rows.device)
        wide_norm_kernel[(len(rows),)](rows, weight, None, None, None, *out, epsilon, 1.0, **launch)
        return out

    def norm_heads(self, projected: Tensor, norm: HeadNorm, heads: int, key_heads: int, query_gain: float) -> Tensor:
        size, all_heads = norm.weights.shape[1], heads + 2 * key_heads
        out, at_once = projected.new_empty(len(projected), all_heads * size), math.gcd(all_heads, 8)
        norm_heads_kernel[len(out), all_heads // at_once](
            *(projected, norm.weights, out, norm.epsilon, query_gain),
            *(heads, key_heads, projected.shape[1] // size, size, at_once),
            **overlapped(out.device),
        )
        return out

    def swiglu(self, gate_up: Tensor) -> Any:
        return self._gated(gate_up, gelu=False)

    def geglu(self, gate_up: Tensor) -> Any:
        return self._gated(gate_up, gelu=True)

    def rotate_and_store(
        self, qkv: Tensor, table: Tensor, batch: ForwardBatch, slots: KVCache, layer: int, norm: HeadNorm | None = None
    ) -> Tensor:
        return fused_attention.rotate_and_store(qkv, table, batch, slots, layer, norm)

    def attend(self, queries: Tensor, layout: AttentionLayout, slots: KVCache, layer: int) -> Tensor:
        return fused_attention.attend(queries, layout, slots, layer)

    def route(self, rows: Tensor, experts: Experts) -> Any:
        return fused_experts.route(rows, experts)

    def route_by_softmax(
        self, rows: Tensor, router: Tensor, scales: Tensor, per_token: int, adapt: Callable[[Tensor], Tensor]
    ) -> Any:
        return fused_experts.route_by_softmax(rows, router, scales, per_token, adapt)

    def add_experts(self, normed: Tensor, experts: Experts, shared: Tensor) -> Tensor:
        routing = self.route(normed, experts)
        return fused_experts.combine(self._run_experts(normed, experts, routing, gelu=False), routing, shared)

    def mix_experts(self, rows: Tensor, experts: ExpertMatrices, routing: Any, gelu: bool = False) -> Tensor:
        return fused_experts.combine(self._run_experts(rows, experts, routing, gelu), routing, None)

    def _run_experts(self, rows: Tensor, experts: ExpertMatrices, routing: fused_experts.Routing, gelu: bool) -> Tensor:
        if Matrix.of(experts, "down").scales is None:
            return fused_experts.run_experts(rows, experts, routing, gelu)

        def multiply(inputs: Any, name: str) -> Tensor:
            scaled = inputs if isinstance(inputs, Scaled) else fused_product.to_integers(inputs)
            return fused_product.multiply_experts(scaled, Matrix.of(experts, name), routing, rows.dtype)

        return multiply(self._gated(multiply(self.as_input(rows), "gate_up"), gelu), "down")

    def _gated(self, gate_up: Tensor, gelu: bool) -> Any:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        if self.linear_method.fp8_inputs:
            scaled = Scaled.empty(gate_up, width)
            gated_kernel[rows, 1](gate_up, *scaled, GELU=gelu, **row_launch(width, gate_up.device))
            return scaled
        out = gate_up.new_empty(rows, width)
        gated_kernel[rows, triton.cdiv(width, _GATED_AT_ONCE)](
            gate_up, out, None, width, _GATED_AT_ONCE, gelu, **overlapped(out.device)
        )
        return self.as_input(out)


@cache
def _branch_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _apply(method: LinearMethod, inputs: Any, layer: nn.Linear) -> Tensor:
    multiply = partial(fused_linear.multiply, method)
    return layer.run(inputs, multiply) if isinstance(layer, LoraLinear) else multiply(inputs, layer)


def _add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, out: Tensor, scales: Tensor | None
) -> Tensor:
    new_residual = residual if update is None else torch.empty_like(residual)
    add_norm_kernel[(len(residual),)](
        *(residual, update, weight, new_residual, out, scales, epsilon),
        ADD=update is not None,
        QUANTIZE=scales is not None,
        **row_launch(residual.shape[1], residual.device),
    )
    return new_residual
