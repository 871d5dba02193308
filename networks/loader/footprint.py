"""The memory that a transformer takes on each device, from its config alone."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING

import torch

from ..layers.linear import LinearMethod
from ..tensor_names import StoredTensor
from ..transformer_config import TransformerConfig

if TYPE_CHECKING:  # Placement imports the model, which imports this module.
    from .placement import Share

HOST = torch.device("cpu")
HIDDEN_STATE_COPIES = 4  # Of an extra layer, at once: the state, its logit rows, a rule's selection and its window.
_TABLES = ("wte.weight", "head.weight", "ln_f")
_MATRICES = ("qkv.weight", "attn_out.weight", "gate_up.weight", "ff_out.weight", "experts.gate_up", "experts.down")


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. The fields from `activation_per_token` on are upper estimates for a pass."""

    weights: int = 0
    cache_per_token: int = 0
    activation_per_token: int = 0  # While the token's piece of the pass is being computed.
    state_per_token: int = 0  # While other pieces of the pass are being computed.
    scratch_per_token: int = 0  # The scratch slot: included in both sizes above, and kept between passes.
    expanded: int = 0  # The largest 4-bit matrix, expanded to 8 bits for a long pass.
    window_per_token: int = 0  # As `cache_per_token`, for the sliding layers.

    def plus(self, other: "Footprint") -> "Footprint":
        """Return the combined footprint of two shares that run one after the other on one device."""
        passes = map(max, astuple(self)[2:-1], astuple(other)[2:-1])
        total = Footprint(self.weights + other.weights, self.cache_per_token + other.cache_per_token, *passes)
        return replace(total, window_per_token=self.window_per_token + other.window_per_token)


def is_matrix(tensor: StoredTensor) -> bool:
    """Return whether a weight format applies to the tensor."""
    return tensor.parameter.endswith(_MATRICES)


def layer_bytes(config: TransformerConfig, method: LinearMethod, dtype: torch.dtype) -> list[int]:
    def stored(tensor: StoredTensor) -> int:
        if is_matrix(tensor):
            return method.stored_bytes(math.prod(tensor.shape[:-1]), tensor.shape[-1], dtype)
        return _bytes(dtype, *tensor.shape)

    return [sum(map(stored, config.layer_tensors(layer))) for layer in range(config.n_layers)]


def pass_footprint(config: TransformerConfig, dtype: torch.dtype, extra_layers: int = 0) -> Footprint:
    """`extra_layers` counts the hidden states that a pass keeps besides the card's."""
    widest, mlp = max(config.d_model, config.qkv_widths[0]), 3 * config.mlp_hidden_size
    if experts := config.experts:
        routed = experts.per_token * (experts.width + config.d_model) + 4 * experts.count
        mlp = max(mlp, routed + 3 * experts.shared_width)
    scratch = sum({own.sliding_window: sum(own.qkv_widths[1:]) for own in _layer_configs(config)}.values())
    kept = HIDDEN_STATE_COPIES * extra_layers * config.d_model
    activation, state = mlp + 12 * widest + kept, 6 * widest + scratch + kept
    return Footprint(0, 0, *(_bytes(dtype, size) for size in (activation, state, scratch)))


def footprints(
    config: TransformerConfig,
    dtype: torch.dtype,
    shares: Sequence["Share"],
    layers: Sequence[int],
    extra_layers: int = 0,
) -> dict[torch.device, Footprint]:
    """Return each device's footprint. `layers` comes from `layer_bytes`. Offloaded memory counts towards `HOST`."""
    table, one_pass = _bytes(dtype, config.embedding_size, config.d_model), pass_footprint(config, dtype, extra_layers)
    home, slot, configs = shares[0].device, _bytes(dtype, sum(config.qkv_widths[1:])), _layer_configs(config)
    others = sum(_bytes(dtype, *each.shape) for each in config.table_tensors() if each.parameter not in _TABLES)
    parts = [(home, Footprint(table + others))]
    if not config.tied_head:
        parts.append((HOST if shares[0].maps_embedding else home, Footprint(table)))
    for share in shares:
        sizes = [layers[layer] for layer in share.layers]
        sliding = [sum(configs[layer].qkv_widths[1:]) for layer in share.layers if configs[layer].sliding_window]
        weights, cache, buffers = sum(sizes), (len(sizes) - len(sliding)) * slot, min(len(sizes), 2)
        if "weights" in share.offload:
            parts.append((HOST, Footprint(weights)))
            weights = buffers * max(sizes)
        if "cache" in share.offload:
            parts.append((HOST, Footprint(0, cache)))
            cache = buffers * slot
        expanded = 2 * config.mlp_hidden_size * config.d_model * (share.kernels.linear_method.name == "int4")
        own = replace(one_pass, weights=weights, cache_per_token=cache, expanded=expanded)
        parts.append((share.device, replace(own, window_per_token=_bytes(dtype, sum(sliding)))))
    totals: dict[torch.device, Footprint] = {}
    for device, part in parts:
        totals[device] = part.plus(totals.get(device, Footprint()))
    return totals


def _layer_configs(config: TransformerConfig) -> list[TransformerConfig]:
    return [config.of_layer(layer) for layer in range(config.n_layers)]


def _bytes(dtype: torch.dtype, *shape: int) -> int:
    return math.prod(shape) * dtype.itemsize
