"""Launching the Triton kernels of routed experts."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..layers.experts import Experts
from .launch import pipeline_stages
from .triton_experts import combine_kernel, expert_product_kernel, route_kernel, router_kernel

# Rows, columns, depth, warps and stages of the two matmuls. One tile serves every batch size, so nothing recompiles.
GATE_UP_TILE = (64, 64, 64, 4, 4)
DOWN_TILE = (64, 128, 64, 4, 3)


class Routing(NamedTuple):
    weights: Tensor  # [tokens, per_token], in float32
    counts: Tensor  # [experts]
    lists: Tensor  # [experts, tokens]: the first `counts` of each row are the expert's assignments.


def route(rows: Tensor, experts: Experts) -> Routing:
    config, (tokens, width) = experts.config, rows.shape
    logits, weights = (rows.new_empty(tokens, size, dtype=torch.float32) for size in (config.count, config.per_token))
    counts, lists = (rows.new_empty(shape, dtype=torch.int32) for shape in ((config.count,), (config.count, tokens)))
    router_kernel[triton.cdiv(tokens, 32), triton.cdiv(config.count, 32)](
        *(rows, experts.router, logits, counts, tokens),
        EXPERTS=config.count,
        WIDTH=width,
        BLOCK=32,
        DEPTH=math.gcd(width, 512 // rows.element_size()),
        num_stages=pipeline_stages(rows.device, 4),
    )
    route_kernel[(tokens,)](
        *(logits, experts.bias, weights, counts, lists, float(config.scale)),
        GROUPS=config.groups,
        GROUP_SIZE=config.count // config.groups,
        GROUPS_PER_TOKEN=config.groups_per_token,
        PER_TOKEN=config.per_token,
        num_warps=1,
    )
    return Routing(weights, counts, lists)


def run_experts(rows: Tensor, experts: Experts, routing: Routing) -> Tensor:
    """Return each assignment's expert output, as [tokens * per_token, width]."""
    return _product(_product(rows, experts.gate_up, routing, swiglu=True), experts.down, routing, swiglu=False)


def combine(outputs: Tensor, routing: Routing, shared: Tensor) -> Tensor:
    out, (tokens, width) = torch.empty_like(shared), shared.shape
    block = math.gcd(width, 1024)
    combine_kernel[tokens, width // block](
        outputs, routing.weights, shared, out, PER_TOKEN=routing.weights.shape[1], WIDTH=width, BLOCK=block
    )
    return out


def _product(inputs: Tensor, matrices: Tensor, routing: Routing, swiglu: bool) -> Tensor:
    experts, assignments = len(matrices), routing.weights.numel()
    out_width, in_width = matrices.shape[1] // (1 + swiglu), matrices.shape[2]
    rows, columns, depth, warps, stages = GATE_UP_TILE if swiglu else DOWN_TILE
    if inputs.element_size() == 4:
        rows, columns, depth, warps, stages = 16, 32, 32, 4, 1
    columns = math.gcd(columns, out_width)
    most_tiles = min(assignments, experts + assignments // rows)
    out = inputs.new_empty(assignments, out_width)
    expert_product_kernel[(most_tiles * (out_width // columns),)](
        *(inputs, matrices, out, routing.counts, routing.lists, len(routing.weights)),
        EXPERTS=experts,
        SHARING=assignments // len(inputs),
        IN_WIDTH=in_width,
        OUT_WIDTH=out_width,
        SWIGLU=swiglu,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=math.gcd(depth, in_width),
        num_warps=warps,
        num_stages=pipeline_stages(inputs.device, stages),
    )
    return out
