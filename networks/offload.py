"""Offloading: weights and KV cache stay in pinned host memory, and are prefetched to the device one layer ahead.

The device has two buffers, one for even layers and one for odd. While a layer runs, a copy stream writes back and
refills the other buffer. On a CPU the same copies run synchronously, which is only for tests.
"""

import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from .card import PAGE_SIZE
from .forward_batch import ForwardBatch
from .kv_cache import KVCache

_ALIGNMENT = 512  # As in torch's allocator, so that cuBLAS picks the same kernels.
_SLOTS_AT_ONCE = 2048


class PinningError(MemoryError):
    pass


def pinned(size: int, device: torch.device) -> Tensor:
    """Allocate pinned host bytes. Torch's pinned allocator would round the size up to a power of two."""
    memory = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
    tensor = torch.from_numpy(memory[-memory.ctypes.data % mmap.PAGESIZE :][:size])
    if device.type == "cuda" and size:
        portable = 1
        if int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, portable)):
            raise PinningError(f"The system refuses to pin {size / 2**30:.1f} GiB more of host memory")
        weakref.finalize(memory, _unpin, tensor.data_ptr(), device).atexit = False
    return tensor


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def mapped(table: Tensor) -> Tensor:
    """Move a GPU tensor to host memory that kernels read directly (zero-copy). Suits looking up a few rows.

    Uses torch's pinned allocator, the only one whose addresses are valid on the GPU on every system.
    """
    host = torch.empty_like(table, device="cpu", pin_memory=True).copy_(table)
    layout = {"shape": (host.nbytes,), "typestr": "|u1", "data": (host.data_ptr(), False), "version": 2}
    as_bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout, owner=host), device=table.device)
    return as_bytes.view(table.dtype).view(table.shape)


class _CopyStream:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def after_computation(self) -> Iterator[None]:
        """Switch to the copy stream. Copies wait for the kernels launched so far, and overlap later kernels."""
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            yield

    def join(self) -> None:
        """Make later kernels wait for the copies queued so far."""
        if self.stream:
            torch.cuda.current_stream(self.stream.device).wait_stream(self.stream)

    def share(self, *tensors: Tensor) -> None:
        """Keep the allocator from reusing the tensors' memory during a copy."""
        for tensor in tensors:
            if self.stream:
                tensor.record_stream(self.stream)


def move_to_host(block: nn.Module, device: torch.device) -> Tensor:
    """Move the block's tensors into one pinned buffer, and return the buffer."""
    host = pinned(sum(_padded_bytes(tensor) for tensor in _tensors(block)), device)
    for tensor, place in _views_in(block, host):
        tensor.data = place.copy_(tensor.data)
    return host


def _tensors(block: nn.Module) -> list[Tensor]:
    return [*block.parameters(), *block.buffers()]


def _padded_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _views_in(block: nn.Module, memory: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    start = 0
    for tensor in _tensors(block):
        yield tensor, memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += _padded_bytes(tensor)


class WeightStream:
    """Streams weights. A block's tensors are views of a shared buffer, so they are valid only after `enter`."""

    def __init__(self, blocks: Sequence[nn.Module], on_host: Sequence[Tensor], device: torch.device) -> None:
        self._on_host, self._copies = on_host, _CopyStream(device)
        self._buffers = torch.empty(min(len(blocks), 2), max(map(len, on_host)), dtype=torch.uint8, device=device)
        self._held: list[int | None] = [None, None]
        self._copies.share(self._buffers)
        self._host_views = [pair for each in zip(blocks, on_host, strict=True) for pair in _views_in(*each)]
        for layer, block in enumerate(blocks):
            for tensor, place in _views_in(block, self._buffers[layer % 2]):
                tensor.data = place

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Make the blocks' tensors views of host memory, so that they can be written. The device must be idle."""
        places = [tensor.data for tensor, _ in self._host_views]
        for tensor, view in self._host_views:
            tensor.data = view
        try:
            yield
        finally:
            self._held = [None, None]
            for (tensor, _), place in zip(self._host_views, places, strict=True):
                tensor.data = place

    def enter(self, layer: int, depth: int) -> None:
        """Wait for this layer's weights, and prefetch the next layer's, or after the last layer the first's."""
        self._fetch(layer)
        self._copies.join()
        if (following := (layer + 1) % depth) % 2 != layer % 2:
            self._fetch(following)

    def _fetch(self, layer: int) -> None:
        if self._held[layer % 2] != layer:
            source, self._held[layer % 2] = self._on_host[layer], layer
            with self._copies.after_computation():
                self._buffers[layer % 2, : len(source)].copy_(source, non_blocking=True)


class StreamedCache(KVCache):
    """An offloaded KV cache. A pass fetches the slots that it only reads, and copies back the slots that it writes."""

    def __init__(self, scratch: int, cache: int, layers: int, heads: int, head_size: int, like: Tensor) -> None:
        super().__init__(scratch, cache, min(layers, 2), heads, head_size, like)
        shape = (layers, 2, cache, heads, head_size)  # Slot-major, so that a range of slots is one copy.
        self._host = pinned(int(np.prod(shape)) * like.element_size(), like.device).view(like.dtype).view(shape)
        self._copies = _CopyStream(like.device)
        self._copies.share(self.keys, self.values)
        self._read: list[slice] = []
        self._written: list[slice] = []

    def shift(self, layer: int) -> int:
        return super().shift(layer % 2)

    def begin(self, batch: ForwardBatch) -> None:
        read, written = np.zeros((2, self.scratch + self.cache), bool)
        for span in batch.layout.spans:
            read[(np.array(span.pages)[:, None] + np.arange(PAGE_SIZE)).ravel()[: span.keys]] = True
        written[batch.slots.cpu().numpy()] = True
        self._read, self._written = (_ranges(each[self.scratch :]) for each in (read & ~written, written))
        with self._copies.after_computation():
            self._fetch(0)

    def enter(self, layer: int, depth: int) -> None:
        self._copies.join()
        with self._copies.after_computation():
            if layer:
                self._write_back(layer - 1)
            if layer + 1 < depth:
                self._fetch(layer + 1)

    def end(self, depth: int) -> None:
        with self._copies.after_computation():
            self._write_back(depth - 1)

    def copy(self, source: int, target: int, length: int) -> None:
        if self._copies.stream:
            self._copies.stream.synchronize()
        for part in self._host.flatten(0, 1):
            part.narrow(0, target - self.scratch, length).copy_(part.narrow(0, source - self.scratch, length))

    def _fetch(self, layer: int) -> None:
        for on_host, on_device in self._pairs(layer, self._read):
            on_device.copy_(on_host.to(on_device.device, non_blocking=True))

    def _write_back(self, layer: int) -> None:
        for on_host, on_device in self._pairs(layer, self._written):
            on_host.copy_(on_device.contiguous(), non_blocking=True)

    def _pairs(self, layer: int, ranges: list[slice]) -> Iterator[tuple[Tensor, Tensor]]:
        for on_host, buffer in zip(self._host[layer], (self.keys, self.values), strict=True):
            on_device = buffer[:, self.scratch + self.shift(layer) :].transpose(0, 1)
            yield from ((on_host[slots], on_device[slots]) for slots in ranges)


def _ranges(chosen: np.ndarray) -> list[slice]:
    """Return the runs of True, limited in length because each copy needs a temporary on the device."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).tolist()
    return [
        slice(start, min(start + _SLOTS_AT_ONCE, stop))
        for first, stop in zip(edges[::2], edges[1::2], strict=True)
        for start in range(first, stop, _SLOTS_AT_ONCE)
    ]
