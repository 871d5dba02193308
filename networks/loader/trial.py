"""Trials of a GPU's kernels before the weights load. What a card or its compiler lacks raises here."""

from dataclasses import replace

import torch
from torch import nn

from ..forward_batch import single_sequence
from ..kernels.plain import PlainKernels
from ..layers.linear import LinearMethod
from ..transformer_config import TransformerConfig
from .placement import on_one_device
from .transformer_store import random_transformer

_TOKENS = 16


@torch.no_grad()
def try_linear_method(method: LinearMethod, device: torch.device, dtype: torch.dtype) -> None:
    layer, rows = nn.Linear(64, 64, device=device, dtype=dtype), torch.ones(_TOKENS, 64, device=device, dtype=dtype)
    expected = layer(rows)
    method.prepare(layer)
    if not (method.multiply(method.as_input(rows), layer) - expected).norm() < 0.2 * expected.norm():
        raise RuntimeError("its result is wrong")


@torch.no_grad()
def try_kernels(kernels: PlainKernels, config: TransformerConfig, device: torch.device, dtype: torch.dtype) -> None:
    """One layer of the model's own widths, so that the real passes reuse what this compiles."""
    experts = config.experts and replace(config.experts, dense_layers=0)
    model = random_transformer(replace(config, n_layers=1, embedding_size=_TOKENS, experts=experts), device, dtype)
    kernels.prepare(model.blocks)
    on_one_device(model, kernels, _TOKENS).allocate_cache(_TOKENS, 0)
    batch = single_sequence(torch.arange(_TOKENS, device=device), block_length=int(config.card.block_causal))
    if not model.finish(model.forward(batch), batch.layout, False).features.isfinite().all():
        raise RuntimeError("a trial pass gave NaN")
