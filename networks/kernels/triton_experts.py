"""Triton kernels for MoE experts. No launch depends on the routing, so they can be captured in a CUDA graph.

An assignment is one token's choice of one expert, numbered `token * PER_TOKEN + choice`. Routing appends assignments
to each expert's list in no fixed order. Results are still deterministic, because matmul rows are independent.
"""

import triton
import triton.language as tl

from .triton_norm import activated
from .triton_overlap import await_inputs


@triton.jit(do_not_specialize=["tokens"])
def router_kernel(
    inputs,
    router,
    logits,
    counts,
    tokens,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    SM90: tl.constexpr,
):
    """Compute the router's logits in float32, and clear `counts` for the routing kernel."""
    await_inputs(SM90)
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    experts = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        columns = start + tl.arange(0, DEPTH)[None, :]
        values = tl.load(inputs + rows * WIDTH + columns, mask=rows < tokens, other=0.0)
        weights = tl.load(router + experts[:, None] * WIDTH + columns, mask=experts[:, None] < EXPERTS, other=0.0)
        total = tl.dot(values, tl.trans(weights), total, input_precision="ieee")
    tl.store(logits + rows * EXPERTS + experts[None, :], total, mask=(rows < tokens) & (experts[None, :] < EXPERTS))
    if tl.program_id(0) == 0:
        tl.store(counts + experts, 0, mask=experts < EXPERTS)


@triton.jit
def route_kernel(
    logits,
    bias,
    weights,
    counts,
    lists,
    scale,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS_PER_TOKEN: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SM90: tl.constexpr,
):
    """Choose each token's experts, with one program per token. Ties go to the lowest index."""
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    token, groups, members = tl.program_id(0), tl.arange(0, GROUPS), tl.arange(0, GROUP_SIZE)[None, :]
    experts = groups[:, None] * GROUP_SIZE + members
    await_inputs(SM90)
    scores = tl.sigmoid(tl.load(logits + token.to(tl.int64) * EXPERTS + experts))
    # A token whose state is NaN must still take PER_TOKEN different experts, or the lists would overflow.
    biased = tl.where(scores == scores, scores, 0.0) + tl.load(bias + experts)

    best, best_member = tl.max(biased, axis=1, return_indices=True)
    group_scores = best + tl.max(tl.where(members == best_member[:, None], float("-inf"), biased), axis=1)
    own, other = group_scores[:, None], group_scores[None, :]
    ahead = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    left = tl.where(tl.sum(ahead.to(tl.int32), axis=1)[:, None] < GROUPS_PER_TOKEN, biased, float("-inf"))

    choices = _best_experts(left, experts, EXPERTS, PER_TOKEN)
    own = scores / (tl.sum(tl.where(choices >= 0, scores, 0.0)) + 1e-20) * scale
    _assign(choices, own, experts, weights, counts, lists, PER_TOKEN)


@triton.jit
def softmax_route_kernel(
    logits, scales, weights, counts, lists, EXPERTS: tl.constexpr, PER_TOKEN: tl.constexpr, SM90: tl.constexpr
):
    """As `route_kernel`. The weights are the softmax of the highest logits, times each expert's scale."""
    experts = tl.arange(0, EXPERTS)
    await_inputs(SM90)
    own_scales, own = tl.load(scales + experts), tl.load(logits + tl.program_id(0).to(tl.int64) * EXPERTS + experts)
    choices = _best_experts(tl.where(tl.abs(own) < float("inf"), own, 0.0), experts, EXPERTS, PER_TOKEN)
    mass = tl.where(choices >= 0, tl.exp(own - tl.max(own)), 0.0)
    _assign(choices, mass / tl.sum(mass) * own_scales.to(tl.float32), experts, weights, counts, lists, PER_TOKEN)


