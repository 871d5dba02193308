"""The work that follows `encode`, as CUDA graphs. Its many small kernels take longer to launch than to run."""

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
    """Runs work on arrays from the host, which it pads with rows of zeros to the next size that has a graph.

    The first call with a key captures its graphs, for as long as `capturing` is on. The key must therefore stand for
    all that the work reads beside the arrays, and those tensors must keep their addresses. A result lasts until the
    next call with its key, which must wait until the device has finished this one.
    """

    def __init__(self, device: torch.device) -> None:
        self.capturing = False
        self._device = device
        self._graphs: dict[Hashable, list[tuple[int, StagingBuffer, torch.cuda.CUDAGraph, Any]]] = {}

    def run(self, key: Hashable, sizes: Sequence[int], work: DeviceWork[Result], arrays: Arrays) -> Result | None:
        """None if no graph fits."""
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
        for size in sorted(sizes, reverse=True):  # They share their memory, so the largest goes first.
            buffer = StagingBuffer(self._device, arrays, size)
            buffer.send({})
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graphs.append((size, buffer, *capture(functools.partial(work, buffer.tensors), pool)))
            stream.synchronize()
        self._graphs[key] = graphs[::-1]


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """For captures. There is only one, since cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    """On the current stream, which must not be the default one."""
    work()  # Compiling and choosing algorithms must not happen in a capture.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        result = work()
    finally:
        graph.capture_end()
    graph.replay()  # The first replay uploads the graph.
    return graph, result
