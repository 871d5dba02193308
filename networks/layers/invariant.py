"""Batch-invariant 16-bit matmuls on NVIDIA GPUs: a row's result does not depend on the other rows.

With few rows cuBLAS uses split-K, which changes the rounding. Torch 2.10 and later can disable split-K, but only for
the whole process. So the flag is set under a lock for one launch at a time. A CUDA graph needs the flag only during
capture.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from .linear import LinearMethod

_SWITCHES = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}
_MIN_ROWS = 16  # With fewer rows, cuBLAS picks a different kind of kernel.
_SWITCHING = threading.Lock()


class InvariantLinear(LinearMethod):
    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        switch = _SWITCHES.get(inputs.dtype)
        if not (switch and inputs.is_cuda and torch.version.cuda and hasattr(cuda.matmul, f"{switch}_split_k")):
            return super().multiply(inputs, layer)
        rows = len(inputs)
        if rows < _MIN_ROWS:
            inputs = functional.pad(inputs, (0, 0, 0, _MIN_ROWS - rows))
        with whole_sums(switch):
            return super().multiply(inputs, layer)[:rows]


@contextmanager
def whole_sums(switch: str) -> Iterator[None]:
    """Disable split-K inside the block. Only cuBLASLt accepts the flag, so select it first and restore it last."""
    with _SWITCHING:
        library = cuda.preferred_blas_library()
        allowed = getattr(cuda.matmul, switch), getattr(cuda.matmul, f"{switch}_split_k")
        cuda.preferred_blas_library("cublaslt")
        setattr(cuda.matmul, switch, (False, False))
        try:
            yield
        finally:
            setattr(cuda.matmul, switch, allowed)
            cuda.preferred_blas_library(library)
