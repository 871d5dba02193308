"""The linear method of unquantised weights. Each other weight format is a subclass."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional


class LinearMethod:
    """How the matrices of the blocks are stored and multiplied. Any kernels can hold any method."""

    name = ""
    fp8_inputs = False  # Whether `as_input` gives `Scaled` rows, which fused kernels then write directly.

    def prepare(self, layer: nn.Linear) -> None:
        """Convert a loaded layer's weight in place."""

    def as_input(self, rows: Tensor) -> Any:
        """`rows` in the form that `multiply` reads."""
        return rows

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        return functional.linear(inputs, layer.weight, layer.bias)
