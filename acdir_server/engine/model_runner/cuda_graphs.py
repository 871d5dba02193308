"""CUDA graphs for the operations after `forward`, whose many small kernels take longer to launch than to run."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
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
        self._graphs: dict[Hashable, list[tuple[int, StagingBuffer, torch.cuda.CUDAGraph, Any]]] = {}

    def run(self, key: Hashable, sizes: Sequence[int], work: DeviceWork[Result], arrays: Arrays) -> Result | None:
        """Replay the smallest graph that fits and return its result, or None if no graph fits."""
        if self.capturing and key not in self._graphs:
            self._capture(key, sizes, work, arrays)
        rows = max(map(len, arrays.values()))
        for size, buffer, graph, result in self._graphs.get(key, ()):
            if rows <= size:
                buffer.send(arrays)
                graph.replay()
                return result
        return None

    def _capture(self, key: Hashable, sizes: Sequence[int], work: DeviceWork[Any], arrays: Arrays) -> None:
        stream, pool = side_stream(self._device), torch.cuda.graph_pool_handle()
        graphs = []
        for size in sorted(sizes, reverse=True):  # Largest first, since the graphs share a memory pool.
            buffer = StagingBuffer(self._device, arrays, size)
            buffer.send({})
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graphs.append((size, buffer, *capture(functools.partial(work, buffer.tensors), pool)))
            stream.synchronize()
        self._graphs[key] = graphs[::-1]


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one capture stream. cuBLAS keeps a workspace per stream, so more would waste memory."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Capture `work` on the current stream, which must not be the default stream. Return the graph and result."""
    work()  # Warm up, because compilation and autotuning must not happen during capture.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        result = work()
    finally:
        graph.capture_end()
    graph.replay()  # The first replay uploads the graph.
    return graph, result
