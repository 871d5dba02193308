"""A 16-bit matmul for a few rows and a layer with fewer outputs than inputs.

cuBLAS would use split-K for such long sums. With split-K disabled, its fallback kernels are up to eleven times slower.
This kernel sums in the order that cuBLAS uses for more rows, so a row's result is the same in both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..layers.lora import LoraDown
from .launch import Tile

_TILE = Tile(16, 64, 128, 4, 8)
_MAX_ROWS, _SHORTEST_SUM = 32, 4096


def suits(inputs: Tensor, layer: nn.Linear) -> bool:
    """Return whether to use this kernel for the matmul. LoRA's A matrices use the kernel for any number of rows."""
    rows, width = inputs.shape
    slow_in_cublas = width > layer.out_features and width >= _SHORTEST_SUM and rows <= _MAX_ROWS
    can_run = width % _TILE.depth == 0 and inputs.dtype != torch.float32 and layer.bias is None
    return can_run and (slow_in_cublas or isinstance(layer, LoraDown))


def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
    out = inputs.new_empty(len(inputs), len(weight))
    narrowing_kernel[triton.cdiv(len(inputs), _TILE.rows), triton.cdiv(len(weight), _TILE.columns)](
        inputs.contiguous(), weight, out, *inputs.shape, len(weight), **_TILE.launch(inputs)
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def narrowing_kernel(
    inputs, weights, out, row_count, width, out_width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """Compute one output tile. Out-of-range loads repeat the last row or column."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    depths, total = tl.arange(0, DEPTH), tl.zeros([COLUMNS, ROWS], tl.float32)
    left = weights + (tl.minimum(columns, out_width - 1).to(tl.int64) * width)[:, None] + depths[None, :]
    right = inputs + tl.minimum(rows, row_count - 1).to(tl.int64) * width + depths[:, None]
    for start in range(0, width, DEPTH):
        total = tl.dot(tl.load(left + start), tl.load(right + start), total)
    own = out + rows.to(tl.int64)[None, :] * out_width + columns[:, None]
    tl.store(own, total.to(out.dtype.element_ty), mask=(rows < row_count)[None, :] & (columns < out_width)[:, None])
