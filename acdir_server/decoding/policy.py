"""Unmask policies: which of a block's masks a step commits. Nothing here waits for the device."""

import functools
import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acdir_server.networks.card import ActorCard


@dataclass(frozen=True)
class Candidates:
    """What the actor proposes, in tensors of [rows]: the rows of all sequences in a pass, one after another.

    Only the rows of open masks are ever committed, and they compete within their own sequence.
    """

    position: Tensor  # On the canvas.
    token: Tensor  # The token that a commit would write: the likeliest one, or the one that was sampled.
    confidence: Tensor  # Its probability.
    # These four are empty unless the policy `needs_distribution`.
    entropy: Tensor  # In nats.
    top_probability: Tensor  # That of the likeliest token.
    runner_up: Tensor  # The second likeliest token.
    runner_up_probability: Tensor
    noise: Tensor  # Uniform between 0 and 1, from the request's seed. Empty unless the policy `needs_noise`.
    threshold: Tensor  # The setting `confidence_threshold`.
    entropy_bound: Tensor  # The setting.
    group: Tensor  # As `rank` takes it.
    first_row: Tensor  # That of the row's sequence.
    options: Any = None  # The plug-in's `Options`, from `plugin_options`.

    def running_sum(self, values: Tensor, priority: Tensor) -> Tensor:
        """For each mask, the sum of `values` over it and all masks of its sequence that `priority` puts before it."""
        ranking = rank(priority, self.group)
        ranked = values[ranking].double().nan_to_num(0, 0, 0)  # A neighbour's NaN must not spread.
        sums = ranked.cumsum(0)
        return torch.empty_like(values).scatter_(0, ranking, (sums - (sums - ranked)[self.first_row]).to(values.dtype))


class Policy(ABC):
    """A step commits the `share` masks of highest priority, and those that `also_commit` adds."""

    capturable = False  # Whether it may be replayed as a CUDA graph: it reads only tensors, and never waits.
    needs_distribution = True
    needs_noise = True
    # Under `confidence_eos_eot_inf` an end token's confidence is 0. This also puts it behind every other priority.
    postpones_end_tokens = True

    @abstractmethod
    def priority(self, candidates: Candidates) -> Tensor:
        """[rows]; higher goes first, and of equals the earlier position."""

    def also_commit(self, candidates: Candidates) -> Tensor | None:
        """[rows] of booleans."""
        return None

    def share(self, scheduled: int, card: ActorCard) -> int:
        """The least that a step commits. Below 1 counts as 1, so that every answer ends."""
        return scheduled


def rank(priority: Tensor, group: Tensor) -> Tensor:
    """The rows by group, and within each by falling priority, in one stable sort.

    Groups are numbered upwards in the high half of an int64, and the low half takes a float32's bits as an integer.
    """
    bits = priority.view(torch.int32)
    return (group - torch.where(bits < 0, -(2**31) - bits, bits)).argsort(stable=True)


@functools.cache
def built_in_policy(name: str) -> Policy:
    return importlib.import_module(f"acdir_server.decoding.policies.{name}").policy
