"""The processes of a run under torchrun. Each holds a whole actor; only the small critic's gradients travel."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from acdir_server.engine.loading.devices import device_of_rank
from acdir_server.evaluation.options import Shard

T = TypeVar("T")


class Ranks:
    """Without torchrun there is one rank, and nothing is sent. Gloo is fast enough, and lets ranks share a GPU."""

    def __init__(self) -> None:
        rank = Shard.choose(None)
        self.count, self.index, self._local_rank = rank.count, rank.index, rank.local_rank
        if self.count > 1:
            distributed.init_process_group("gloo", timeout=timedelta(hours=6))  # A rank may be on a slow rollout.

    @property
    def leads(self) -> bool:
        return self.index == 0

    def device(self, asked: str | None, devices: Sequence[str] = ()) -> str | None:
        return device_of_rank(asked, self._local_rank if self.count > 1 else None, devices)

    def share(self, total: int) -> range:
        """This rank's part of `range(total)`."""
        return range(total * self.index // self.count, total * (self.index + 1) // self.count)

    def gather(self, own: Sequence[T]) -> list[T]:
        """Every rank's items, in the ranks' order. It is also a barrier."""
        if self.count == 1:
            return list(own)
        parts: list[Any] = [None] * self.count
        distributed.all_gather_object(parts, list(own))
        return [item for part in parts for item in part]

    def sum_gradients(self, module: nn.Module) -> None:
        """Afterwards every parameter has a gradient, even where this rank had nothing to learn from."""
        parameters = list(module.parameters())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        if self.count > 1:
            flat = torch.cat([gradient.flatten() for gradient in gradients]).cpu()
            distributed.all_reduce(flat)
            gradients = list(flat.to(parameters[0].device).split([each.numel() for each in parameters]))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def close(self) -> None:
        if self.count > 1:
            distributed.destroy_process_group()
