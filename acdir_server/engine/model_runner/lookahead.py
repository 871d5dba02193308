"""Look-ahead: start the next pass before the host has read this pass's result, so the device does not wait for Python.

Look-ahead works if the result changes only token ids, as under a block-causal model's fixed schedule. The device
writes the commits into the next pass's ids. A mispredicted pass has written only KV entries that the commits had
invalidated anyway.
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
