"""`logprobs_mode: processed_logprobs`: log-probabilities under the distribution that a token was drawn from."""

from dataclasses import replace

import torch
from torch import Tensor

from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.kernels.sampling import Draw


def processed_logprobs(
    logits: Tensor, draw: Draw, chosen: Tensor, top: Tensor | None, wanted: Tensor, kernels: PlainKernels
) -> Tensor:
    """Return the log-probability of `chosen` after the temperature and the filters. A greedy row has neither.

    `top` holds pairs of a token and its log-probability, and its `wanted` rows are converted in place. The mask is
    never drawn, so its logits are overwritten.
    """
    logits[:, draw.mask_id : draw.mask_id + 1].fill_(-torch.inf)
    is_sampled, chosen = draw.temperature > 0, chosen.int()
    floor = draw.floor.masked_fill(~is_sampled, -torch.inf)
    logprob = kernels.distribution(logits, replace(draw, floor=floor, current=chosen), chosen)[:, -1]
    if top is not None:
        temperature = torch.where(is_sampled, draw.temperature.clamp(min=1e-6), 1)[:, None]
        own, others = (logits.gather(1, tokens.long()).float() for tokens in (chosen[:, None], top[:, ::2]))
        processed = (logprob[:, None] + (others - own) / temperature).masked_fill(others < floor[:, None], -torch.inf)
        top[:, 1::2] = torch.where(wanted[:, None], processed, top[:, 1::2])
    return logprob
