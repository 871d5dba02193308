"""Chooses the requests of the next pass. It counts tokens and pages, and holds no tensors."""

from bisect import insort
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from itertools import islice

from acdir_server.engine.kv_cache.manager import KVCacheManager
from acdir_server.engine.request import Request

TURN_PASSES = 256  # After this many passes, a request gives its place in the batch to one that waits.
_LEAST_SERVED_EVERY = 4  # One pass in so many starts with the groups that have had the fewest passes.
_PASSES_TO_REGROW = 16


class Scheduler:
    """Under overload most passes go to the oldest requests, and a fixed share to the least served groups.

    Sharing evenly would make a whole burst end together, after every client's time-out. Serving only the oldest would
    let long requests starve short ones.
    """

    def __init__(self, max_batch_size: int, max_batch_tokens: int, cache: KVCacheManager) -> None:
        self.max_batch_size = max_batch_size
        self.max_batch_tokens = max_batch_tokens
        self.cache = cache
        self.running: dict[Request, None] = {}  # An ordered set.
        self.waiting_count = 0  # Preempted requests count too.
        self._waiting: OrderedDict[str, deque[Request]] = OrderedDict()  # Groups take turns at being admitted.
        self._preempted: list[Request] = []  # The oldest first.
        self._unfinished: Counter[str] = Counter()  # Requests, by group.
        self._served: Counter[str] = Counter()  # The passes of all its requests, by group.
        self._arrivals = self._preemptions = 0
        self._new_request_is_next = False
        self._last_failed: set[Request] = set()  # The requests of the last failed pass that have not ended.
        self._suspects: set[Request] = set()  # The part of `_last_failed` that has had no good pass since.
        self._pass_limit = max_batch_size  # Requests in one pass; lower for a while after a failure.
        self._good_passes = 0

    def __iter__(self) -> Iterator[Request]:
        yield from (*self.running, *self._preempted)
        for queue in self._waiting.values():
            yield from queue

    def add(self, request: Request) -> None:
        self._waiting.setdefault(request.group, deque()).append(request)
        self._unfinished[request.group] += 1
        self.waiting_count += 1

    def remove(self, request: Request) -> None:
        """Remove a running request."""
        del self.running[request]
        self._forget(request)

    def remove_group(self, group: str) -> list[Request]:
        running = [request for request in self.running if request.group == group]
        waiting = [*(request for request in self._preempted if request.group == group), *self._waiting.pop(group, ())]
        self._preempted = [request for request in self._preempted if request.group != group]
        self.waiting_count -= len(waiting)
        for request in running:
            self.remove(request)
        for request in waiting:
            self._forget(request)
        return running + waiting

    def schedule(self) -> list[Request]:
        """Return the requests that fit the token budget, or alone the one request that exceeds it."""
        if self.waiting_count:
            self.cache.free_drafts()
            self._admit()
            self._admit_new_groups()
        least_served_first = (self._good_passes + 1) % _LEAST_SERVED_EVERY == 0

        def rank(request: Request) -> tuple[int, ...]:
            served = (self._served[request.group], request.scheduled_passes) if least_served_first else ()
            return request not in self._suspects, *served, request.arrival

        batch: list[Request] = []
        room = self.max_batch_tokens
        for request in sorted(self.running, key=rank):
            if request not in self.running or not self.cache.take_prefix(request, self.running):
                continue
            cost = request.algorithm.cost
            if (cost <= room or not batch) and self._grow_cache(request, batch):
                batch.append(request)
                room -= cost
                if room <= 0 or len(batch) == self._pass_limit:
                    break
        return batch

    def succeeded(self, batch: list[Request]) -> None:
        for request in batch:
            request.scheduled_passes += 1
            self._served[request.group] += 1
        self._suspects.difference_update(batch)
        self._good_passes += 1
        if self._good_passes % _PASSES_TO_REGROW == 0:
            self._pass_limit = min(self._pass_limit + 1 + self._pass_limit // 4, self.max_batch_size)

    def failed(self, batch: list[Request]) -> None:
        """Halve the next pass. The failed batch goes first, so the request that broke it soon runs alone."""
        self._pass_limit = max(len(batch) // 2, 1)
        self._last_failed, self._suspects = set(batch), set(batch)
        self._good_passes = 0

    def _forget(self, request: Request) -> None:
        self.cache.free(request)
        self._unfinished[request.group] -= 1
        if not self._unfinished[request.group]:
            del self._unfinished[request.group], self._served[request.group]
        self._suspects.discard(request)
        if request in self._last_failed:
            self._last_failed.remove(request)
            if not self._last_failed:  # The cause of the failure has gone with them.
                self._pass_limit = self.max_batch_size

    def _grow_cache(self, request: Request, batch: list[Request]) -> bool:
        """Get the pages for a request's next pass, if need be from drafts, preempted requests or younger ones."""
        while not self.cache.allocate(request):
            if self.cache.free_drafts():
                continue
            younger = [other for other in self.running if other.arrival > request.arrival and other not in batch]
            holders = [other for other in self._preempted if other.page_tables] or younger
            if not holders:
                return False
            victim = max(holders, key=lambda other: other.arrival)
            if victim in self.running:
                self._preempt(victim)
            self.cache.free(victim)
            victim.algorithm.reset_cache()  # Only exact caches grow, so computing its keys again changes no token.
        return True

    def _admit(self) -> None:
        # The next request holds up the rest until it fits, or a large one would wait for ever behind small ones.
        while self.waiting_count:
            is_new = bool(self._waiting) and (self._new_request_is_next or not self._preempted)
            request = next(iter(self._waiting.values()))[0] if is_new else self._preempted[0]
            has_place = len(self.running) < self.max_batch_size
            if has_place and self._allocate(request):
                self._start(request) if is_new else self._resume(request)
                self._new_request_is_next = False
            elif not (self._end_a_turn(for_cache=has_place) or self._resume_cache_holder()):
                return

    def _admit_new_groups(self) -> None:
        """While one group holds most of the batch, give one of its places to each group that has had no pass."""
        if not self._waiting or len(self.running) < self.max_batch_size:
            return
        places = Counter(request.group for request in self.running)
        [(largest, count)] = places.most_common(1)
        new_groups = (group for group in self._waiting if not places[group] and not self._served[group])
        for group in list(islice(new_groups, max(count - max(self.max_batch_size // 2, 1), 0))):
            if not self._allocate(request := self._waiting[group][0]):
                return
            self._preempt(next(other for other in reversed(self.running) if other.group == largest))
            self._start(request)

    def _allocate(self, request: Request) -> bool:
        """Where caches grow, a page stays spare for each running request, or the new one would soon be preempted."""
        grows = request.algorithm.cache.exact and not request.page_tables
        return self.cache.allocate(request, len(self.running) * grows)

    def _start(self, request: Request) -> None:
        queue = self._waiting.pop(request.group)
        queue.popleft()
        if queue:
            self._waiting[request.group] = queue
        request.arrival, self._arrivals = self._arrivals, self._arrivals + 1
        self._run(request)

    def _resume(self, request: Request) -> None:
        self._preempted.remove(request)
        self._run(request)

    def _run(self, request: Request) -> None:
        request.turn_began, self.running[request] = request.scheduled_passes, None
        self.waiting_count -= 1

    def _preempt(self, request: Request) -> None:
        del self.running[request]
        insort(self._preempted, request, key=lambda other: other.arrival)
        self.waiting_count += 1

    def _resume_cache_holder(self) -> bool:
        """Resume a preempted request that has kept its cache, since it frees that only by running on."""
        holder = next((request for request in self._preempted if request.page_tables), None)
        if holder is None or len(self.running) == self.max_batch_size:
            return False
        self._resume(holder)
        return True

    def _end_a_turn(self, for_cache: bool) -> bool:
        """Preempt a request that has had its turn. It keeps its cache if its next pass reads that.

        The places that this frees go alternately to a new request and to the oldest preempted one. A place that is
        freed by a finished request always goes to the oldest.
        """
        for request in self.running:
            if request.scheduled_passes - request.turn_began < TURN_PASSES:
                continue
            frees_cache = bool(request.page_tables) and not request.algorithm.relies_on_cache
            if for_cache and not frees_cache:
                continue
            if not self._new_request_is_next:
                self._preemptions = self._preemptions + 1 if self._preempted else 0
                self._new_request_is_next = self._preemptions % 2 == 0
            if frees_cache:
                self.cache.free(request)
            self._preempt(request)
            return True
        return False
