"""A model's plain forward pass over a rectangular batch."""

import torch
from acdir_server.networks.layers.rotary import rotary_table
from acdir_server.networks.models.padded import EagerStage


def padded_forward(model, ids, present=None, block_length=None):
    """Return features [batch, length, width] for `model.head`, and a critic's hidden states, of ids [batch, length].

    `present` is False at padding. `block_length` makes attention block-causal. No logit shift is applied.
    """
    length = ids.shape[1]
    mask = None if present is None else present[:, None, None, :]
    if block_length:
        blocks = torch.arange(length, device=ids.device) // block_length
        causal = blocks[None, :] <= blocks[:, None]
        mask = causal if mask is None else mask & causal
    return EagerStage(model, rotary_table(model.config, length, ids.device)).run(ids, mask)
