"""The physical limit of a workload: the least time in which a card can read its bytes and do its operations."""

from collections.abc import Sequence
from typing import NamedTuple


class Pass(NamedTuple):
    """One pass of one request."""

    queries: int
    keys: int
    rows: int  # The block's positions, for which the output head runs.


class CardRates(NamedTuple):
    bytes_per_s: float
    operations_per_s: float  # In the model's dtype.
    operations_per_s_8_bits: float


class ModelCosts(NamedTuple):
    """Sums over all layers. An operation is a multiplication or an addition."""

    dense_bytes: int  # With the output head.
    expert_bytes: int
    expert_share: float  # Of the routed experts, those that one token takes.
    bytes_per_key: int
    operations_per_token: int
    operations_per_pair: int  # Of a query and a key.
    operations_per_row: int
    is_quantized: bool


def limit_seconds(requests: Sequence[Sequence[Pass]], clients: int, model: ModelCosts, card: CardRates) -> float:
    """Return the limit for requests that run `clients` at a time, if all that run share each reading of the weights."""
    passes = [each for request in requests for each in request]
    if clients == 1:
        return sum(_overlapped_seconds([each], 1, model, card) for each in passes)
    return _overlapped_seconds(passes, max(len(passes) / clients, *map(len, requests)), model, card)


def _overlapped_seconds(passes: Sequence[Pass], batches: float, model: ModelCosts, card: CardRates) -> float:
    """Return the longer of the times for reading and for arithmetic. Tokens are taken to pick experts at random."""
    tokens, keys, rows = map(sum, zip(*passes, strict=True))
    touched = 1 - (1 - model.expert_share) ** (tokens / batches)
    read = batches * (model.dense_bytes + touched * model.expert_bytes) + keys * model.bytes_per_key
    unquantized = model.operations_per_pair * sum(each.queries * each.keys for each in passes)
    unquantized += model.operations_per_row * rows
    products_rate = card.operations_per_s_8_bits if model.is_quantized else card.operations_per_s
    arithmetic = tokens * model.operations_per_token / products_rate + unquantized / card.operations_per_s
    return max(read / card.bytes_per_s, arithmetic)
