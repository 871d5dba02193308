"""The linear method of unquantised weights. Each other weight format is a subclass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .lora import LoraLinear

# Weights per chunk, which bounds a conversion's float32 temporaries. On a GPU, each chunk costs many launches.
_CONVERTED_AT_ONCE, _CONVERTED_AT_ONCE_ON_GPU = 2**22, 2**24


class Scaled(NamedTuple):
    values: Tensor  # [rows, width] in 8 bits
    scales: Tensor  # [rows, 1] in float32

    @classmethod
    def empty(cls, like: Tensor, width: int, dtype: torch.dtype = torch.float8_e4m3fn) -> "Scaled":
        rows = len(like)
        return cls(like.new_empty(rows, width, dtype=dtype), like.new_empty(rows, 1, dtype=torch.float32))


class Matrix(NamedTuple):
    """A weight matrix as a kernel reads it. Each tensor has a row per output, and routed experts add a dimension."""

    values: Tensor
    scales: Tensor | None = None  # float32, one per row; only for quantised weights.
    steps: Tensor | None = None  # int8, one per group; only for 4-bit weights, whose `values` are pairs of digits.

    @classmethod
    def of(cls, module: nn.Module, name: str = "weight") -> "Matrix":
        return cls(getattr(module, name), *(getattr(module, f"{name}_{part}", None) for part in ("scales", "steps")))

    def of_expert(self, expert: int) -> "Matrix":
        return Matrix(self.values[expert], *(None if part is None else part[expert] for part in self[1:]))


class LinearMethod:
    """How the blocks' matrices are stored and multiplied. Every method works with every set of kernels."""

    name = ""
    fp8_inputs = False  # Whether `as_input` gives `Scaled` rows, which fused kernels then write directly.
    calibrates = False

    def prepare(self, layer: nn.Linear) -> None:
        """Convert a loaded layer's weight in place."""

    def prepare_calibrated(self, layer: nn.Linear, inputs: Tensor) -> None:
        """As `prepare`, given rows of typical inputs. The loader calls it if `calibrates` is set."""
        self.prepare(layer)

    def prepare_experts(self, experts: nn.Module) -> None:
        """Convert the stacked matrices of routed experts in place."""

    def stored_bytes(self, rows: int, width: int, dtype: torch.dtype) -> int:
        """Return a matrix's size in bytes after `prepare`."""
        return rows * width * dtype.itemsize

    def as_input(self, rows: Tensor) -> Any:
        """Return `rows` in the form that `multiply` takes."""
        return rows

    def apply(self, inputs: Any, layer: nn.Linear) -> Tensor:
        """Return the layer's outputs, including any unmerged adapter's contribution."""
        return layer.run(inputs, self.multiply) if isinstance(layer, LoraLinear) else self.multiply(inputs, layer)

    def multiply(self, inputs: Any, layer: Any) -> Tensor:
        return functional.linear(inputs, layer.weight, layer.bias)

    def multiply_expert(self, rows: Tensor, experts: nn.Module, matrix: str, expert: int) -> Tensor:
        return functional.linear(rows, getattr(experts, matrix)[expert])


def weight_to_quantize(layer: nn.Linear) -> Tensor:
    """Return the layer's weight. An unmerged adapter is merged into it first, in float32."""
    if isinstance(layer, LoraLinear):
        layer.merge_in_float32()
    return layer.weight


def converted(matrix: Tensor, convert: Callable[..., tuple[Tensor, ...]], *beside: Tensor) -> list[Tensor]:
    """Apply `convert` in chunks to the rows of a [..., width] matrix and of any tensors `beside` it.

    Results are allocated before any large temporary, or they would reuse its memory block and keep all of it reserved.
    """
    rows, *_ = given = [each.detach().flatten(0, -2) for each in (matrix, *beside)]
    results = [output.new_empty(len(rows), output.shape[1]) for output in convert(*(each[:1] for each in given))]
    step = max((_CONVERTED_AT_ONCE_ON_GPU if rows.is_cuda else _CONVERTED_AT_ONCE) // rows.shape[1], 1)
    for start in range(0, 0 if rows.is_meta else len(rows), step):
        for result, part in zip(results, convert(*(each[start : start + step] for each in given)), strict=True):
            result[start : start + step] = part
    return [result.unflatten(0, matrix.shape[:-1]) for result in results]
