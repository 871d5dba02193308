"""Trials of a GPU's kernels before the weights load. What a card or its compiler lacks raises here."""

from dataclasses import replace

import torch
from torch import nn

from ..kernels.plain import PlainKernels
from ..transformer_config import TransformerConfig
from .placement import on_one_device
from .transformer_store import random_transformer

_TOKENS, _WIDTH = 16, 512


@torch.no_grad()
def try_linear(kernels: PlainKernels, device: torch.device, dtype: torch.dtype) -> None:
    layer = nn.Linear(_WIDTH, _WIDTH, bias=False, device=device, dtype=dtype)
    rows = layer.weight[:_TOKENS].flip(1)
    expected = layer(rows)
    kernels.prepare(layer)
    if not (kernels.linear(kernels.as_input(rows), layer) - expected).norm() < 0.2 * expected.norm():
        raise RuntimeError("a trial product is wrong")


@torch.no_grad()
def try_kernels(kernels: PlainKernels, config: TransformerConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Run a layer of each kind at the model's own widths, so that the real passes reuse what this compiles."""
    try_linear(kernels, device, dtype)
    model = random_transformer(replace(config.one_layer_of_each_kind(), embedding_size=_TOKENS), device, dtype)
    kernels.prepare(model.blocks)
    on_one_device(model, kernels, _TOKENS).allocate_cache(_TOKENS, 0)
    model.allocate_window_cache(_TOKENS, 0)
    batch = model.trial_batch(torch.arange(_TOKENS, device=device))
    if not model.finish(model.forward(batch), batch.layout, False).features.isfinite().all():
        raise RuntimeError("a trial pass gave NaN")
