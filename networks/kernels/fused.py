"""The operations of a pass as Triton kernels, which a CUDA graph can hold."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from ..actor import TILE_ROWS, Layout, PackedBatch
from ..kv_cache import KVCache
from .fused_sampling import FusedSampling
from .plain import PlainKernels
from .triton_attention import attend_kernel, rotate_and_store_kernel
from .triton_norm import add_norm_kernel, swiglu_kernel

# For 16-bit types. On an H200 it is the best all-rounder from one block of queries to thousands.
_ATTENTION_LAUNCH = {"KEYS_AT_ONCE": 64, "num_warps": 4, "num_stages": 3}


def row_launch(width: int) -> dict[str, int]:
    """Launch options for a kernel that holds a whole row."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


class FusedKernels(FusedSampling, PlainKernels):
    name = "triton"
    capturable = True

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Any]:
        out = torch.empty_like(residual)
        return self._add_norm(residual, update, weight, epsilon, out, None), out

    def final_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return FusedKernels.add_norm(self, residual, update, weight, epsilon)[1]

    def swiglu(self, gate_up: Tensor) -> Any:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        swiglu_kernel[rows, triton.cdiv(width, 2048)](gate_up, out, None, WIDTH=width, BLOCK=2048, QUANTIZE=False)
        return out

    def rotate_and_store(self, qkv: Tensor, table: Tensor, batch: PackedBatch, slots: KVCache, layer: int) -> Tensor:
        heads, slots_per_head, head_size = slots.keys.shape
        queries = qkv.new_empty(len(qkv), heads * head_size)
        at_once = math.gcd(heads, 16)
        rotate_and_store_kernel[len(qkv), heads // at_once](
            *(qkv, table, batch.positions, batch.slots, queries, slots.keys, slots.values),
            *(slots.scratch, layer * slots.cache, slots_per_head),
            HEADS=heads,
            HEAD_SIZE=head_size,
            HEADS_AT_ONCE=at_once,
        )
        return queries

    def attend(self, queries: Tensor, layout: Layout, slots: KVCache, layer: int) -> Tensor:
        heads, slots_per_head, head_size = slots.keys.shape
        out = torch.empty_like(queries)
        launch = _ATTENTION_LAUNCH if queries.element_size() == 2 else {"KEYS_AT_ONCE": 32, "num_stages": 1}
        # Enough programs for a tile each, if the sequences have a block of 32 rows or more.
        attend_kernel[max(triton.cdiv(len(queries), 32), len(layout.spans)), heads](
            *(queries, slots.keys, slots.values, out, layout.tiles),
            *(slots.scratch, layer * slots.cache, slots_per_head, math.log2(math.e) / math.sqrt(head_size)),
            HEADS=heads,
            HEAD_SIZE=head_size,
            TILE_ROWS=TILE_ROWS,
            **launch,
        )
        return out

    @staticmethod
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
