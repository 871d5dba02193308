"""Continues thousands of prompts in step. The engine's work for each request would leave a GPU idle at that size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from acdir_server.training.actor.examples import Examples, aligned
from acdir_server.training.actor.network import Context, Network

PREFILL_TOKENS = 2**15
_STEPS_BETWEEN_SYNCS = 16


@torch.no_grad()
def continued(
    network: Network,
    prompts: Examples,
    most_tokens: int,
    ends: Sequence[int],
    temperature: float = 0,
    generator: torch.Generator | None = None,
) -> Examples:
    """Return the prompts with the frozen model's replies, each up to and with its first end token."""
    ids, lengths = network.upload(prompts.padded(0)), network.upload(prompts.lengths)
    width, end_ids = ids.shape[1], network.upload(torch.tensor(ends, dtype=torch.long))
    features, cache = _prefill(network, ids, lengths, aligned(width + most_tokens))
    columns = torch.arange(cache[0][0].shape[2], device=network.device)
    bias = network.bias((columns < lengths[:, None])[:, None])
    replies, reply_lengths = ids.new_zeros(len(ids), most_tokens), torch.zeros_like(lengths)
    is_writing = torch.ones_like(lengths, dtype=torch.bool)

    def attend(layer: int, queries: Tensor, *own: Tensor) -> Tensor:
        for stored, new in zip(cache[layer], own, strict=True):
            stored[:, :, column : column + 1] = new
        keys, values = (stored[:, :, : aligned(column + 1)] for stored in cache[layer])
        return network.attend(queries, keys, values, bias[..., : keys.shape[2]])

    for step in range(most_tokens):
        scores = network.logits(features)
        if temperature:
            scores = (scores.float() / temperature).softmax(-1)
            scores /= torch.empty_like(scores).exponential_(generator=generator)
        replies[:, step] = tokens = scores.argmax(-1)
        reply_lengths += is_writing
        is_writing &= (tokens[:, None] != end_ids).all(1)
        if step + 1 == most_tokens or ((step + 1) % _STEPS_BETWEEN_SYNCS == 0 and not is_writing.any()):
            break
        column = width + step  # All rows store a step's keys in one column, after the prompts' padding.
        bias[..., column] = 0
        features = network.features(tokens[:, None], lengths[:, None] + step, attend, {})[:, 0]
    is_real = torch.cat((columns[:width] < lengths[:, None], columns[:most_tokens] < reply_lengths[:, None]), dim=1)
    return Examples(torch.cat((ids, replies), dim=1)[is_real].int().cpu(), prompts.lengths, is_real.sum(1).cpu())


def _prefill(network: Network, ids: Tensor, lengths: Tensor, capacity: int) -> tuple[Tensor, Context]:
    """Return the features of each prompt's last token, and a cache of `capacity` columns with the prompts' keys."""
    config, at_once = network.config, max(PREFILL_TOKENS // ids.shape[1], 1)
    shape = (len(ids), config.n_kv_heads, capacity, config.head_size)
    keys, values = ([ids.new_zeros(shape, dtype=network.dtype) for _ in range(config.n_layers)] for _ in range(2))
    lasts = []
    for first in range(0, len(ids), at_once):
        rows = slice(first, first + at_once)
        features, context = network.causal(ids[rows], {})
        lasts.append(features.take_along_dim(lengths[rows, None, None] - 1, dim=1)[:, 0])
        for layer, own in enumerate(context):
            keys[layer][rows, :, : ids.shape[1]], values[layer][rows, :, : ids.shape[1]] = own
    return torch.cat(lasts), list(zip(keys, values, strict=True))
