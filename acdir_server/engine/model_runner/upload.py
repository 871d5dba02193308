"""Uploads many small arrays to the device in one asynchronous copy. Floats arrive as float32."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton recompiles a kernel for a pointer with another alignment.


class StagingBuffer:
    """A host buffer and a device buffer for arrays shaped as in `like`, or with `rows` rows each."""

    def __init__(self, device: torch.device, like: Mapping[str, np.ndarray], rows: int | None = None) -> None:
        places, size = {}, 0
        for name, array in like.items():
            shape, dtype = (rows or len(array), *array.shape[1:]), _device_dtype(array)
            length = math.prod(shape) * dtype.itemsize
            places[name] = (slice(size, size + length), dtype, shape)
            size += length + -length % _ALIGNMENT
        self._host = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = torch.empty(size, dtype=torch.uint8, device=device)
        self._bytes = self._host.numpy()
        self._arrays = {name: self._bytes[at].view(dtype).reshape(shape) for name, (at, dtype, shape) in places.items()}
        self.tensors = {
            name: self._device[at].view(getattr(torch, dtype.name)).view(shape)
            for name, (at, dtype, shape) in places.items()
        }

    def send(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copy the arrays into `tensors`, zero-padded. The previous copy must have finished."""
        self._bytes.fill(0)
        for name, array in arrays.items():
            self._arrays[name][: len(array)] = array
        self._device.copy_(self._host, non_blocking=True)


def upload(device: torch.device, **arrays: np.ndarray) -> dict[str, Tensor]:
    if device.type == "cpu":
        return {name: torch.from_numpy(np.ascontiguousarray(a, _device_dtype(a))) for name, a in arrays.items()}
    buffer = StagingBuffer(device, arrays)
    buffer.send(arrays)
    return buffer.tensors


def _device_dtype(array: np.ndarray) -> np.dtype:
    return np.dtype(np.float32) if array.dtype.kind == "f" else array.dtype
