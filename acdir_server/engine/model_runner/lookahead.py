"""Encoding the next pass before the host has seen this one's result, so that the device does not wait for Python.

That is possible where the result changes only token ids, as under a block-causal model's fixed schedule. The device
writes its own commits into the next pass's ids. If the guess turns out wrong, it has only written keys and values that
the commits had made invalid anyway.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from acdir_server.decoding.algorithms.base import DecodingAlgorithm
from acdir_server.decoding.cache import Segment
from acdir_server.engine.model_runner.batch_builder import BatchBuilder


@dataclass(frozen=True)
class Lookahead:
    builder: BatchBuilder
    states: Sequence[Tensor]
    drafts: dict[
        DecodingAlgorithm, tuple[int, int, Segment]
    ]  # Each work's place in the packing, its first cache slot, and its view.

    def holds(self, work: DecodingAlgorithm, cache_start: int) -> bool:
        """Whether the work's next pass is the one that was encoded."""
        draft = self.drafts.get(work)
        return draft is not None and draft[1] == cache_start and draft[2][:3] == work.segments[0][:3]

    def packing_of(self, works: Sequence[DecodingAlgorithm]) -> BatchBuilder:
        return self.builder.only([self.drafts[work][0] for work in works])
