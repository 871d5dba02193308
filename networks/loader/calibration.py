"""Runs random tokens through a model's blocks as they load, for weight formats that round by typical inputs.

A trained model's activations keep to a few directions whatever the text, so no data is needed. Tokenizers number
frequent tokens first, so ids are drawn by Zipf's law.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from ..kernels.plain import ATTENTION_BACKENDS, PlainKernels
from ..layers.block import Block
from ..layers.rotary import rotary_table
from ..models.transformer import Transformer

_SEQUENCES, _LENGTH = 8, 128
_FLAT_IDS = 300  # The first ids are bytes and special tokens, which are not the most frequent.


class _Recording(PlainKernels):
    def __init__(self) -> None:
        self.inputs: dict[nn.Module, Tensor] = {}

    def linear(self, inputs: Any, layer: nn.Linear) -> Tensor:
        self.inputs[layer] = inputs.flatten(0, 1)
        return super().linear(inputs, layer)


class Calibration:
    def __init__(self, model: Transformer) -> None:
        device = model.wte.weight.device
        self._residual = model.embed(_random_ids(model).to(device)).detach()
        self._table, self._is_causal = rotary_table(model.config, _LENGTH, device), model.card.block_causal

    @staticmethod
    def suits(model: Transformer) -> bool:
        """Return whether the model runs its blocks in the default way."""
        return type(model).forward is Transformer.forward

    @torch.no_grad()
    def run(self, block: Block) -> dict[nn.Module, Tensor]:
        """Run the next block, before its weights are converted. Return the inputs of each of its linear layers."""
        kernels = _Recording()
        _, qkv = block.begin(self._residual, None, kernels)
        queries, *others = (each.transpose(1, 2) for each in block.heads(qkv, self._table))
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], dim=1) for each in others)
        with sdpa_kernel(ATTENTION_BACKENDS):
            mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=self._is_causal)
        residual, update = block.end(self._residual, mixed.transpose(1, 2).flatten(2), kernels)
        self._residual = residual + update
        return kernels.inputs


def _random_ids(model: Transformer) -> Tensor:
    """Return [sequences, length]. If the model has masks, each sequence's second half has a larger share of them."""
    generator, card = torch.Generator().manual_seed(0), model.card
    ranks, masking = torch.rand(2, _SEQUENCES, _LENGTH, generator=generator, device="cpu")
    ids = (_FLAT_IDS * (ranks * math.log1p(card.vocab_size / _FLAT_IDS)).expm1()).long().clamp(max=card.vocab_size - 1)
    if card.mask_id is not None:
        is_masked = masking < torch.linspace(0, 1, _SEQUENCES)[:, None]
        ids[:, _LENGTH // 2 :].masked_fill_(is_masked[:, _LENGTH // 2 :], card.mask_id)
    return ids
