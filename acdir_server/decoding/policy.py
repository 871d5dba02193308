"""Unmask policies, which choose the masks that a step commits. Nothing here synchronises with the device."""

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
    """The actor's proposals as [rows] tensors, with the rows of all sequences in a pass concatenated.

    Only masked rows can be committed, and rows are ranked within their own sequence.
    """

    position: Tensor  # On the canvas.
    token: Tensor  # The token that a commit would write: the likeliest one, or the one that was sampled.
    confidence: Tensor  # The probability of `token`.
    # The next four fields are empty unless the policy sets `needs_distribution`.
    entropy: Tensor  # In nats.
    top_probability: Tensor  # The likeliest token's probability.
    runner_up: Tensor  # The second likeliest token.
    runner_up_probability: Tensor
    noise: Tensor  # Uniform between 0 and 1, from the request's seed. Empty unless the policy `needs_noise`.
    threshold: Tensor  # The setting `confidence_threshold`.
    entropy_bound: Tensor  # The setting `entropy_bound`.
    group: Tensor  # The `group` argument of `rank`.
    first_row: Tensor  # The first row of this row's sequence.
    options: Any = None  # The plug-in's `Options`, from `plugin_options`.

    def running_sum(self, values: Tensor, priority: Tensor) -> Tensor:
        """Return the inclusive cumulative sum of `values` over each sequence's masks, in order of `priority`."""
        ranking = rank(priority, self.group)
        ranked = values[ranking].double().nan_to_num(0, 0, 0)  # One sequence's NaN must not spread to others.
        sums = ranked.cumsum(0)
        return torch.empty_like(values).scatter_(0, ranking, (sums - (sums - ranked)[self.first_row]).to(values.dtype))


class Policy(ABC):
    """A step commits the `share` masks of highest priority, plus the masks that `also_commit` selects."""

    capturable = False  # True if safe in a CUDA graph: the policy reads only tensors and never synchronises.
    needs_distribution = True
    needs_noise = True
    # `confidence_eos_eot_inf` sets an end token's confidence to 0. If True, end tokens also get the lowest priority.
    postpones_end_tokens = True

    @abstractmethod
    def priority(self, candidates: Candidates) -> Tensor:
        """Return a [rows] priority. Higher commits first, and ties go to the earlier position."""

    def also_commit(self, candidates: Candidates) -> Tensor | None:
        """Return a [rows] boolean mask of further rows to commit, or None."""
        return None

    def share(self, scheduled: int, card: ActorCard) -> int:
        """Return the minimum number of commits in a step. Values below 1 count as 1, so that every answer ends."""
        return scheduled


def rank(priority: Tensor, group: Tensor) -> Tensor:
    """Return row indices ordered by group, then by descending priority, using one stable sort.

    The sort key is an int64: `group` ascends in the high half, and the low half holds the float32 priority's bits.
    """
    bits = priority.view(torch.int32)
    return (group - torch.where(bits < 0, -(2**31) - bits, bits)).argsort(stable=True)


@functools.cache
def built_in_policy(name: str) -> Policy:
    return importlib.import_module(f"acdir_server.decoding.policies.{name}").policy
