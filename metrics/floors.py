"""The hardware floor of a workload: the time of its matrix products, its attention and its output head alone."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Work = Callable[[], object]
_FULL_BATCH = 8  # Whole sequences in a pass that is large enough to reach the card's best rate.
_TIMED_SECONDS = 0.25


class Pass(NamedTuple):
    """One pass of one request."""

    queries: int
    keys: int
    rows: int  # The block's positions, for which the output head runs.


def graph_seconds(work: Work) -> float:
    """Return the median time of `work`, replayed from a CUDA graph so that no launch counts."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    times: list[float] = []
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin()
        work()
        graph.capture_end()
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        while len(times) < 3 or (sum(times) < _TIMED_SECONDS and len(times) < 50):
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop) / 1000)
    return statistics.median(times)


class Floors:
    """Measures each part once, on the current GPU. `products(tokens)` gives the work of all layers' products."""

    def __init__(
        self,
        products: Callable[[int], Work],
        head: Tensor,
        layers: int,
        heads: int,
        key_heads: int = 0,
        head_size: int = 0,
    ) -> None:
        self._head = head
        self._layers = layers
        self._key_heads = key_heads or heads
        self._group = heads // self._key_heads
        self._head_size = head_size or head.shape[1] // heads
        self.products = functools.cache(lambda tokens: graph_seconds(products(tokens)))
        self.attention = functools.cache(self._attention)
        self.head = functools.cache(self._head_seconds)

    def in_step(self, passes: Iterable[Pass], clients: int) -> float:
        """Return the seconds for `clients` equal, concurrent requests under ideal batching."""
        key_counts = defaultdict(list)  # Attention's time is linear in the keys, so similar passes share one timing.
        for queries, keys, rows in passes:
            key_counts[queries, rows, queries < keys].append(keys)
        seconds = 0.0
        for (queries, rows, cached), counts in key_counts.items():
            batch, keys = clients if cached else min(clients, _FULL_BATCH), round(statistics.mean(counts))
            layers = clients / batch * (self.products(batch * queries) + self.attention(batch, queries, keys))
            seconds += len(counts) * (layers + self.head(clients * rows))
        return seconds

    def saturated(self, passes: Iterable[Pass]) -> float:
        """Return the seconds for any mix of passes, if every part ran at the rate of a large batch."""
        tokens = _FULL_BATCH * 768
        per_token, per_row = self.products(tokens) / tokens, self.head(1024) / 1024
        per_pair = self.attention(_FULL_BATCH, 768, 768) / (tokens * 768)
        per_key = self.attention(32, 32, 768) / (32 * 768)  # Few queries are bound by reading the keys.
        return sum(
            queries * per_token + keys * max(queries * per_pair, per_key) + rows * per_row
            for queries, keys, rows in passes
        )

    def _attention(self, requests: int, queries: int, keys: int) -> float:
        """Time the faster of FlashAttention and cuDNN. Query heads that share a key head are stacked as its rows."""
        lengths = (queries * self._group, keys, keys)
        query, key, value = (self._normal(requests, self._key_heads, rows, self._head_size) for rows in lengths)
        times = []
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            with sdpa_kernel(backend), suppress(RuntimeError):  # This card or dtype lacks the backend.
                functional.scaled_dot_product_attention(query, key, value)
                once = functools.partial(functional.scaled_dot_product_attention, query, key, value)
                times.append(graph_seconds(in_turn([once] * self._layers)))
            if len(times) == 2:
                break
        return min(times)

    def _head_seconds(self, rows: int) -> float:
        return graph_seconds(functools.partial(functional.linear, self._normal(rows, self._head.shape[1]), self._head))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._head.dtype, device=self._head.device)


def in_turn(parts: Sequence[Work]) -> Work:
    def run() -> None:
        for part in parts:
            part()

    return run
