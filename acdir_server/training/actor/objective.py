"""What an objective gives the training loop, and its loss, computed without holding all logits at once.

An objective's `tokens` returns the most tokens that a step computes for an example, with gradients and without. Its
`predict` runs the passes of a batch, and draws all randomness from the given generator, which is on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from acdir_server.training.actor.network import Network


class Predictions(NamedTuple):
    features: Tensor  # [count, ..., width], of only the positions that have a loss.
    # Takes the log-probabilities of a slice of `features`, and that slice. Returns each position's loss and weight.
    score: Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def logits_at_once(device: torch.device) -> int:
    return 2**27 if device.type == "cuda" else 2**24


def rows_at_once(network: Network, features: Tensor) -> int:
    """Return how many of the leading rows of `features` may get their logits together."""
    return max(logits_at_once(network.device) // (features.shape[1:-1].numel() * network.config.embedding_size), 1)


def mean_loss(network: Network, predictions: Predictions, gradient_scale: float = 1) -> Tensor:
    """Return the weighted mean loss. If the features have a gradient, also run the backward pass."""
    features, at_once = predictions.features, rows_at_once(network, predictions.features)
    sums, gradients = [], list[Tensor]()
    for first in range(0, len(features), at_once):
        part = slice(first, first + at_once)
        own = features.detach()[part].requires_grad_(features.requires_grad)
        losses, weights = predictions.score(network.logits(own).log_softmax(-1, dtype=torch.float32), part)
        total = (losses * weights).sum()
        sums.append(torch.stack((total.detach(), weights.sum())))
        if features.requires_grad:
            gradients += torch.autograd.grad(total, own)
    loss_sum, weight_sum = torch.stack(sums).sum(0).clamp(min=1e-6)
    if gradients:
        features.backward(torch.cat(gradients) * (gradient_scale / weight_sum))
    return loss_sum / weight_sum
