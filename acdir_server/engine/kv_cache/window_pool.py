"""Who holds which pages of the sliding layers' cache. A request holds only the pages that its window still reaches."""

from collections.abc import Callable

from acdir_server.engine.kv_cache.page_pool import PagePool
from acdir_server.engine.request import Request
from acdir_server.networks.card import PAGE_SIZE, ActorCard, pages_for


class WindowPool:
    """A page of a prompt is linked to the prefix tree's page for the same tokens, and kept until it is needed.

    So a cached prefix serves only up to a length whose window is still here.
    """

    def __init__(self, card: ActorCard, first_slot: int, slots: int, copy: Callable[[int, int, int], None]) -> None:
        self._window, self._copy = card.sliding_window, copy
        self._most_requests = slots // card.window_slots()
        self._admitted: set[Request] = set()
        self._by_tree_page: dict[int, int] = {}
        self._tree_pages: dict[int, int] = {}  # The inverse.
        self._pool = PagePool(first_slot, slots, self._tree_pages)

    @property
    def used(self) -> int:
        """The slots that requests hold."""
        return self._pool.used

    def admit(self, request: Request) -> bool:
        """Return whether one more request's window fits, and count the request if so."""
        if len(self._admitted) < self._most_requests:
            self._admitted.add(request)
        return request in self._admitted

    def usable(self, length: int, tree_pages: list[int]) -> int:
        """Return how much of a match in the tree has its window here. A partial page also needs a page to copy to."""
        has_spare = self._pool.available > len(self._reach(length, length))
        whole = range(length - length % PAGE_SIZE, 0, -PAGE_SIZE)
        for stop in (length, *whole) if has_spare else whole:
            reach = self._reach(stop - stop % PAGE_SIZE, stop)
            if all(tree_pages[index] in self._by_tree_page for index in reach):
                return stop
        return 0

    def share(self, request: Request, length: int, tree_pages: list[int]) -> None:
        """Give a request that has computed nothing the window before `length`, which must be `usable`."""
        before, whole = request.window_pages, length - length % PAGE_SIZE
        request.window_pages = {index: self._by_tree_page[tree_pages[index]] for index in self._reach(whole, length)}
        self._pool.hold(request.window_pages.values())
        self._pool.release(before.values())
        if length > whole:
            source, target = request.window_pages[whole // PAGE_SIZE], self._pool.take(self._evict)
            self._copy(source, target, length - whole)
            request.window_pages[whole // PAGE_SIZE] = target
            self._pool.release([source])

    def grow(self, request: Request) -> bool:
        """Give a request the pages of its next pass. Returns whether it has them."""
        algorithm, held = request.algorithm, request.window_pages
        self.trim(request)
        needed = self._reach(algorithm.earliest_start, algorithm.segments[0].stop)
        missing = [index for index in needed if index not in held]
        if len(missing) > self._pool.available:
            return False
        held |= {index: self._pool.take(self._evict) for index in missing}
        return True

    def trim(self, request: Request) -> None:
        """Release the pages that the request's window has left behind."""
        first, held = self._reach(request.algorithm.earliest_start, 0).start, request.window_pages
        self._pool.release([held.pop(index) for index in sorted(held) if index < first])

    def link(self, request: Request, tree_pages: list[int]) -> None:
        """Keep the request's pages for these first pages of its prompt in the tree, unless those have their own."""
        for index, page in request.window_pages.items():
            if index < len(tree_pages) and tree_pages[index] not in self._by_tree_page and page not in self._tree_pages:
                self._by_tree_page[tree_pages[index]], self._tree_pages[page] = page, tree_pages[index]

    def unlink(self, tree_page: int) -> None:
        """Drop the window page of a page that has left the tree."""
        if (page := self._by_tree_page.pop(tree_page, None)) is not None:
            del self._tree_pages[page]
            self._pool.discard(page)

    def free(self, request: Request) -> None:
        self._admitted.discard(request)
        self._pool.release(request.window_pages.values())
        request.window_pages = {}

    def _reach(self, start: int, stop: int) -> range:
        """Return the indices of the pages that the tokens from `start` to `stop` read or write."""
        return range(max(start - self._window + 1, 0) // PAGE_SIZE, pages_for(stop))

    def _evict(self, oldest: int) -> None:
        self.unlink(self._tree_pages[oldest])
