"""The most memory that a server has had on a GPU, as the driver counts it: with the CUDA context and the load."""

import threading
from typing import Self

import torch

_PERIOD_S = 0.02


class GpuPeak:
    """It counts all that any process takes after `__enter__`. On a CPU it stays 0."""

    def __init__(self, device: torch.device) -> None:
        self.bytes = 0
        self._device, self._done = device, threading.Event()

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            threading.Thread(target=self._watch, args=(self._free(),), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()

    def _watch(self, free_before: int) -> None:
        while not self._done.wait(_PERIOD_S):
            self.bytes = max(self.bytes, free_before - self._free())

    def _free(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]
