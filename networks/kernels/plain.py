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
from ..layers.lora_by_mode import LoraByMode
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

    def adapted_linear(self, inputs: Any, layer: nn.Linear, modes: Tensor | None) -> Tensor:
        return self.add_lora(inputs, self.linear(inputs, layer), layer, modes)

    def swiglu_linear(self, inputs: Any, gate_up: nn.Linear, modes: Tensor | None) -> Any:
        return self.swiglu(self.adapted_linear(inputs, gate_up, modes))

    def beside(self, first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
        """Return the results of two short, independent chains of operations, which a GPU may run side by side."""
        return first(), second()

    def add_lora(self, inputs: Any, outputs: Tensor, layer: nn.Module, modes: Tensor | None) -> Tensor:
        """Return the layer's `outputs` with the update of its `LoraByMode`, if it has one and the pass has `modes`."""
        if modes is None or (adapter := getattr(layer, "adapter", None)) is None:
            return outputs
        return self.lora(inputs, outputs, adapter, modes)

    def lora(self, inputs: Any, outputs: Tensor, adapter: LoraByMode, modes: Tensor) -> Tensor:
        """Return `outputs`, which may be changed in place, with each row's update."""
        return adapter(inputs, outputs, modes)

    def head(self, features: Tensor, layer: nn.Linear) -> Tensor:
        """Apply the output head, which is never quantised."""
        return layer(features)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Any]:
        """Return the new residual, and its RMS norm as an input for `linear`."""
        residual, normed = self.add_norm_rows(residual, update, weight, epsilon)
        return residual, self.as_input(normed)

    def add_norm_rows(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Return the new residual and its RMS norm."""
        if update is not None:
            residual = residual + update
        return residual, rms_norm(residual, weight, epsilon)

    def wide_norm(
        self,
        rows: Tensor,
        weight: Tensor | None,
        epsilon: float,
        gain: float = 1.0,
        addend: Tensor | None = None,
        by_mode: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Return the RMS norm times `weight` and `gain`, rounded once; plus `addend`; times a factor.

        `by_mode` has two factors, [2, 1], and `ForwardBatch.modes`, whose lowest bit chooses each row's.
        """
        wide = functional.rms_norm(rows.float(), rows.shape[-1:], None if weight is None else weight.float(), epsilon)
        normed = (wide if gain == 1 else wide * gain).to(rows.dtype)
        normed = normed if addend is None else addend + normed
        return normed if by_mode is None else normed * by_mode[0][by_mode[1].long() & 1]

    def wide_norm_input(self, rows: Tensor, weight: Tensor, epsilon: float) -> Any:
        """Return `wide_norm` as an input for `linear`."""
        return self.as_input(self.wide_norm(rows, weight, epsilon))

    def norm_heads(self, projected: Tensor, norm: HeadNorm, heads: int, key_heads: int, query_gain: float) -> Tensor:
        """Return queries, keys and values after `wide_norm`. Values have no weight, and may share the keys' columns."""
        by_head = projected.unflatten(1, (-1, norm.weights.shape[1]))
        queries = self.wide_norm(by_head[:, :heads], norm.weights[0], norm.epsilon, query_gain)
        keys = self.wide_norm(by_head[:, heads : heads + key_heads], norm.weights[1], norm.epsilon)
        return torch.cat((queries, keys, self.wide_norm(by_head[:, -key_heads:], None, norm.epsilon)), dim=1).flatten(1)

    def swiglu(self, gate_up: Tensor) -> Any:
        return self.as_input(_gated(gate_up, gelu=False))

    def geglu(self, gate_up: Tensor) -> Any:
        return self.as_input(_gated(gate_up, gelu=True))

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

    def route(self, rows: Tensor, experts: Experts) -> Any:
        """Return the routing for `mix_experts`. Here: each row's experts and float32 weights, [rows, per_token]."""
        config = experts.config
        scores = functional.linear(rows.float(), experts.router.float()).sigmoid()
        by_group = (scores + experts.bias).unflatten(1, (config.groups, -1))
        best_groups = by_group.topk(2).values.sum(-1).topk(config.groups_per_token).indices
        barred = torch.full_like(by_group[..., 0], -torch.inf).scatter(1, best_groups, 0.0)
        chosen = (by_group + barred[..., None]).flatten(1).topk(config.per_token).indices
        weights = scores.gather(1, chosen)
        return chosen, weights / (weights.sum(1, keepdim=True) + 1e-20) * config.scale

    def route_by_softmax(
        self, rows: Tensor, router: Tensor, scales: Tensor, per_token: int, adapt: Callable[[Tensor], Tensor]
    ) -> Any:
        """As `route`, weighing by the highest logits' softmax times each expert's scale. `adapt` edits the logits."""
        best = adapt(functional.linear(rows.float(), router.float())).topk(per_token)
        return best.indices, best.values.softmax(-1) * scales[best.indices]

    def add_experts(self, normed: Tensor, experts: Experts, shared: Tensor) -> Tensor:
        """Return `shared`, the shared expert's output, plus the weighted outputs of each token's routed experts."""
        rows = normed.flatten(0, -2)
        return shared + self.mix_experts(rows, experts, self.route(rows, experts)).view_as(shared)

    def mix_experts(self, rows: Tensor, experts: ExpertMatrices, routing: Any, gelu: bool = False) -> Tensor:
        """Return the weighted sum of each row's experts."""
        chosen, weights = routing
        order = chosen.flatten().argsort(stable=True)
        inputs = rows[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
        multiply = self.linear_method.multiply_expert
        outputs = [
            multiply(_gated(multiply(own, experts, "gate_up", expert), gelu), experts, "down", expert)
            for expert, own in enumerate(inputs)
            if len(own)
        ]
        by_token = torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(by_token.dtype)


def _gated(gate_up: Tensor, gelu: bool) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up
