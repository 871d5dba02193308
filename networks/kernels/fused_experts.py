"""Launching the Triton kernels of routed experts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..layers.experts import ExpertMatrices, Experts
from .launch import overlapped, pipeline_stages
from .triton_experts import combine_kernel, expert_product_kernel, route_kernel, router_kernel, softmax_route_kernel

# Rows, columns, depth, warps and stages of the two matmuls. One tile serves every batch size, so nothing recompiles.
GATE_UP_TILE = (64, 64, 64, 4, 4)
DOWN_TILE = (64, 128, 64, 4, 3)


class Routing(NamedTuple):
    weights: Tensor  # [tokens, per_token], in float32
    counts: Tensor  # [experts]
    lists: Tensor  # [experts, tokens]: the first `counts` of each row are the expert's assignments.


def route(rows: Tensor, experts: Experts) -> Routing:
    config = experts.config
    logits, routing = _router_logits(rows, experts.router, config.per_token)
    route_kernel[(len(rows),)](
        *(logits, experts.bias, *routing, float(config.scale)),
        GROUPS=config.groups,
        GROUP_SIZE=config.count // config.groups,
        GROUPS_PER_TOKEN=config.groups_per_token,
        PER_TOKEN=config.per_token,
        num_warps=1,
        **overlapped(rows.device),
    )
    return routing


def route_by_softmax(
    rows: Tensor, router: Tensor, scales: Tensor, per_token: int, adapt: Callable[[Tensor], Tensor]
) -> Routing:
    logits, routing = _router_logits(rows, router, per_token)
    softmax_route_kernel[(len(rows),)](
        adapt(logits), scales, *routing, len(router), per_token, num_warps=1, **overlapped(rows.device)
    )
    return routing


def run_experts(rows: Tensor, experts: ExpertMatrices, routing: Routing, gelu: bool) -> Tensor:
    """Return each assignment's expert output, as [tokens * per_token, width]."""
    return _product(_product(rows, experts.gate_up, routing, True, gelu), experts.down, routing)


def combine(outputs: Tensor, routing: Routing, shared: Tensor | None) -> Tensor:
    (tokens, per_token), width = routing.weights.shape, outputs.shape[1]
    out, block = outputs.new_empty(tokens, width), min(triton.next_power_of_2(width), 1024)
    combine_kernel[tokens, triton.cdiv(width, block)](
        outputs, routing.weights, shared, out, per_token, width, block, **overlapped(out.device)
    )
    return out


def _router_logits(rows: Tensor, router: Tensor, per_token: int) -> tuple[Tensor, Routing]:
    """Return the logits, and a routing without assignments."""
    (tokens, width), count = rows.shape, len(router)
    logits, weights = (rows.new_empty(tokens, size, dtype=torch.float32) for size in (count, per_token))
    counts, lists = (rows.new_empty(shape, dtype=torch.int32) for shape in ((count,), (count, tokens)))
    block = 16 if tokens <= 256 else 32  # Small enough to fill the GPU, and to run beside a matmul.
    router_kernel[triton.cdiv(tokens, block), triton.cdiv(count, block)](
        *(rows, router, logits, counts, tokens),
        EXPERTS=count,
        WIDTH=width,
        BLOCK=block,
        DEPTH=math.gcd(width, 256 // rows.element_size()),
        num_stages=pipeline_stages(rows.device, 4),
        num_warps=block // 8,
        **overlapped(rows.device),
    )
    return logits, Routing(weights, counts, lists)


def _product(inputs: Tensor, matrices: Tensor, routing: Routing, gated: bool = False, gelu: bool = False) -> Tensor:
    experts, assignments = len(matrices), routing.weights.numel()
    out_width, in_width = matrices.shape[1] // (1 + gated), matrices.shape[2]
    rows, columns, depth, warps, stages = GATE_UP_TILE if gated else DOWN_TILE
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
        GATED=gated,
        GELU=gelu,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=math.gcd(depth, in_width),
        num_warps=warps,
        num_stages=pipeline_stages(inputs.device, stages),
        **overlapped(inputs.device),
    )
    return out
