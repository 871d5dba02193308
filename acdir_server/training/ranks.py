"""Data parallelism under torchrun. Each rank holds a whole actor; only the critic's gradients are all-reduced."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from acdir_server.engine.loading.devices import device_of_rank
from acdir_server.evaluation.options import Shard

T = TypeVar("T")

_TIMEOUT = timedelta(hours=6)  # Another rank's rollout may be slow.


class Ranks:
    """The process group; a single rank without torchrun. Gloo is fast enough, and lets ranks share a GPU."""

    def __init__(self) -> None:
        rank = Shard.choose(None)
        self.count, self.index, self._local_rank = rank.count, rank.index, rank.local_rank
        if self.count > 1:
            distributed.init_process_group("gloo", timeout=_TIMEOUT)
            # Some torch modules hold the default group from their import on, so its threads outlive `close`.
            # Such a thread aborts the process if it frees a tensor while Python exits. So the default group stays idle.
            self._group = distributed.new_group(timeout=_TIMEOUT)

    @property
    def leads(self) -> bool:
        return self.index == 0

    def device(self, asked: str | None, devices: Sequence[str] = ()) -> str | None:
        return device_of_rank(asked, self._local_rank if self.count > 1 else None, devices)

    def share(self, total: int) -> range:
        """Return this rank's slice of `range(total)`."""
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)

    def gather(self, items: Sequence[T]) -> list[T]:
        """Return every rank's items, in rank order. Also acts as a barrier."""
        if self.count == 1:
            return list(items)
        parts: list[Any] = [None] * self.count
        distributed.all_gather_object(parts, list(items), group=self._group)
        return [item for part in parts for item in part]

    def sum_gradients(self, module: nn.Module) -> None:
        """All-reduce the gradients. A parameter without a gradient on this rank contributes zeros."""
        parameters = list(module.parameters())
        gradients = [torch.zeros_like(param) if param.grad is None else param.grad for param in parameters]
        if self.count > 1:
            flat = torch.cat([gradient.flatten() for gradient in gradients]).cpu()
            distributed.all_reduce(flat, group=self._group)
            gradients = list(flat.to(parameters[0].device).split([param.numel() for param in parameters]))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def close(self) -> None:
        if self.count > 1:
            distributed.destroy_process_group()
            del self._group  # Dropping the last reference joins the group's threads.
