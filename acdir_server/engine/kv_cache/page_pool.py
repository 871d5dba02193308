"""Reference counts for the pages of one cache. A page is named by its first slot."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable

from acdir_server.networks.card import PAGE_SIZE


class PagePool:
    """A page is free, held by requests, or evictable: held by none, but kept for a cached prefix."""

    def __init__(self, first_slot: int, slots: int, cached: Container[int]) -> None:
        """`cached` has the pages to keep after their last release."""
        self.size = slots - slots % PAGE_SIZE
        self._cached = cached
        self._free = list(range(first_slot, first_slot + self.size, PAGE_SIZE))  # A heap, so pages tend to be adjacent.
        self._holders: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # The oldest first.

    @property
    def used(self) -> int:
        """The slots that requests hold."""
        return len(self._holders) * PAGE_SIZE

    @property
    def available(self) -> int:
        """The number of pages that `take` can still give."""
        return len(self._free) + len(self._evictable)

    def take(self, evict: Callable[[int], None]) -> int:
        """Return a page with one holder. If none is free, `evict` gets the oldest evictable page to `discard`."""
        if not self._free:
            evict(next(iter(self._evictable)))
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._evictable.pop(page, None)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._cached:
                    self._evictable[page] = None
                else:
                    heapq.heappush(self._free, page)

    def discard(self, page: int) -> None:
        """Free a page that is no longer cached, unless a request holds the page."""
        if page in self._evictable:
            del self._evictable[page]
            heapq.heappush(self._free, page)
