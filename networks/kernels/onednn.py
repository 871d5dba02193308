"""Float32 matmuls on x86 through oneDNN. Torch would use MKL, which runs at half the speed on AMD processors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .plain import PlainKernels

_SMALLEST_WEIGHT = 2**16  # Below this many weights, a call's overhead exceeds its gain.
_ROW_STEP, _MAX_ROWS = 16, 256  # Limit the distinct shapes: oneDNN caches half a MiB of code for each.


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class OneDnnKernels(PlainKernels):
    name = "oneDNN"

    @staticmethod
    def available() -> bool:
        """Return whether the CPU has AVX and the operator works. The operator is private to `torch.compile`."""
        try:
            works = _product(torch.ones(1, 2), torch.ones(1, 2)).item() == 2
        except (AttributeError, RuntimeError):
            return False
        return works and torch.backends.cpu.get_cpu_capability().startswith("AVX")

    def linear(self, inputs: Any, layer: nn.Linear) -> Tensor:
        if layer.weight.numel() < _SMALLEST_WEIGHT or layer.weight.dtype != torch.float32:
            return super().linear(inputs, layer)
        weights = (layer.weight, layer.bias)
        *whole, rest = inputs.split(_MAX_ROWS)
        last = _product(functional.pad(rest, (0, 0, 0, -len(rest) % _ROW_STEP)), *weights)[: len(rest)]
        return torch.cat([*(_product(part, *weights) for part in whole), last]) if whole else last
