"""Who runs in the next pass. No tensors here: only counts of tokens and ranges of cache slots."""

from bisect import insort
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, Protocol, TypeVar

from acdir_server.engine.kv_cache.slot_ranges import SlotRanges

TURN_PASSES = 256  # After this many passes, a sequence gives up its place to one that waits.
_LEAST_SERVED_EVERY = 4  # One pass in so many starts with the requests that have had the fewest.
_PASSES_TO_REGROW = 16


class Schedulable(Protocol):
    cache_slots: int

    @property
    def cost(self) -> int:
        """The tokens of its next pass."""

    @property
    def relies_on_cache(self) -> bool:
        """Whether its next pass reads what earlier ones cached."""


Work = TypeVar("Work", bound=Schedulable)


@dataclass
class Seat:
    """A sequence's place among the running ones. It keeps this record while it is paused."""

    request: Hashable
    arrival: int  # Counts the sequences that were seated before this one first was.
    first_slot: int = 0
    passes: int = 0
    turn_began: int = 0  # `passes` when it was last seated.
    holds_cache: bool = False


class Scheduler(Generic[Work]):
    """Under overload most of the work goes to the oldest sequences, and a fixed share to the least served requests.

    Sharing evenly would make a whole burst end together, after every client's time-out. Serving only the oldest would
    let long requests starve short ones.
    """

    def __init__(self, max_batch_size: int, max_batch_tokens: int, cache_slots: int, rotate: bool = False) -> None:
        """`rotate` is that of `SlotRanges`."""
        self.max_batch_size = max_batch_size
        self.max_batch_tokens = max_batch_tokens
        self.cache = SlotRanges(cache_slots, rotate)
        self.running: dict[Work, Seat] = {}
        self.waiting_count = 0  # Paused sequences too.
        self._waiting: OrderedDict[Hashable, deque[Work]] = OrderedDict()  # Requests take turns at being admitted.
        self._paused: list[tuple[Work, Seat]] = []  # Oldest first.
        self._unfinished: Counter[Hashable] = Counter()  # Sequences, by request.
        self._served: Counter[Hashable] = Counter()  # The passes of all its sequences, by request.
        self._arrivals = self._pauses = 0
        self._owed_to_newcomer = False
        self._last_failed: set[Work] = set()  # Those of the last failed pass that have not ended.
        self._suspects: set[Work] = set()  # Those of them that have not run well since.
        self._pass_limit = max_batch_size  # Sequences in one pass; lower for a while after a failure.
        self._good_passes = 0

    def __iter__(self) -> Iterator[Work]:
        yield from self.running
        yield from (work for work, _ in self._paused)
        for queue in self._waiting.values():
            yield from queue

    def add(self, work: Work, request: Hashable) -> None:
        self._waiting.setdefault(request, deque()).append(work)
        self._unfinished[request] += 1
        self.waiting_count += 1

    def remove(self, work: Work) -> Seat:
        """Take out a running sequence."""
        seat = self.running.pop(work)
        self._release_cache(work, seat)
        self._forget(work, seat.request)
        return seat

    def preempt(self, work: Work) -> None:
        """Pause a running sequence, and free its cache."""
        self._release_cache(work, self.running[work])
        self._pause(work)

    def remove_request(self, request: Hashable) -> list[Work]:
        seated = [work for work, seat in self.running.items() if seat.request == request]
        for work in seated:
            self.remove(work)
        paused = [(work, seat) for work, seat in self._paused if seat.request == request]
        self._paused = [(work, seat) for work, seat in self._paused if seat.request != request]
        for work, seat in paused:
            self._release_cache(work, seat)
        waiting = [*(work for work, _ in paused), *self._waiting.pop(request, ())]
        for work in waiting:
            self._forget(work, request)
        self.waiting_count -= len(waiting)
        return seated + waiting

    def schedule(self, ready: Callable[[Work], bool] | None = None) -> list[Work]:
        """The next pass: what fits the token budget, or alone the one sequence that does not.

        A running sequence for which `ready` is false is left out.
        """
        self._admit()
        self._admit_new_requests()
        least_served_first = (self._good_passes + 1) % _LEAST_SERVED_EVERY == 0

        def rank(work: Work) -> tuple[int, ...]:
            seat = self.running[work]
            served = (self._served[seat.request], seat.passes) if least_served_first else ()
            return work not in self._suspects, *served, seat.arrival

        batch: list[Work] = []
        room = self.max_batch_tokens
        for work in filter(ready, sorted(self.running, key=rank)):
            cost = work.cost
            if cost <= room or not batch:
                batch.append(work)
                room -= cost
                if room <= 0 or len(batch) == self._pass_limit:
                    break
        return batch

    def succeeded(self, batch: list[Work]) -> None:
        for work in batch:
            seat = self.running[work]
            seat.passes += 1
            self._served[seat.request] += 1
        self._suspects.difference_update(batch)
        self._good_passes += 1
        if self._good_passes % _PASSES_TO_REGROW == 0:
            self._pass_limit = min(self._pass_limit + 1 + self._pass_limit // 4, self.max_batch_size)

    def failed(self, batch: list[Work]) -> None:
        """Halve the next pass. The batch goes first, so whatever broke it soon runs alone."""
        self._pass_limit = max(len(batch) // 2, 1)
        self._last_failed, self._suspects = set(batch), set(batch)
        self._good_passes = 0

    def _forget(self, work: Work, request: Hashable) -> None:
        self._unfinished[request] -= 1
        if not self._unfinished[request]:
            del self._unfinished[request], self._served[request]
        self._suspects.discard(work)
        if work in self._last_failed:
            self._last_failed.remove(work)
            if not self._last_failed:  # The cause has gone with them.
                self._pass_limit = self.max_batch_size

    def _release_cache(self, work: Work, seat: Seat) -> None:
        if seat.holds_cache:
            self.cache.give_back(seat.first_slot, work.cache_slots)
            seat.holds_cache = False

    def _admit(self) -> None:
        # Whoever is next holds up the rest until it fits, or large sequences would wait for ever behind small ones.
        while self.waiting_count:
            is_newcomer = bool(self._waiting) and (self._owed_to_newcomer or not self._paused)
            work, seat = self._next_newcomer() if is_newcomer else self._paused[0]
            lacks_cache = not seat.holds_cache and self.cache.find(work.cache_slots) is None
            if not lacks_cache and len(self.running) < self.max_batch_size:
                self._seat_newcomer(work, seat) if is_newcomer else self._resume(0)
                self._owed_to_newcomer = False
            elif not (self._pause_one(lacks_cache) or self._resume_cache_holder()):
                return

    def _admit_new_requests(self) -> None:
        """While one request holds most seats, give one of them to each waiting request that has had no pass."""
        if not self._waiting or len(self.running) < self.max_batch_size:
            return
        seats = Counter(seat.request for seat in self.running.values())
        [(largest, _)] = seats.most_common(1)
        new = (request for request in self._waiting if not seats[request] and not self._served[request])
        spare = max(seats[largest] - max(self.max_batch_size // 2, 1), 0)
        for request in list(islice(new, spare)):
            work = self._waiting[request][0]
            if self.cache.find(work.cache_slots) is None:
                return
            self._pause(next(each for each in reversed(self.running) if self.running[each].request == largest))
            self._seat_newcomer(work, Seat(request, self._arrivals))

    def _pause(self, work: Work) -> None:
        insort(self._paused, (work, self.running.pop(work)), key=lambda paused: paused[1].arrival)
        self.waiting_count += 1

    def _next_newcomer(self) -> tuple[Work, Seat]:
        request, queue = next(iter(self._waiting.items()))
        return queue[0], Seat(request, self._arrivals)

    def _seat_newcomer(self, work: Work, seat: Seat) -> None:
        self._seat(work, seat)
        self._arrivals += 1
        self._waiting[seat.request].popleft()
        self._waiting.move_to_end(seat.request)
        if not self._waiting[seat.request]:
            del self._waiting[seat.request]

    def _resume(self, index: int) -> None:
        self._seat(*self._paused.pop(index))

    def _resume_cache_holder(self) -> bool:
        """A paused sequence can give up its cache only by running on."""
        holders = [index for index, (_, seat) in enumerate(self._paused) if seat.holds_cache]
        if resumed := bool(holders) and len(self.running) < self.max_batch_size:
            self._resume(holders[0])
        return resumed

    def _seat(self, work: Work, seat: Seat) -> None:
        if work.cache_slots and not seat.holds_cache:
            seat.first_slot, seat.holds_cache = self.cache.take(work.cache_slots) or 0, True
        seat.turn_began = seat.passes
        self.running[work] = seat
        self.waiting_count -= 1

    def _pause_one(self, for_cache: bool) -> bool:
        """Pause a sequence that has had its turn. It keeps its cache if it still needs that.

        The seats that pausing frees go in turn to a newcomer and to the oldest paused sequence. A seat that is freed
        by an ending always goes to the oldest.
        """
        for work, seat in self.running.items():
            if seat.passes - seat.turn_began < TURN_PASSES:
                continue
            frees_cache = seat.holds_cache and not work.relies_on_cache
            if for_cache and not frees_cache:
                continue
            if not self._owed_to_newcomer:
                self._pauses = self._pauses + 1 if self._paused else 0
                self._owed_to_newcomer = self._pauses % 2 == 0
            if frees_cache:
                self._release_cache(work, seat)
            self._pause(work)
            return True
        return False
