"""CUDA graphs for the operations after `forward`, whose many small kernels take longer to launch than to run."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from acdir_server.engine.model_runner.upload import StagingBuffer

Result = TypeVar("Result")
Arrays = Mapping[str, np.ndarray]
DeviceWork = Callable[[dict[str, Tensor]], Result]


class GraphCache:
    """Runs a function on host arrays as a CUDA graph, zero-padding the rows to the next captured size.

    While `capturing` is on, the first call with a key captures that key's graphs. The key must therefore identify
    everything else that the function reads, and those tensors must keep their addresses. A result is valid until the
    next call with the same key, which must wait until the device has finished the previous call.
    """

    def __init__(self, device: torch.device) -> None:
        self.capturing = False
        self._device = device
        self._shared_pool: Any = None
        self._graphs: dict[Hashable, list[tuple[int, StagingBuffer, torch.cuda.CUDAGraph, Any]]] = {}

    def run(
        self, key: Hashable, sizes: Sequence[int], work: DeviceWork[Result], arrays: Arrays, shares_memory: bool = False
    ) -> Result | None:
        """Replay the smallest graph that fits and return its result, or None if no graph fits.

        With `shares_memory`, the result is valid only until the next call that has it too.
        """
        if self.capturing and key not in self._graphs:
            if shares_memory and self._shared_pool is None:
                self._shared_pool = torch.cuda.graph_pool_handle()
            pool = self._shared_pool if shares_memory else torch.cuda.graph_pool_handle()
            self._capture(key, sizes, work, arrays, pool)
        rows = max(map(len, arrays.values()))
        for size, buffer, graph, result in self._graphs.get(key, ()):
            if rows <= size:
                buffer.send(arrays)
                graph.replay()
                return result
        return None

    def _capture(self, key: Hashable, sizes: Sequence[int], work: DeviceWork[Any], arrays: Arrays, pool: Any) -> None:
        def capture_size(size: int) -> tuple[int, StagingBuffer, torch.cuda.CUDAGraph, Any]:
            buffer = StagingBuffer(self._device, arrays, size)
            buffer.send({})
            with on_capture_stream(self._device):
                [graph], result = capture(lambda end_part: work(buffer.tensors), pool)
            return size, buffer, graph, result

        # Largest first, since the graphs share a memory pool.
        self._graphs[key] = [capture_size(size) for size in sorted(sizes, reverse=True)][::-1]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one capture stream. cuBLAS keeps a workspace per stream, so more would waste memory."""
    return torch.cuda.Stream(device)


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Run the block on the capture stream, after the work already queued, and wait until it is done."""
    stream = _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def capture(work: Callable[[Callable[[], None]], Result], pool: Any) -> tuple[list[torch.cuda.CUDAGraph], Result]:
    """Capture `work` inside `on_capture_stream`. Return the graphs and its result.

    `work` gets a function that ends one graph and begins the next. Replay them in order.
    """
    graphs: list[torch.cuda.CUDAGraph] = []

    def begin_next() -> None:
        if graphs:
            graphs[-1].capture_end()
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(pool, capture_error_mode="thread_local")

    work(lambda: None)  # Warm up, because compilation and autotuning must not happen during capture.
    begin_next()
    try:
        result = work(begin_next)
    finally:
        graphs[-1].capture_end()
    for graph in graphs:
        graph.replay()  # The first replay uploads the graph.
    return graphs, result
