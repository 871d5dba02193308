"""Computing a prompt's first blocks once for all requests that begin with them. Only a block-causal cache allows it."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np

from acdir_server.decoding.algorithms.base import DecodingAlgorithm
from acdir_server.decoding.cache import CausalCache

_REMEMBERED = 64  # Prompts of requests that have ended. Every new request is compared with them all.


@dataclass(eq=False)
class _Entry:
    tokens: np.ndarray  # Whole blocks of a prompt.
    salt: str | None
    first_slot: int
    cache: CausalCache  # It says how many have been computed so far.
    owner: DecodingAlgorithm | None  # None once the slots are free, though nothing has overwritten them yet.


class PrefixCache:
    """Each sequence keeps its own contiguous slots, so a shared prefix is copied, which costs far less than a pass."""

    def __init__(self, copy: Callable[[int, int, int], None]) -> None:
        """`copy` takes the source's first slot, the target's, and a length."""
        self._copy = copy
        self._entries: list[_Entry] = []

    def begin(self, work: DecodingAlgorithm, first_slot: int, running: Container[DecodingAlgorithm]) -> bool:
        """Before the first pass into a work's empty cache, give it the longest prefix that is there.

        False means that it should wait, because a running work is about to compute more of its prompt.
        """
        cache = work.cache
        if not isinstance(cache, CausalCache):
            return True
        # A guided sequence has a twin with another prompt, so it shares nothing.
        tokens = np.array(work.job.prompt.ids[: cache.prompt_blocks_stop if work.copies == 1 else 0], np.int32)
        source, ready, promised = 0, 0, 0
        for entry in self._entries:
            if entry.cache.block_length == cache.block_length and entry.salt == work.job.settings.cache_salt:
                shared = _common_length(tokens, entry.tokens) // cache.block_length * cache.block_length
                if min(shared, entry.cache.valid) > ready:
                    source, ready = entry.first_slot, min(shared, entry.cache.valid)
                if entry.owner in running:
                    promised = max(promised, shared)
        if promised > ready:
            return False
        if ready:
            self._copy(source, first_slot, ready)
            work.take_prefix(ready)
        self.forget(first_slot, first_slot + work.cache_slots)
        if len(tokens):
            self._entries.append(_Entry(tokens, work.job.settings.cache_salt, first_slot, cache, work))
        return True

    def end(self, work: DecodingAlgorithm) -> None:
        for entry in self._entries:
            if entry.owner is work:
                entry.owner = None
        for entry in [entry for entry in self._entries if entry.owner is None][:-_REMEMBERED]:
            self._entries.remove(entry)

    def forget(self, start: int, stop: int) -> None:
        """These slots are about to be overwritten."""
        self._entries = [
            entry
            for entry in self._entries
            if entry.first_slot >= stop or entry.first_slot + len(entry.tokens) <= start
        ]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
