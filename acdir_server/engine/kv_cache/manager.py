"""Who holds which pages of the KV cache. A page is named by its first slot."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

import numpy as np

from acdir_server.decoding.cache import CausalCache
from acdir_server.engine.kv_cache.page_pool import PagePool
from acdir_server.engine.kv_cache.prefix_tree import Prefix, PrefixTree
from acdir_server.engine.kv_cache.window_pool import WindowPool
from acdir_server.engine.request import Request
from acdir_server.networks.card import PAGE_SIZE, pages_for


@dataclass
class _DraftPages:
    """Private pages for the positions that a request's drafts write. Drafts share all its other pages."""

    written: range
    by_draft: list[list[list[int]]] = field(default_factory=list)  # For each draft and each copy.

    @property
    def replaced(self) -> slice:
        return slice(self.written.start // PAGE_SIZE, pages_for(self.written.stop))


class KVCacheManager:
    """A page is free, held by requests, or kept in the prefix tree until its memory is needed.

    Only causal and block-causal caches enter the tree: a bidirectional model's keys depend on the whole canvas.
    """

    def __init__(
        self, first_slot: int, slots: int, copy: Callable[[int, int, int], None], windows: WindowPool | None = None
    ) -> None:
        """`copy` takes the source's first slot, the target's, and a length. `windows` serves any sliding layers."""
        self._copy, self.windows = copy, windows
        self._tree = PrefixTree()
        self._pool = PagePool(first_slot, slots, self._tree)
        self.size = self._pool.size
        self._unmatched: dict[Request, Prefix] = {}  # Admitted requests that have yet to take their cached prefix.
        self._prefilling: dict[Request, Prefix] = {}  # Requests whose prefix is not yet all in the tree.
        self._drafts: dict[Request, _DraftPages] = {}

    @property
    def used(self) -> int:
        """The slots that requests hold."""
        return self._pool.used

    def allocate(self, request: Request, spare_pages: int = 0) -> bool:
        """Give a request the pages that it needs now, if `spare_pages` more remain. Returns whether it has them."""
        algorithm, tables, windows = request.algorithm, request.page_tables, self.windows
        needed = pages_for(algorithm.cache_tokens)
        if tables or not needed:
            if tables and needed > len(tables[0]) and not self._extend(tables, needed, spare_pages):
                return False
            return not windows or request in self._unmatched or windows.grow(request)
        if windows and not windows.admit(request):
            return False
        tables += ([] for _ in range(algorithm.copies))
        if (prefix := _prefix_of(request)) is not None:
            self._unmatched[request] = prefix
            length, pages = self._match(prefix)
            self._share_pages(request, length - length % PAGE_SIZE, pages)  # So that the allocation cannot evict them.
        if not self._extend(tables, needed, spare_pages):
            self.free(request)
            return False
        request.allocations += 1
        return True

    def free(self, request: Request) -> None:
        if self.windows:
            self.windows.free(request)
        self.free_drafts(request)
        self._unmatched.pop(request, None)
        self._prefilling.pop(request, None)
        while request.page_tables:
            self._release(request.page_tables.pop())

    def take_prefix(self, request: Request, running: Container[Request]) -> bool:
        """Before the first pass into its pages, give a request the longest cached prefix of its prompt.

        Returns False if the request should wait, because a running one is about to compute more of that prompt.
        """
        if (prefix := self._unmatched.get(request)) is None:
            return True
        length, pages = self._match(prefix)
        if any(prefix.shared_with(other) > length for owner, other in self._prefilling.items() if owner in running):
            return False
        self._prefilling[request] = self._unmatched.pop(request)
        self._share_pages(request, length, pages)
        if length % PAGE_SIZE:
            self._copy(pages[-1], request.page_tables[0][len(pages) - 1], length % PAGE_SIZE)
        if length:
            request.algorithm.reset_cache(length)
        if request.allocations == 1:
            request.cached_tokens = length
        return True

    def publish_prefix(self, request: Request) -> None:
        """After a pass, add to the tree what the request has computed of its prompt."""
        cache = request.algorithm.cache
        if (prefix := self._prefilling.get(request)) is not None and isinstance(cache, CausalCache):
            tree_pages = self._tree.insert(prefix, request.page_tables[0], cache.valid)
            if self.windows:
                self.windows.link(request, tree_pages)
            if cache.valid >= len(prefix.tokens):
                del self._prefilling[request]
        if self.windows:
            self.windows.trim(request)

    def draft_page_tables(self, request: Request, count: int) -> list[list[list[int]]]:
        """Return the page tables of up to `count` drafts. Call it before each pass of a request that speculates."""
        segment, tables = request.algorithm.segments[0], request.page_tables
        written = range(segment.start + segment.unstored, segment.stop)
        if request in self._drafts and self._drafts[request].written != written:
            self.free_drafts(request)
        drafts = self._drafts.setdefault(request, _DraftPages(written))
        replaced = drafts.replaced
        while len(drafts.by_draft) < count:
            own: list[list[int]] = [[] for _ in tables]
            if not self._extend(own, replaced.stop - replaced.start):
                break
            drafts.by_draft.append(own)
            before, after = written.start % PAGE_SIZE, written.stop % PAGE_SIZE
            for table, pages in zip(tables, own, strict=True):  # The other keys in the first and the last page.
                self._copy(table[replaced.start], pages[0], before)
                if after and written.stop < segment.seen:
                    self._copy(table[replaced.stop - 1] + after, pages[-1] + after, PAGE_SIZE - after)
        return [
            [table[: replaced.start] + pages + table[replaced.stop :] for table, pages in zip(tables, own, strict=True)]
            for own in drafts.by_draft[:count]
        ]

    def accept_draft(self, request: Request, index: int) -> None:
        """Make a draft's keys the request's own, by swapping their pages."""
        drafts = self._drafts[request]
        for table, pages in zip(request.page_tables, drafts.by_draft[index], strict=True):
            table[drafts.replaced], pages[:] = pages.copy(), table[drafts.replaced]

    def free_drafts(self, request: Request | None = None) -> bool:
        """Free the drafts' pages of one request, or of all. Returns whether there were any."""
        owners = [owner for owner in self._drafts if request in (None, owner)]
        page_lists = [pages for owner in owners for own in self._drafts.pop(owner).by_draft for pages in own]
        for pages in page_lists:
            self._release(pages)
        return bool(page_lists)

    def _extend(self, tables: list[list[int]], length: int, spare_pages: int = 0) -> bool:
        if sum(length - len(table) for table in tables) + spare_pages > self._pool.available:
            return False
        for table in tables:
            while len(table) < length:
                table.append(self._pool.take(self._evict))
        return True

    def _match(self, prefix: Prefix) -> tuple[int, list[int]]:
        length, pages = self._tree.match(prefix)
        length = self.windows.usable(length, pages) if self.windows else length
        return length, pages[: pages_for(length)]

    def _share_pages(self, request: Request, length: int, pages: list[int]) -> None:
        """Put the tree's whole pages at the start of the request's table."""
        table, shared = request.page_tables[0], pages[: length // PAGE_SIZE]
        self._pool.hold(shared)
        self._release(table[: len(shared)])
        table[: len(shared)] = shared
        if self.windows:
            self.windows.share(request, length, pages)

    def _release(self, pages: list[int]) -> None:
        self._pool.release(reversed(pages))  # So that a prompt is evicted from its end.

    def _evict(self, oldest: int) -> None:
        for page in self._tree.remove(oldest):
            if self.windows:
                self.windows.unlink(page)
            self._pool.discard(page)


def _prefix_of(request: Request) -> Prefix | None:
    """A guided request has a twin with another prompt, so it shares nothing."""
    cache, job = request.algorithm.cache, request.algorithm.job
    if not (isinstance(cache, CausalCache) and cache.prompt_blocks_stop) or request.algorithm.copies > 1:
        return None
    tokens = np.array(job.prompt.ids[: cache.prompt_blocks_stop], np.int32)
    return Prefix((job.settings.cache_salt, request.adapter_version), cache.block_length, tokens)
