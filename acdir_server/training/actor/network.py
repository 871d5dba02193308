"""A transformer's passes for training: differentiable, on right-padded rows, and in few kernels.

The serving passes cannot do this, since they write keys into a cache in place and run fused kernels without gradients.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from acdir_server.networks.kernels.plain import ATTENTION_BACKENDS, PlainKernels
from acdir_server.networks.layers.rotary import query_scales, rotary_table
from acdir_server.networks.models.transformer import Transformer
from acdir_server.training.actor.lora import Updates

Context = list[tuple[Tensor, Tensor]]  # Each layer's keys and values, [rows, key heads, length, head size].
# Takes a layer's number, its queries, [rows, length, heads, head size], and its keys and values as in `Context`.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Network:
    """The weights of `model` stay frozen. A pass is adapted by the `Updates` that it is given."""

    def __init__(self, model: Transformer, longest: int) -> None:
        self.model, self.config = model.requires_grad_(False), model.config
        self.device, self.dtype = model.ln_f.device, model.ln_f.dtype
        self._group = self.config.n_heads // self.config.n_kv_heads
        cosines, sines = rotary_table(self.config, longest, self.device).chunk(2, dim=-1)
        self._rotations = torch.cat((cosines, cosines, -sines, sines), dim=-1).to(self.dtype)
        self._query_scales = query_scales(self.config, longest, self.device)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device without waiting for the device's earlier work."""
        if self.device.type != "cuda":
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def logits(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.model.head.weight)

    def bidirectional(self, ids: Tensor, lengths: Tensor, updates: Updates) -> Tensor:
        """Return the features of rows whose tokens all see each other."""
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        bias = self.bias((positions < lengths[:, None])[:, None])
        return self.features(ids, positions, lambda _, q, k, v: self.attend(q, k, v, bias), updates)

    def causal(self, ids: Tensor, updates: Updates, block_length: int = 1) -> tuple[Tensor, Context]:
        """Return the features and keys of rows in which a token sees its own block and the earlier ones."""
        positions, context = torch.arange(ids.shape[1], device=self.device)[None], []
        blocks = positions // block_length
        bias = self.bias(blocks[:, None] <= blocks[..., None]) if block_length > 1 else None

        def attend(_: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            context.append((keys, values))
            if bias is not None:
                return self.attend(queries, keys, values, bias)
            return functional.scaled_dot_product_attention(
                queries.transpose(1, 2), keys, values, is_causal=True, enable_gqa=self._group > 1
            ).transpose(1, 2)

        return self.features(ids, positions, attend, updates), context

    def blocks(self, ids: Tensor, starts: Tensor, context: Context, updates: Updates) -> Tensor:
        """Return the features of [rows, blocks, block length] ids. A block sees itself and the context before it."""
        rows, count, length = ids.shape
        owners = torch.arange(count * length, device=self.device) // length
        is_earlier = torch.arange(context[0][0].shape[2], device=self.device) < starts[:, owners, None]
        bias = self.bias(torch.cat((is_earlier, (owners[:, None] == owners).expand(rows, -1, -1)), dim=-1))

        def attend(layer: int, queries: Tensor, *own: Tensor) -> Tensor:
            keys, values = (torch.cat(pair, dim=2) for pair in zip(context[layer], own, strict=True))
            return self.attend(queries, keys, values, bias)

        positions = starts[..., None] + torch.arange(length, device=self.device)
        return self.features(ids.flatten(1), positions.flatten(1), attend, updates).unflatten(1, (count, length))

    def bias(self, seen: Tensor) -> Tensor:
        """Return the bias for `attend`, given which keys each query sees: [rows or 1, queries or 1, keys]."""
        bias = torch.zeros(seen.shape, dtype=self.dtype, device=self.device).masked_fill_(~seen, -torch.inf)
        if seen.shape[1] > 1:
            bias = bias[:, :, None].expand(-1, -1, self._group, -1).flatten(1, 2)
        return bias[:, None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        """Attend with the query heads of each key head as extra rows, which the fused kernel for masks needs."""
        folded = queries.unflatten(2, (-1, self._group)).transpose(1, 2).flatten(2, 3)
        mixed = functional.scaled_dot_product_attention(folded, keys, values, attn_mask=bias)
        return mixed.unflatten(2, (-1, self._group)).transpose(1, 2)

    def features(self, ids: Tensor, positions: Tensor, attend: Attend, updates: Updates) -> Tensor:
        """Run all layers and the final norm on [rows, length] ids. `positions` may have one row for all."""
        config, kernels = self.config, PlainKernels()
        cosines, sines = self._rotations[positions][:, :, None].chunk(2, dim=-1)
        scales = None if self._query_scales is None else self._query_scales[positions][..., None]
        residual = self.model.wte(ids.flatten())
        with sdpa_kernel(ATTENTION_BACKENDS):
            for layer, block in enumerate(self.model.blocks):
                qkv = _linear(self._norm(residual, block.attn_norm), block.qkv, updates)
                queries, keys, values = qkv.view(*ids.shape, -1, config.head_size).split(
                    (config.n_heads, config.n_kv_heads, config.n_kv_heads), dim=2
                )
                if block.qk_norm is not None:
                    queries, keys = self._norm(queries, block.qk_norm[0]), self._norm(keys, block.qk_norm[1])
                queries, keys = _rotate(queries, cosines, sines), _rotate(keys, cosines, sines)
                if scales is not None:
                    queries = (queries * scales).to(self.dtype)
                mixed = attend(layer, queries, keys.transpose(1, 2), values.transpose(1, 2))
                residual = residual + _linear(mixed.reshape(len(residual), -1), block.attn_out, updates)
                normed = self._norm(residual, block.ff_norm)
                gate, up = _linear(normed, block.gate_up, updates).chunk(2, dim=-1)
                update = _linear(functional.silu(gate) * up, block.ff_out, updates)
                residual = residual + (kernels.add_experts(normed, block.experts, update) if block.experts else update)
        return self._norm(residual, self.model.ln_f).view(*ids.shape, -1)

    def _norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(rows, weight.shape, weight, self.config.rms_norm_eps)


def _linear(rows: Tensor, layer: nn.Linear, updates: Updates) -> Tensor:
    outputs = functional.linear(rows, layer.weight, layer.bias)
    if layer not in updates:
        return outputs
    down, up = updates[layer]
    return outputs.addmm_(rows @ down, up)


def _rotate(heads: Tensor, cosines: Tensor, signed_sines: Tensor) -> Tensor:
    size = cosines.shape[-1]
    if size < heads.shape[-1]:
        return torch.cat((_rotate(heads[..., :size], cosines, signed_sines), heads[..., size:]), dim=-1)
    partners = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(heads * cosines, partners, signed_sines)
