"""The LoRA that is trained, on every dense matrix of the layers."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from acdir_server.networks.layers.lora import LoraUpdate
from acdir_server.networks.models.transformer import Transformer
from acdir_server.networks.tensor_names import StoredTensor, stored_tensors

Updates = dict[nn.Module, tuple[Tensor, Tensor]]  # For each linear layer: A and B, both transposed.


class Lora(nn.Module):
    """Fused projections share their A. Matrices of one shape are stacked, so that a step casts few tensors."""

    def __init__(self, model: Transformer, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        by_shape: dict[torch.Size, list[nn.Module]] = defaultdict(list)
        for block in model.blocks:
            for layer in (block.qkv, block.attn_out, block.gate_up, block.ff_out):
                by_shape[layer.weight.shape].append(layer)
        self._groups = list(by_shape.values())
        self.downs, self.ups = nn.ParameterList(), nn.ParameterList()
        for (outputs, inputs), layers in by_shape.items():
            bound = inputs**-0.5
            self.downs.append(torch.empty(len(layers), inputs, rank).uniform_(-bound, bound, generator=generator))
            self.ups.append(torch.zeros(len(layers), rank, outputs))
        self.to(model.ln_f.device)

    def updates(self, dtype: torch.dtype) -> Updates:
        return {
            layer: (down, up)
            for layers, downs, ups in zip(self._groups, self.downs, self.ups, strict=True)
            for layer, down, up in zip(layers, downs.to(dtype).unbind(), ups.to(dtype).unbind(), strict=True)
        }

    def by_stored_tensor(self, model: Transformer) -> Iterator[tuple[StoredTensor, LoraUpdate]]:
        """Yield each adapted matrix of the checkpoint with its own update."""
        updates = self.updates(torch.float32)
        by_name = {f"{name}.weight": updates[layer] for name, layer in model.named_modules() if layer in updates}
        for stored in stored_tensors(model.config):
            if stored.parameter in by_name:
                down, up = (each.detach().T for each in by_name[stored.parameter])
                yield stored, LoraUpdate(down, up[stored.part])
