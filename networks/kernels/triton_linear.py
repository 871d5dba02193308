"""The critic's batch-invariant TF32 matmul. Unlike in cuBLAS, summation order is independent of the row count."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .launch import pipeline_stages

_ROWS, _COLUMNS, _DEPTH, _SUMS_AT_ONCE = 32, 32, 64, 256
_LONGEST_WHOLE_SUM, _PART = 1024, 512  # Split-K for longer sums, or a few programs would do all the work.


class InvariantLayer(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (input.requires_grad or self.weight.requires_grad):
            return super().forward(input)
        width, inputs = self.in_features, input.reshape(-1, self.in_features).contiguous()
        rows, part = len(inputs), width if width <= _LONGEST_WHOLE_SUM else _PART
        parts = inputs.new_empty(triton.cdiv(width, part), rows, self.out_features)
        _product_kernel[triton.cdiv(rows, _ROWS), triton.cdiv(self.out_features, _COLUMNS), len(parts)](
            *(inputs, self.weight, self.bias, parts, rows),
            *(width, self.out_features, part, _ROWS, _COLUMNS, _DEPTH),
            num_stages=pipeline_stages(inputs.device, 3),
        )
        if len(parts) > 1:
            size = parts[0].numel()
            _sum_kernel[(triton.cdiv(size, _SUMS_AT_ONCE),)](parts, size, len(parts), _SUMS_AT_ONCE)
        return parts[0].view(*input.shape[:-1], self.out_features)


@triton.jit(do_not_specialize=["row_count"])
def _product_kernel(
    inputs,
    weight,
    bias,
    parts,
    row_count,
    IN_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns, part = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.program_id(2)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, PART, DEPTH):
        terms = part * PART + start + tl.arange(0, DEPTH)
        across, down = terms[None, :], terms[:, None]
        left = tl.load(inputs + rows * IN_WIDTH + across, mask=(rows < row_count) & (across < IN_WIDTH), other=0.0)
        right = tl.load(weight + columns * IN_WIDTH + down, mask=(columns < OUT_WIDTH) & (down < IN_WIDTH), other=0.0)
        total = tl.dot(left, right, total)
    total += tl.load(bias + columns, mask=(columns < OUT_WIDTH) & (part == 0), other=0.0)
    own = parts + (part.to(tl.int64) * row_count + rows) * OUT_WIDTH + columns
    tl.store(own, total, mask=(rows < row_count) & (columns < OUT_WIDTH))


@triton.jit(do_not_specialize=["size"])
def _sum_kernel(parts, size, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Sum the parts into the first part."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total, own = tl.zeros([BLOCK], tl.float32), parts + places
    for _ in tl.static_range(PARTS):
        total += tl.load(own, mask=places < size, other=0.0)
        own += size
    tl.store(parts + places, total, mask=places < size)
