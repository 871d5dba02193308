"""The LLaDA transformer: Llama's layers under bidirectional attention, with the products that share an input fused."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .kernels.plain import PlainKernels
from .llada_config import PREFIX, LLaDAConfig


class Attention(Protocol):
    """How the tokens of a pass are laid out, and where their keys and values live."""

    def store(self, layer: int, qkv: Tensor) -> Tensor:
        """Rotate and keep the keys and values of [..., 3 * width], and return the rotated queries."""

    def attend(self, layer: int, queries: Tensor) -> Tensor: ...


class Block(nn.Module):
    def __init__(self, config: LLaDAConfig) -> None:
        super().__init__()
        width, inner = config.d_model, config.mlp_hidden_size
        self.epsilon = config.rms_norm_eps
        self.attn_norm = nn.Parameter(torch.ones(width))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.ff_norm = nn.Parameter(torch.ones(width))
        self.gate_up = nn.Linear(width, 2 * inner, bias=False)
        self.ff_out = nn.Linear(inner, width, bias=False)

    def begin(self, residual: Tensor, update: Tensor | None, kernels: PlainKernels) -> tuple[Tensor, Tensor]:
        """Add the previous block's update; return this block's input, and its queries, keys and values."""
        residual, normed = kernels.add_norm(residual, update, self.attn_norm, self.epsilon)
        return residual, kernels.linear(normed, self.qkv)

    def end(self, residual: Tensor, mixed: Tensor, kernels: PlainKernels) -> tuple[Tensor, Tensor]:
        """The residual after attention, and the MLP's update, which the next norm adds."""
        update = kernels.linear(kernels.as_input(mixed), self.attn_out)
        residual, normed = kernels.add_norm(residual, update, self.ff_norm, self.epsilon)
        return residual, kernels.linear(kernels.swiglu(kernels.linear(normed, self.gate_up)), self.ff_out)


class LLaDA(nn.Module):
    """A pass is `encode`, `finish` and `head`. Only `encode` must see every token."""

    def __init__(self, config: LLaDAConfig) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding.from_pretrained(torch.randn(config.embedding_size, config.d_model), freeze=False)
        self.blocks: Any = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.ln_f = nn.Parameter(torch.ones(config.d_model))
        self.head = nn.Linear(config.d_model, config.embedding_size, bias=False)

    def encode(self, ids: Tensor, attention: Attention, kernels: PlainKernels) -> tuple[Tensor, Tensor, Tensor]:
        """Everything up to the last block's keys and values: that block's input and queries, and the middle state."""
        residual, update = self.wte(ids), None
        for layer, block in enumerate(self.blocks):
            residual, qkv = block.begin(residual, update, kernels)
            queries = attention.store(layer, qkv)
            if layer == len(self.blocks) // 2:
                middle = residual
            if layer < len(self.blocks) - 1:
                residual, update = block.end(residual, attention.attend(layer, queries), kernels)
        return residual, queries, middle

    def finish(self, residual: Tensor, queries: Tensor, attention: Attention, kernels: PlainKernels) -> Tensor:
        """The features that `head` turns into logits."""
        mixed = attention.attend(len(self.blocks) - 1, queries)
        residual, update = self.blocks[-1].end(residual, mixed, kernels)
        return kernels.final_norm(residual, update, self.ln_f, self.config.rms_norm_eps)

    def hidden(self, ids: Tensor, middle: Tensor, features: Tensor) -> Tensor:
        """What a critic reads, [..., 3, width]."""
        return torch.stack((self.wte(ids), middle, features), dim=-2)

    def disk_tensors(self) -> dict[str, Tensor]:
        """Views of the weights, under their names in a checkpoint."""
        tensors: dict[str, Tensor] = {"wte": self.wte.weight, "ln_f": self.ln_f, "ff_out": self.head.weight}
        for layer, block in enumerate(self.blocks):
            own = {
                "attn_norm": block.attn_norm,
                **dict(zip(("q_proj", "k_proj", "v_proj"), block.qkv.weight.chunk(3), strict=True)),
                "attn_out": block.attn_out.weight,
                "ff_norm": block.ff_norm,
                **dict(zip(("ff_proj", "up_proj"), block.gate_up.weight.chunk(2), strict=True)),
                "ff_out": block.ff_out.weight,
            }
            tensors |= {f"blocks.{layer}.{name}": tensor for name, tensor in own.items()}
        return {f"{PREFIX}{name}.weight": tensor.detach() for name, tensor in tensors.items()}
