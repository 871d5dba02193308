"""The matrix products of a pass, on random inputs, for the floor."""

from functools import partial

import torch
from torch import Tensor, nn

from acdir_server.metrics.floors import Work, graph_seconds, in_turn
from acdir_server.networks.layers.experts import Experts
from acdir_server.networks.layers.invariant import InvariantLinear
from acdir_server.networks.layers.linear import LinearMethod
from acdir_server.networks.models.transformer import Transformer


def products(actor: Transformer, tokens: int) -> Work:
    layers = [layer for layer in actor.blocks.modules() if isinstance(layer, nn.Linear)]
    widths = {layer.in_features for layer in layers}
    inputs = {width: actor.kernels.as_input(actor.ln_f.new_empty(tokens, width).normal_()) for width in widths}
    method = actor.kernels.linear_method
    if isinstance(method, InvariantLinear):  # The floor leaves cuBLAS free to choose.
        method = LinearMethod()
    parts: list[Work] = [partial(method.apply, inputs[layer.in_features], layer) for layer in layers]
    if routed := [block.experts for block in actor.blocks if block.experts]:
        parts.append(_expert_products(routed, inputs[actor.card.width]))
    return in_turn(parts)


def _expert_products(layers: list[Experts], rows: Tensor) -> Work:
    """With the tokens spread as a router spreads independent ones: the faster of our kernel and torch's."""
    from acdir_server.networks.kernels.fused_experts import route, run_experts

    routings = [route(rows, experts) for experts in layers]
    ours = in_turn([partial(run_experts, rows, *each) for each in zip(layers, routings, strict=True)])
    # Elsewhere torch's waits for the host, which a graph cannot hold.
    if hasattr(torch, "_grouped_mm") and rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] == 9:
        config, grouped = layers[0].config, torch._grouped_mm
        wide, narrow = (
            each.repeat(config.per_token, 1) for each in (rows, rows.new_empty(len(rows), config.width).normal_())
        )
        ends = [routing.counts.cumsum(0, dtype=torch.int32) for routing in routings]
        theirs = [
            partial(grouped, inputs, matrices.transpose(1, 2), offs=own_ends)
            for experts, own_ends in zip(layers, ends, strict=True)
            for inputs, matrices in ((wide, experts.gate_up), (narrow, experts.down))
        ]
        return min(ours, in_turn(theirs), key=graph_seconds)
    return ours
