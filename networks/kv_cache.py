"""Storage for the keys and values of packed passes."""

import torch
from torch import Tensor

from .forward_batch import ForwardBatch


class KVCache:
    """Keys and values, each [key heads, scratch + layers * cache, head_size].

    All layers share the scratch slots, since a layer is done with them before the next begins. Each layer has cache
    slots of its own. One buffer holds both, so a single attention call serves cached and uncached sequences in place.
    """

    def __init__(self, scratch: int, cache: int, layers: int, heads: int, head_size: int, like: Tensor) -> None:
        self.scratch = scratch
        self.cache = cache
        self.layers = layers
        self.keys, self.values = (like.new_empty(heads, scratch + layers * cache, head_size) for _ in range(2))

    def shift(self, layer: int) -> int:
        """Return the offset from a cache slot to its index in the buffer, for this layer."""
        return layer * self.cache

    def begin(self, batch: ForwardBatch) -> None:
        """Start a pass. `enter` precedes each layer, and `end` follows the last. Only `StreamedCache` uses these."""

    def enter(self, layer: int, depth: int) -> None: ...

    def end(self, depth: int) -> None: ...

    def place(self, slot: int, layer: int) -> int:
        return slot if slot < self.scratch else slot + self.shift(layer)

    def places(self, slots: Tensor, layer: int) -> Tensor:
        return torch.where(slots < self.scratch, slots, slots + self.shift(layer)).long()

    def copy(self, source: int, target: int, length: int) -> None:
        """Copy `length` cache slots in every layer. Slots count as in `ForwardBatch`, and the ranges do not overlap."""
        for buffer in (self.keys, self.values):
            # Torch copies a strided tensor element by element, so wide elements are several times as fast.
            wide = buffer.view(torch.int64) if buffer[0, 0].nbytes % 8 == 0 else buffer
            by_layer = wide[:, self.scratch :].unflatten(1, (self.layers, self.cache))
            by_layer.narrow(2, target - self.scratch, length).copy_(by_layer.narrow(2, source - self.scratch, length))
