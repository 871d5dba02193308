"""The official algorithms as they are usually run: eager, one request at a time, with the logits of every token fed."""

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from acdir_server.bench.passes import steps_of
from acdir_server.jobs import Job
from acdir_server.networks.kernels.plain import ATTENTION_BACKENDS
from acdir_server.networks.models.padded import EagerStage
from acdir_server.networks.models.transformer import Transformer


def sample(model: Transformer, job: Job, mask: int, last_step: int | None = None) -> list[int]:
    """Return the canvas. A bidirectional model sees all of it at each step; a block-causal one has a cache."""
    card, offset, stage = model.card, len(job.prompt.ids), EagerStage(model, model.stages[0].table)
    steps = list(steps_of(job, card))
    ids = torch.tensor([*job.prompt.ids, *[mask] * (steps[-1].stop - offset)], device=stage.device)
    for start, stop, _, share in steps[:last_step]:
        if card.block_causal:
            with sdpa_kernel(ATTENTION_BACKENDS):
                if stage.cached_tokens < start:
                    _prefill(stage, ids[:start], job.settings.block_length)
                tokens, confidence = _best(model.head(stage.run(ids[None, start:stop], None).features[0]))
        else:
            logits = model.head(stage.run(ids[None], None).features[0])
            tokens, confidence = (each[start - card.logit_shift : stop - card.logit_shift] for each in _best(logits))
        chosen = confidence.masked_fill(ids[start:stop] != mask, -torch.inf).topk(share).indices
        ids[start + chosen] = tokens[chosen]
    return ids[offset:].tolist()


def score(model: Transformer, context: list[int], token: int, mask: int, suffix: tuple[int, ...]) -> float:
    """Return the log-probability of an option of one token, which one masked pass scores exactly."""
    stage = EagerStage(model, model.stages[0].table)
    logits = model.head(stage.run(torch.tensor([[*context, mask, *suffix]], device=stage.device), None).features[0])
    return logits[len(context) - model.card.logit_shift].float().log_softmax(-1)[token].item()


def _prefill(stage: EagerStage, ids: Tensor, block_length: int) -> None:
    start, blocks = stage.cached_tokens, torch.arange(len(ids), device=ids.device) // block_length
    mask = blocks[None, :] <= blocks[start:, None] if len(ids) - start > block_length else None
    stage.run(ids[None, start:], mask, keep=True)


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    tokens = logits.argmax(-1)
    return tokens, logits.softmax(-1).gather(1, tokens[:, None])[:, 0]
