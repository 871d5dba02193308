"""The transformer of every family. Its config chooses the parts, and the caller what each token attends to."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.plain import PlainKernels
from ..layers.attention import Attention
from ..layers.block import Block
from ..tensor_names import StoredTensor, stored_tensors
from ..transformer_config import TransformerConfig


class Transformer(nn.Module):
    """A plain pass is `encode`, `finish` and `head`. The engine's passes run the blocks through a `PipelineStage`."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding.from_pretrained(torch.randn(config.embedding_size, config.d_model), freeze=False)
        self.blocks: Any = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.ln_f = nn.Parameter(torch.ones(config.d_model))
        self.head = nn.Linear(config.d_model, config.embedding_size, bias=False)
        self.tie_head()

    def tie_head(self) -> None:
        """If the config says so. `to_empty` undoes it."""
        if self.config.tied_head:
            self.head.weight = self.wte.weight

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

    def disk_tensors(self, stored: Iterable[StoredTensor] | None = None) -> dict[str, Tensor]:
        """Views of these weights, or of all, under their names in a checkpoint."""
        parameters = {name: parameter.detach() for name, parameter in self.named_parameters()}
        return {each.name: parameters[each.parameter][each.part] for each in stored or stored_tensors(self.config)}
