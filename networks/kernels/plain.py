"""The operations of a pass in plain PyTorch. They run anywhere, and define what the fused kernels must compute."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..forward_batch import AttentionLayout, ForwardBatch
from ..kv_cache import KVCache
from ..layers.attention import HeadNorm, rms_norm, split_heads
from ..layers.experts import ExpertMatrices, Experts
from ..layers.linear import LinearMethod
from .sampling import PlainSampling

# Not cuDNN: it builds a plan for each new length, which would stall a request.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MASK_ELEMENTS = 2**24  # Per attention call, so that a long block-causal pass stays within the planned memory.
# On CUDA, SDPA's only fused kernel for masks finds a head with 32 bits. A view of a larger cache would read other keys.
_ADDRESSABLE_ELEMENTS = 2**31


class PlainKernels(PlainSampling):
    name = "torch"
    capturable = False
    linear_method = LinearMethod()

    def __init__(self, linear_method: LinearMethod | None = None) -> None:
        if linear_method:
            self.linear_method = linear_method
            self.name = f"{self.name} {linear_method.name}".strip()

    def prepare(self, blocks: nn.Module) -> None:
        """Convert the linear layers of `blocks` to the weight format that `linear` reads."""
        for layer in blocks.modules():
            if isinstance(layer, nn.Linear):
                self.linear_method.prepare(layer)
            elif isinstance(layer, ExpertMatrices):
                self.linear_method.prepare_experts(layer)

    def prepare_critic(self, critic: nn.Module) -> None:
        """Prepare a critic to run beside a 16-bit actor."""

    def as_input(self, rows: Tensor) -> Any:
        """Convert `rows` to the input format of `linear`. `add_norm` and `swiglu` return that format too."""
        return self.linear_method.as_input(rows)

    def linear(self, inputs: Any, layer: nn.Linear) -> Tensor:
        return self.linear_method.apply(inputs, layer)

    def head(self, features: Tensor, layer: nn.Linear) -> Tensor:
        """Apply the output head, which is never quantised."""
        return layer(features)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Any]:
        """Return the new residual, and its RMS norm as an input for `linear`."""
        if update is not None:
            residual = residual + update
        return residual, self.as_input(rms_norm(residual, weight, epsilon))

    def final_norm(self, residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rms_norm(residual + update, weight, epsilon)

    def swiglu(self, gate_up: Tensor) -> Any:
        return self.as_input(_swiglu(gate_up))

    def rotate_and_store(
        self, qkv: Tensor, table: Tensor, batch: ForwardBatch, slots: KVCache, layer: int, norm: HeadNorm | None = None
    ) -> Tensor:
        """Write the tokens' keys and values to their slots, and return the queries, [tokens, heads * head_size]."""
        key_heads, _, head_size = slots.keys.shape
        queries, keys, values = split_heads(qkv, key_heads, head_size, table[batch.positions], norm)
        places = slots.places(batch.slots, layer)
        slots.keys.index_copy_(1, places, keys.transpose(0, 1))
        slots.values.index_copy_(1, places, values.transpose(0, 1))
        return queries.flatten(1)

    def attend(self, queries: Tensor, layout: AttentionLayout, slots: KVCache, layer: int) -> Tensor:
        """Compute attention within each span. The spans are contiguous and cover all rows."""
        key_heads, _, head_size = slots.keys.shape
        # Fold the query heads of each KV head into extra rows, which every SDPA backend supports with a mask.
        group = queries.shape[1] // (key_heads * head_size)
        by_head = queries.view(-1, key_heads, group, head_size).transpose(0, 1).flatten(1, 2)[None]
        limits = None if layout.key_limits is None else layout.key_limits.repeat_interleave(group)[:, None]
        starts = None if layout.key_starts is None else layout.key_starts.repeat_interleave(group)[:, None]
        keys, values = slots.keys[None], slots.values[None]
        mixed = []
        with sdpa_kernel(ATTENTION_BACKENDS):
            for span, scattered in zip(layout.spans, layout.key_slots, strict=True):
                if scattered is None:
                    start = slots.place(span.pages[0], layer)
                    key, value = keys.narrow(2, start, span.keys), values.narrow(2, start, span.keys)
                    if limits is not None and keys.numel() >= _ADDRESSABLE_ELEMENTS:
                        key, value = (each.clone(memory_format=torch.contiguous_format) for each in (key, value))
                else:
                    places = slots.places(scattered, layer)
                    key, value = keys.index_select(2, places), values.index_select(2, places)
                at_once = span.rows if limits is None else max(_MASK_ELEMENTS // (span.keys * group), 1)
                for first in range(0, span.rows, at_once):
                    rows = ((span.first_row + first) * group, min(at_once, span.rows - first) * group)
                    query, seen = by_head.narrow(2, *rows), None
                    if limits is not None:
                        columns = torch.arange(span.keys, device=key.device)
                        seen = columns < limits.narrow(0, *rows)
                        if starts is not None:
                            seen &= columns >= starts.narrow(0, *rows)
                    output = functional.scaled_dot_product_attention(query, key, value, attn_mask=seen)
                    mixed.append(output[0].unflatten(1, (-1, group)).transpose(0, 1))
        return torch.cat(mixed).flatten(1)

    def route(self, rows: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        """Return each row's experts and their float32 weights, both [rows, per_token]."""
        config = experts.config
        scores = functional.linear(rows.float(), experts.router.float()).sigmoid()
        by_group = (scores + experts.bias).unflatten(1, (config.groups, -1))
        best_groups = by_group.topk(2).values.sum(-1).topk(config.groups_per_token).indices
        barred = torch.full_like(by_group[..., 0], -torch.inf).scatter(1, best_groups, 0.0)
        chosen = (by_group + barred[..., None]).flatten(1).topk(config.per_token).indices
        weights = scores.gather(1, chosen)
        return chosen, weights / (weights.sum(1, keepdim=True) + 1e-20) * config.scale

    def add_experts(self, normed: Tensor, experts: Experts, shared: Tensor) -> Tensor:
        """Return `shared`, the shared expert's output, plus the weighted outputs of each token's routed experts."""
        rows = normed.flatten(0, -2)
        return shared + self.mix_experts(rows, experts, *self.route(rows, experts), _swiglu).view_as(shared)

    def mix_experts(
        self,
        rows: Tensor,
        experts: ExpertMatrices,
        chosen: Tensor,
        weights: Tensor,
        activate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return the weighted sum of each row's `chosen` experts. `activate` takes gate and up, side by side."""
        order = chosen.flatten().argsort(stable=True)
        inputs = rows[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
        multiply = self.linear_method.multiply_expert
        outputs = [
            multiply(activate(multiply(own, experts, "gate_up", expert)), experts, "down", expert)
            for expert, own in enumerate(inputs)
            if len(own)
        ]
        by_token = torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(by_token.dtype)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up
