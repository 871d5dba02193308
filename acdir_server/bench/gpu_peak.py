"""A server's peak GPU memory as the driver reports it, including the CUDA context and model loading."""

import threading
from typing import Self

import torch

_PERIOD_S = 0.02


class GpuPeak:
    """Tracks the peak GPU memory that any process allocates after `__enter__`. `bytes` stays 0 on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.bytes = 0
        self._device, self._done = device, threading.Event()
        self._watcher: threading.Thread | None = None

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            self._watcher = threading.Thread(target=self._watch, args=(self._free(),), daemon=True)
            self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._watcher:
            self._watcher.join()

    def _watch(self, free_before: int) -> None:
        while not self._done.wait(_PERIOD_S):
            self.bytes = max(self.bytes, free_before - self._free())

    def _free(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]
