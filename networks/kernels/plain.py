"""The operations of a pass in plain PyTorch. They run anywhere, and define what the fused kernels must compute."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..actor import Layout, PackedBatch
from ..kv_cache import KVCache
from ..rotary import rotate
from .sampling import PlainSampling

# Not cuDNN: it builds a plan for each new length, which would stall a request.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PlainKernels(PlainSampling):
    name = "torch"
    capturable = False

    def prepare(self, blocks: nn.Module) -> None:
        """Bring the linear layers of `blocks` into the form that `linear` reads."""

    def as_input(self, rows: Tensor) -> Any:
        """`rows` in the form that `linear` reads, which `add_norm` and `swiglu` return too."""
        return rows

    def linear(self, inputs: Any, layer: nn.Linear) -> Tensor:
        return functional.linear(inputs, layer.weight)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Any]:
        """The new residual, and its RMS norm as an input for `linear`."""
        if update is not None:
            residual = residual + update
        wide = residual.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        return residual, normed.to(residual.dtype) * weight

    def final_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self.add_norm(residual, update, weight, epsilon)[1]

    def swiglu(self, gate_up: Tensor) -> Any:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, table: Tensor, batch: PackedBatch, slots: KVCache, layer: int) -> Tensor:
        """Write the keys and values of [tokens, 3 * width] to their slots, and return the queries, [tokens, width]."""
        heads, _, head_size = slots.keys.shape
        split = qkv.view(-1, 3 * heads, head_size)
        queries, keys = rotate(split[:, : 2 * heads], table[batch.positions]).chunk(2, dim=1)
        places = slots.places(batch.slots, layer)
        slots.keys.index_copy_(1, places, keys.transpose(0, 1))
        slots.values.index_copy_(1, places, split[:, 2 * heads :].transpose(0, 1))
        return queries.flatten(1)

    def attend(self, queries: Tensor, layout: Layout, slots: KVCache, layer: int) -> Tensor:
        """Bidirectional attention within each span. The spans follow one another and cover all rows."""
        heads, _, head_size = slots.keys.shape
        by_head = queries.view(1, -1, heads, head_size).transpose(1, 2)
        keys, values = slots.keys[None], slots.values[None]
        mixed = []
        with sdpa_kernel(ATTENTION_BACKENDS):
            for span in layout.spans:
                start = slots.place(span.first_slot, layer)
                key, value = keys.narrow(2, start, span.slots), values.narrow(2, start, span.slots)
                query = by_head.narrow(2, span.first_row, span.rows)
                seen = None
                if layout.key_limits is not None:
                    limits = layout.key_limits.narrow(0, span.first_row, span.rows)
                    seen = torch.arange(span.slots, device=limits.device) < limits[:, None]
                output = functional.scaled_dot_product_attention(query, key, value, attn_mask=seen)
                mixed.append(output[0].transpose(0, 1))
        return torch.cat(mixed).flatten(1)