@triton.jit
def _best_experts(scores, experts, EXPERTS: tl.constexpr, PER_TOKEN: tl.constexpr):
    """Return each expert's rank among the `PER_TOKEN` highest scores, or -1."""
    choices = tl.full(scores.shape, -1, tl.int32)
    for choice in tl.static_range(PER_TOKEN):
        winner = experts == tl.min(tl.where(scores == tl.max(scores), experts, EXPERTS))
        choices, scores = tl.where(winner, choice, choices), tl.where(winner, float("-inf"), scores)
    return choices


@triton.jit
def _assign(choices, own_weights, experts, weights, counts, lists, PER_TOKEN: tl.constexpr):
    chosen, assignments = choices >= 0, tl.program_id(0) * PER_TOKEN + choices
    tl.store(weights + assignments, own_weights, mask=chosen)
    places = tl.atomic_add(counts + experts, 1, mask=chosen, sem="relaxed")
    tl.store(lists + experts * tl.num_programs(0) + places, assignments, mask=chosen)


@triton.jit
def tile_owner(counts, tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Return a tile's expert (`EXPERTS` if none) and its positions in that expert's list. Tiles have `ROWS` rows."""
    tiles = tl.cdiv(tl.load(counts + tl.arange(0, EXPERTS)), ROWS)
    earlier = tl.cumsum(tiles, axis=0) <= tile
    places = (tile - tl.sum(tl.where(earlier, tiles, 0), axis=0)) * ROWS + tl.arange(0, ROWS)
    return tl.sum(earlier.to(tl.int32), axis=0), places


@triton.jit(do_not_specialize=["tokens"])
def expert_product_kernel(
    inputs,
    matrices,
    out,
    counts,
    lists,
    tokens,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    IN_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SM90: tl.constexpr,
):
    """Row a of `out` is row `a // SHARING` of `inputs` times the matrix of assignment a's expert.

    A program computes `COLUMNS` outputs of one tile. With `GATED`, a matrix stacks the gate and up projections.
    """
    await_inputs(SM90)
    tile, column_block = tl.program_id(0) // (OUT_WIDTH // COLUMNS), tl.program_id(0) % (OUT_WIDTH // COLUMNS)
    expert, places = tile_owner(counts, tile, EXPERTS, ROWS)
    if expert < EXPERTS:
        present = places < tl.load(counts + expert)
        assignments = tl.load(lists + expert * tokens + places, mask=present, other=0).to(tl.int64)[:, None]
        columns, depths = column_block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        sources = inputs + assignments // SHARING * IN_WIDTH + depths[None, :]
        matrix = matrices + expert.to(tl.int64) * ((1 + GATED) * OUT_WIDTH * IN_WIDTH)
        weights = matrix + columns[None, :] * IN_WIDTH + depths[:, None]
        total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, IN_WIDTH, DEPTH):
            values = tl.load(sources + start, mask=present[:, None], other=0.0)
            total = tl.dot(values, tl.load(weights + start), total, input_precision="ieee")
            if GATED:
                up = tl.dot(values, tl.load(weights + OUT_WIDTH * IN_WIDTH + start), up, input_precision="ieee")
        dtype = out.dtype.element_ty
        if GATED:  # Round at the same points as the PyTorch path.
            total = activated(total.to(dtype).to(tl.float32), GELU).to(dtype).to(tl.float32)
            total *= up.to(dtype).to(tl.float32)
        tl.store(out + assignments * OUT_WIDTH + columns[None, :], total.to(dtype), mask=present[:, None])


@triton.jit
def combine_kernel(
    outputs, weights, shared, out, PER_TOKEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SM90: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, inside = tl.zeros([BLOCK], tl.float32), columns < WIDTH
    await_inputs(SM90)
    for choice in tl.static_range(PER_TOKEN):
        assignment = token * PER_TOKEN + choice
        own = tl.load(outputs + assignment * WIDTH + columns, mask=inside)
        total += own.to(tl.float32) * tl.load(weights + assignment)
    if shared is not None:
        added = tl.load(shared + token * WIDTH + columns, mask=inside)
        total = total.to(added.dtype).to(tl.float32) + added.to(tl.float32)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), mask=inside)
