"""The operations of a pass as Triton kernels, which can be captured in a CUDA graph."""

import math
from typing import Any

import torch
import triton
from torch import Tensor, nn

from ..card import PAGE_SIZE
from ..forward_batch import TILE_ROWS, AttentionLayout, ForwardBatch
from ..kv_cache import KVCache
from ..layers.attention import HeadNorm
from ..layers.experts import Experts
from ..layers.integer import IntegerLinear, IntegerMatrix
from ..layers.invariant import InvariantLinear
from ..layers.linear import LinearMethod, Scaled
from ..layers.lora import LoraLinear
from . import fused_experts, fused_integer, triton_narrowing
from .fused_sampling import FusedSampling
from .launch import pipeline_stages, row_launch
from .plain import PlainKernels
from .triton_attention import attend_kernel, rotate_and_store_kernel
from .triton_linear import InvariantLayer
from .triton_norm import add_norm_kernel, quantize_kernel, swiglu_kernel


class _NarrowingLinear(InvariantLinear):
    """Sends the matmuls that are slow in cuBLAS to a Triton kernel with identical results."""

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        if triton_narrowing.suits(inputs, layer):
            return triton_narrowing.multiply(inputs, layer.weight)
        return super().multiply(inputs, layer)


class FusedKernels(FusedSampling, PlainKernels):
    name = "triton"
    capturable = True
    linear_method: LinearMethod = _NarrowingLinear()

    def prepare_critic(self, critic: nn.Module) -> None:
        """Switch the critic to batch-invariant TF32 matmuls. Its 16-bit inputs are no more precise than TF32."""
        for layer in critic.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = InvariantLayer

    def linear(self, inputs: Any, layer: nn.Linear) -> Tensor:
        if isinstance(self.linear_method, IntegerLinear):
            return fused_integer.multiply(inputs, IntegerMatrix.of(layer), layer.bias)
        return super().linear(inputs, layer)

    def head(self, features: Tensor, layer: nn.Linear) -> Tensor:
        method = _NarrowingLinear() if isinstance(layer, LoraLinear) else InvariantLinear()
        return method.apply(features, layer)

    def as_input(self, rows: Tensor) -> Any:
        if not self.linear_method.fp8_inputs:
            return super().as_input(rows)
        out = Scaled.empty(rows, rows.shape[1])
        quantize_kernel[(len(rows),)](rows, *out, **row_launch(rows.shape[1]))
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Any]:
        if self.linear_method.fp8_inputs:
            scaled = Scaled.empty(residual, residual.shape[1])
            return _add_norm(residual, update, weight, epsilon, *scaled), scaled
        out = torch.empty_like(residual)
        return _add_norm(residual, update, weight, epsilon, out, None), self.as_input(out)

    def final_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = torch.empty_like(residual)
        _add_norm(residual, update, weight, epsilon, out, None)
        return out

    def swiglu(self, gate_up: Tensor) -> Any:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        if self.linear_method.fp8_inputs:
            scaled = Scaled.empty(gate_up, width)
            swiglu_kernel[rows, 1](gate_up, *scaled, QUANTIZE=True, **row_launch(width))
            return scaled
        out = gate_up.new_empty(rows, width)
        swiglu_kernel[rows, triton.cdiv(width, 2048)](gate_up, out, None, WIDTH=width, BLOCK=2048, QUANTIZE=False)
        return self.as_input(out)

    def rotate_and_store(
        self, qkv: Tensor, table: Tensor, batch: ForwardBatch, slots: KVCache, layer: int, norm: HeadNorm | None = None
    ) -> Tensor:
        key_heads, slots_per_head, head_size = slots.keys.shape
        heads = qkv.shape[1] // head_size - 2 * key_heads
        queries = qkv.new_empty(len(qkv), heads * head_size)
        at_once = math.gcd(key_heads, 16)
        # With grouped heads, keys and values get programs of their own.
        rotate_and_store_kernel[len(qkv), (heads + key_heads * (heads > key_heads)) // at_once](
            *(qkv, table, batch.positions, batch.slots, queries, slots.keys, slots.values),
            *(slots.scratch, slots.shift(layer), slots_per_head, *(norm or (None, 0.0))),
            HEADS=heads,
            KEY_HEADS=key_heads,
            HEAD_SIZE=head_size,
            ROTARY_SIZE=table.shape[1],
            HEADS_AT_ONCE=at_once,
        )
        return queries

    def attend(self, queries: Tensor, layout: AttentionLayout, slots: KVCache, layer: int) -> Tensor:
        key_heads, slots_per_head, head_size = slots.keys.shape
        heads, out = queries.shape[1] // head_size, torch.empty_like(queries)
        # For 16-bit types, the fastest overall on an H200, from
        # Triton splits the stages between the page table's loads and the keys', so five keep three buffers of keys.
        launch = {"KEYS_AT_ONCE": 64, "num_warps": 4, "num_stages": 2 * pipeline_stages(queries.device, 3) - 1}
        if queries.element_size() == 4:
            launch = {"KEYS_AT_ONCE": 32, "num_stages": 1}
        # A program for each tile, if blocks have 32 rows or more. Block-causal ones may have 4.
        programs = max(triton.cdiv(len(queries), 32), len(layout.spans))
        if layout.key_limits is not None:
            programs = max(programs, min(triton.cdiv(len(queries), 4), 64))
        attend_kernel[programs, heads](
            *(queries, slots.keys, slots.values, out, layout.tiles, layout.page_table),
            *(slots.scratch, slots.shift(layer), slots_per_head, math.log2(math.e) / math.sqrt(head_size)),
            layout.key_limits,
            HEADS=heads,
            KEY_HEADS=key_heads,
            HEAD_SIZE=head_size,
            TILE_ROWS=TILE_ROWS,
            PAGE_SIZE=PAGE_SIZE,
            **launch,
        )
        return out

    def add_experts(self, normed: Tensor, experts: Experts, shared: Tensor) -> Tensor:
        routing = fused_experts.route(normed, experts)
        return fused_experts.combine(self.run_experts(normed, experts, routing), routing, shared)

    def run_experts(self, rows: Tensor, experts: Experts, routing: fused_experts.Routing) -> Tensor:
        if not isinstance(self.linear_method, IntegerLinear):
            return fused_experts.run_experts(rows, experts, routing)
        gate_up = fused_integer.multiply_experts(rows, IntegerMatrix.of(experts, "gate_up"), routing)
        return fused_integer.multiply_experts(self.swiglu(gate_up), IntegerMatrix.of(experts, "down"), routing)


def _add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, out: Tensor, scales: Tensor | None
) -> Tensor:
    new_residual = residual if update is None else torch.empty_like(residual)
    add_norm_kernel[(len(residual),)](
        *(residual, update, weight, new_residual, out, scales, epsilon),
        ADD=update is not None,
        QUANTIZE=scales is not None,
        **row_launch(residual.shape[1]),
    )
    return new_residual
