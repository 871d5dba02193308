"""A training step as a CUDA graph. A small model's step takes longer to launch than to run."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """Replays `step` from one CUDA graph per input shape. The step must write its results to persistent tensors."""

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self.step = step
        self.graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, given: Tensor) -> None:
        if given.shape in self.graphs:
            graph, static_input = self.graphs[given.shape]
            static_input.copy_(given)
            graph.replay()
            return
        self.graphs[given.shape] = graph, static_input = torch.cuda.CUDAGraph(), given.clone()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            self.step(static_input)  # Runs this call's step and compiles its kernels. Capture runs nothing.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            self.step(static_input)
