"""The official algorithms as they are usually run: eager, one request at a time, with the logits of every token fed."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from acdir_server.bench.passes import steps_of
from acdir_server.jobs import Job
from acdir_server.networks.kernels.plain import ATTENTION_BACKENDS, PlainKernels
from acdir_server.networks.models.padded import padded_forward
from acdir_server.networks.models.transformer_actor import TransformerActor


def sample(actor: TransformerActor, job: Job, mask: int, last_step: int | None = None) -> list[int]:
    """The canvas. A bidirectional model sees all of it at each step; a block-causal one has a cache."""
    model, card, offset = actor.model, actor.card, len(job.prompt.ids)
    steps = list(steps_of(job, card))
    ids = torch.tensor([*job.prompt.ids, *[mask] * (steps[-1].stop - offset)], device=actor.table.device)
    cache = _CausalCache(actor, job.settings.block_length)
    for start, stop, _, share in steps[:last_step]:
        if card.block_causal:
            if cache.length < start:
                cache.forward(ids[cache.length : start], keep=True)
            logits = model.head(cache.forward(ids[start:stop], keep=False))
            tokens, confidence = _best(logits)
        else:
            logits = model.head(padded_forward(model, ids[None], table=actor.table).features[0])
            tokens, confidence = (each[start - card.logit_shift : stop - card.logit_shift] for each in _best(logits))
        chosen = confidence.masked_fill(ids[start:stop] != mask, -torch.inf).topk(share).indices
        ids[start + chosen] = tokens[chosen]
    return ids[offset:].tolist()


def score(actor: TransformerActor, context: list[int], token: int, mask: int, suffix: tuple[int, ...]) -> float:
    """One option of one token, which one masked pass scores exactly."""
    ids = torch.tensor([[*context, mask, *suffix]], device=actor.table.device)
    logits = actor.model.head(padded_forward(actor.model, ids, table=actor.table).features[0])
    return logits[len(context) - actor.card.logit_shift].float().log_softmax(-1)[token].item()


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    tokens = logits.argmax(-1)
    return tokens, logits.softmax(-1).gather(1, tokens[:, None])[:, 0]


class _CausalCache:
    """Keys and values in tensors that grow, as in transformers."""

    def __init__(self, actor: TransformerActor, block_length: int) -> None:
        self.length = 0
        self._actor, self._block_length = actor, block_length
        self._kept: dict[int, Tensor] = {}  # By layer: [2, key heads, tokens, head_size]
        self._seen: dict[int, Tensor] = {}

    def forward(self, ids: Tensor, keep: bool) -> Tensor:
        model, kernels, stop = self._actor.model, PlainKernels(), self.length + len(ids)
        blocks = torch.arange(stop, device=ids.device) // self._block_length
        self._mask = blocks[None, :] <= blocks[self.length :, None] if len(ids) > self._block_length else None
        self._table_rows = self._actor.table[self.length : stop]
        residual, queries, _ = model.encode(ids, self, kernels)
        features = model.finish(residual, queries, self, kernels)
        if keep:
            self.length, self._kept = stop, dict(self._seen)
        return features

    def store(self, layer: int, qkv: Tensor) -> Tensor:
        queries, *new = self._actor.model.blocks[layer].heads(qkv, self._table_rows)
        own = torch.stack(new).transpose(1, 2)
        self._seen[layer] = torch.cat((self._kept[layer], own), dim=2) if self._kept else own
        return queries

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        (keys, values), by_head = self._seen[layer].split(1), queries.transpose(0, 1)[None]
        with sdpa_kernel(ATTENTION_BACKENDS):
            mixed = functional.scaled_dot_product_attention(by_head, keys, values, self._mask, enable_gqa=True)
        return mixed[0].transpose(0, 1).flatten(1)
