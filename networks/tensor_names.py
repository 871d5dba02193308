"""Where each tensor of a checkpoint belongs in the transformer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .loader.checkpoint import Shape

if TYPE_CHECKING:
    from .transformer_config import TransformerConfig


@dataclass(frozen=True)
class TensorNames:
    """The names of a family's modules on disk, by default Llama's. Names after `layer` are relative to it."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # Or one, for all three.
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp.{}"
    mlp_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router: str = "mlp.gate"
    router_bias: str = "mlp.gate.expert_bias"  # A whole name, with no `.weight`.
    expert: str = "mlp.experts.{}.{}"
    shared_expert: str = "mlp.shared_experts.{}"


class StoredTensor(NamedTuple):
    name: str
    shape: Shape
    parameter: str  # The transformer's parameter, which may fuse several stored tensors.
    part: tuple[int | slice, ...] = ()  # An index into that parameter.

    @property
    def first_row(self) -> int:
        """The tensor's first row in its parameter."""
        return next((rows.start for rows in self.part if isinstance(rows, slice)), 0)


def stored_tensors(config: "TransformerConfig") -> Iterator[StoredTensor]:
    yield from config.table_tensors()
    for layer in range(config.n_layers):
        yield from config.layer_tensors(layer)


def table_tensors(config: "TransformerConfig") -> Iterator[StoredTensor]:
    """Yield the embedding, the final norm and the head."""
    names, table = config.tensor_names, (config.embedding_size, config.d_model)
    yield StoredTensor(f"{names.embedding}.weight", table, "wte.weight")
    yield StoredTensor(f"{names.final_norm}.weight", (config.d_model,), "ln_f")
    if not config.tied_head:
        yield StoredTensor(f"{names.head}.weight", table, "head.weight")


def layer_tensors(config: "TransformerConfig", layer: int) -> Iterator[StoredTensor]:
    prefix = config.tensor_names.layer.format(layer)
    for name, shape, parameter, part in (*_attention(config), *_feed_forward(config, layer)):
        yield StoredTensor(f"{prefix}.{name}", shape, f"blocks.{layer}.{parameter}", part)


def _attention(config: "TransformerConfig") -> Iterator[StoredTensor]:
    names, width = config.tensor_names, config.d_model
    yield StoredTensor(f"{names.attention_norm}.weight", (width,), "attn_norm")
    sizes = config.qkv_widths if len(names.qkv) == 3 else [sum(config.qkv_widths)]
    for name, size, rows in zip(names.qkv, sizes, row_slices(sizes), strict=True):
        yield StoredTensor(f"{name}.weight", (size, width), "qkv.weight", (rows,))
        if config.qkv_bias:
            yield StoredTensor(f"{name}.bias", (size,), "qkv.bias", (rows,))
    for index, name in enumerate(names.qk_norms if config.qk_norm else ()):
        yield StoredTensor(f"{name}.weight", (config.head_size,), "qk_norm", (index,))
    yield StoredTensor(f"{names.attention_out}.weight", (width, config.qkv_widths[0]), "attn_out.weight")


def _feed_forward(config: "TransformerConfig", layer: int) -> Iterator[StoredTensor]:
    names, width, experts = config.tensor_names, config.d_model, config.experts_in(layer)
    yield StoredTensor(f"{names.mlp_norm}.weight", (width,), "ff_norm")
    dense = [(names.shared_expert if experts else names.mlp).format(part) for part in names.mlp_parts]
    yield from mlp_tensors(dense, width, config.dense_width(layer), "gate_up.weight", "ff_out.weight")
    if experts:
        yield StoredTensor(f"{names.router}.weight", (experts.count, width), "experts.router")
        yield StoredTensor(names.router_bias, (experts.count,), "experts.bias")
        for expert in range(experts.count):
            own = [names.expert.format(expert, part) for part in names.mlp_parts]
            yield from mlp_tensors(own, width, experts.width, "experts.gate_up", "experts.down", expert)


def mlp_tensors(
    names: Sequence[str], width: int, inner: int, gate_up: str, down: str, *expert: int
) -> Iterator[StoredTensor]:
    for name, rows in zip(names[:2], row_slices([inner, inner]), strict=True):
        yield StoredTensor(f"{name}.weight", (inner, width), gate_up, (*expert, rows))
    yield StoredTensor(f"{names[2]}.weight", (width, inner), down, expert)


def row_slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]
