"""Letting guessed canvases ride on a pass, while there is room in it and in the cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from acdir_server.decoding.algorithms.base import DecodingAlgorithm
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.drafts import Draft, drafts
from acdir_server.decoding.policy import Policy
from acdir_server.engine.scheduler import Scheduler

# Reading the weights takes as long as computing about this many tokens. Beyond it, guesses take time from real work.
_NEARLY_FREE_TOKENS = 160


@dataclass
class _Replica:
    """A copy of a sequence's cache, in which one guess writes its own keys."""

    first_slot: int
    stale: range  # The positions at which it may differ from the sequence's own.


class Rider(NamedTuple):
    draft: Draft
    first_slot: int


class Speculator:
    """Replicas are borrowed from the free cache, and given back as soon as any work waits."""

    def __init__(
        self,
        scheduler: Scheduler[DecodingAlgorithm],
        policies: Mapping[str, Policy],
        copy: Callable[[int, int, int], None],
        on_overwrite: Callable[[int, int], None],
    ) -> None:
        """`copy` takes the source's first slot, the target's, and a length. `on_overwrite` takes a range of slots."""
        self._scheduler, self._policies = scheduler, policies
        self._copy, self._on_overwrite = copy, on_overwrite
        self._replicas: dict[DecodingAlgorithm, list[_Replica]] = {}

    def make_room(self) -> None:
        if self._scheduler.waiting_count:
            for work in list(self._replicas):
                self.end(work)

    def end(self, work: DecodingAlgorithm) -> None:
        for replica in self._replicas.pop(work, ()):
            self._scheduler.cache.give_back(replica.first_slot, work.cache_slots)

    def riders(self, batch: list[DecodingAlgorithm]) -> dict[DecodingAlgorithm, list[Rider]]:
        """The guesses for the next pass, in the order of their steps, with their caches brought up to date."""
        wanting = [each for each in batch if isinstance(each, MaskedDiffusion) and each.speculates]
        if not wanting:
            return {}
        scheduler, riders = self._scheduler, dict[DecodingAlgorithm, list[Rider]]()
        alone = len(scheduler.running) == 1
        room = scheduler.max_batch_tokens if alone else min(scheduler.max_batch_tokens, _NEARLY_FREE_TOKENS)
        room = 0 if scheduler.waiting_count else room - sum(work.cost for work in batch)
        for done, sequence in enumerate(wanting):
            most = min(sequence.settings.speculate, max(room, 0) // sequence.cost)
            most = min(most, -(-most // (len(wanting) - done)))  # The others get their share.
            own = list(islice(drafts(sequence, self._policies[sequence.policy.name]), most))
            replicas = self._borrow(sequence, len(own))
            for index, replica in enumerate(self._replicas.get(sequence, ())):
                self._refresh(sequence, replica, used=index < len(replicas))
            riders[sequence] = [Rider(draft, each.first_slot) for draft, each in zip(own, replicas, strict=False)]
            room -= len(replicas) * sequence.cost
        return {work: own for work, own in riders.items() if own}

    def adopt(self, sequence: DecodingAlgorithm, rider: Rider) -> None:
        """The rider's output was the last to be applied, so its keys are now the sequence's own."""
        written, coming = _written(rider.draft), _written(sequence)
        if coming.start > written.start or coming.stop < written.stop:
            self._copy_positions(sequence, rider.first_slot, self._scheduler.running[sequence].first_slot, written)

    def _borrow(self, sequence: DecodingAlgorithm, count: int) -> list[_Replica]:
        replicas = self._replicas.setdefault(sequence, []) if count else []
        while len(replicas) < count and (slot := self._scheduler.cache.take(sequence.cache_slots)) is not None:
            self._on_overwrite(slot, slot + sequence.cache_slots)
            replicas.append(_Replica(slot, range(sequence.cache_slots)))
        return replicas[:count]

    def _refresh(self, sequence: DecodingAlgorithm, replica: _Replica, used: bool) -> None:
        """Before each pass of the sequence. A guess needs the keys that it attends to and does not write."""
        written, stale = _written(sequence), replica.stale
        if not used:
            replica.stale = range(min(stale.start, written.start), max(stale.stop, written.stop))
            return
        before = range(stale.start, min(stale.stop, written.start))
        after = range(max(stale.start, written.stop), min(stale.stop, sequence.segments[0].seen))
        for positions in filter(None, (before, after)):
            self._copy_positions(sequence, self._scheduler.running[sequence].first_slot, replica.first_slot, positions)
        replica.stale = written

    def _copy_positions(self, sequence: DecodingAlgorithm, source: int, target: int, positions: range) -> None:
        for segment in sequence.segments:
            first = (segment.cache_offset or 0) + positions.start
            self._copy(source + first, target + first, len(positions))


def _written(work: DecodingAlgorithm | Draft) -> range:
    segment = work.segments[0]
    return range(segment.start + segment.unstored, segment.stop)
