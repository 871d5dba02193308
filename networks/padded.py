"""LLaDA on a padded batch, without slots or tuned kernels: the plain loop that benchmarks compare with."""

from torch import Tensor
from torch.nn import functional

from .actor import Reading
from .kernels.plain import PlainKernels
from .llada import LLaDA
from .rotary import rotary_table, rotate


class _PaddedAttention:
    def __init__(self, heads: int, table_rows: Tensor, present: Tensor | None) -> None:
        self.heads = heads
        self.table_rows = table_rows
        self.mask = None if present is None else present[:, None, None, :]

    def store(self, layer: int, qkv: Tensor) -> Tensor:
        queries, keys, self.values = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        self.keys = rotate(keys, self.table_rows)
        return rotate(queries, self.table_rows)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        by_head = [each.transpose(1, 2) for each in (queries, self.keys, self.values)]
        mixed = functional.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], attn_mask=self.mask)
        return mixed.transpose(1, 2).flatten(2)


def padded_forward(model: LLaDA, ids: Tensor, present: Tensor | None = None, table: Tensor | None = None) -> Reading:
    """Features [batch, length, width] for `model.head`, and a critic's hidden states, from ids [batch, length].

    `present` is False at padding. `table` is a `rotary_table` that is long enough, to save building one.
    """
    config, kernels, length = model.config, PlainKernels(), ids.shape[1]
    if table is None:
        table = rotary_table(length, config.head_size, config.rope_theta, ids.device)
    attention = _PaddedAttention(config.n_heads, table[:length], present)
    residual, queries, middle = model.encode(ids, attention, kernels)
    features = model.finish(residual, queries, attention, kernels)
    return Reading(features, model.hidden(ids, middle, features))
