"""Starting the next pass before the host has seen this one's result, so that the device does not wait for Python.

That is possible where the result changes only token ids, as under a block-causal model's fixed schedule. The device
writes its own commits into the next pass's ids. A pass that turns out to be wrong has written only keys and values that
the commits had made invalid anyway.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from acdir_server.decoding.cache import Segment
from acdir_server.engine.model_runner.batch_builder import BatchBuilder
from acdir_server.engine.request import Request


@dataclass(frozen=True)
class Lookahead:
    builder: BatchBuilder
    states: Sequence[Tensor]
    members: dict[Request, tuple[int, int, Segment]]  # Each request's place in the batch, `allocations` and segment.

    def holds(self, request: Request) -> bool:
        """Return whether the request's next pass is the one that was started."""
        member = self.members.get(request)
        if member is None or member[1] != request.allocations:
            return False
        segment = request.algorithm.segments[0]
        return member[2][:3] == segment[:3] and not segment.is_prefill

    def builder_of(self, requests: Sequence[Request]) -> BatchBuilder:
        return self.builder.only([self.members[request][0] for request in requests])
