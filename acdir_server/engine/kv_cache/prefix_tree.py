"""A radix tree over the prompts whose keys are in the cache. Each node is one page."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from acdir_server.networks.card import PAGE_SIZE, pages_for


class Prefix(NamedTuple):
    """The whole blocks of a prompt. Their keys depend on nothing that follows them."""

    namespace: Hashable  # Only prefixes of one namespace share keys.
    block_length: int
    tokens: np.ndarray  # int32

    def key(self, page: int) -> bytes:
        """Return the tokens on which a page's keys depend, from the page's start to the end of its last block."""
        stop = (page + 1) * PAGE_SIZE
        return self.tokens[page * PAGE_SIZE : stop + -stop % self.block_length].tobytes()

    def shared_with(self, other: "Prefix") -> int:
        """Return how many first tokens have the same keys in both."""
        length = _common_length(self.tokens, other.tokens) if self[:2] == other[:2] else 0
        return length - length % self.block_length


@dataclass(eq=False)
class _Children:
    """The pages that can follow one page, or begin a namespace's prompts."""

    pages: dict[bytes, int] = field(default_factory=dict)  # By their key.
    sorted_keys: list[bytes] = field(default_factory=list)


class PrefixTree:
    """A parent is a page, or for a prompt's first page its namespace and block length."""

    def __init__(self) -> None:
        self._children: dict[Hashable, _Children] = {}  # By parent.
        self._places: dict[int, tuple[Hashable, bytes]] = {}  # Each page's parent and key.

    def __contains__(self, page: object) -> bool:
        return page in self._places

    def match(self, prefix: Prefix) -> tuple[int, list[int]]:
        """Return the length of the longest cached prefix in whole blocks, and its pages. The last may be partial."""
        children, pages, length = self._children.get(prefix[:2]), list[int](), 0
        while children and (key := prefix.key(len(pages))):
            wanted, place = np.frombuffer(key, np.int32), bisect_left(children.sorted_keys, key)
            neighbours = children.sorted_keys[max(place - 1, 0) : place + 1]  # One of them shares the longest start.
            common, best = max((_common_length(wanted, np.frombuffer(each, np.int32)), each) for each in neighbours)
            best = key if key in children.pages else best
            length = len(pages) * PAGE_SIZE + min(common, PAGE_SIZE)
            pages.append(children.pages[best])
            children = self._children.get(pages[-1]) if best == key else None
        length -= length % prefix.block_length
        return length, pages[: pages_for(length)]

    def insert(self, prefix: Prefix, pages: list[int], computed: int) -> list[int]:
        """Add the pages whose keys are final once this many tokens are computed, unless the tree has equal ones.

        Returns the tree's pages for those tokens.
        """
        parent: Hashable = prefix[:2]
        path: list[int] = []
        for index, page in enumerate(pages):
            key = prefix.key(index)
            if not key or index * PAGE_SIZE + len(key) // prefix.tokens.itemsize > computed:
                break
            if parent not in self._children or key not in self._children[parent].pages:
                if page in self._places:  # It is in the tree under an equal page's predecessor.
                    break
                children = self._children.setdefault(parent, _Children())
                children.pages[key], self._places[page] = page, (parent, key)
                insort(children.sorted_keys, key)
            path.append(self._children[parent].pages[key])
            parent = path[-1]
        return path

    def remove(self, page: int) -> list[int]:
        """Remove a page and all that follow it in the tree, and return them."""
        parent, key = self._places[page]
        siblings, removed = self._children[parent], [page]
        del siblings.pages[key], siblings.sorted_keys[bisect_left(siblings.sorted_keys, key)]
        if not siblings.pages:
            del self._children[parent]
        for each in removed:
            del self._places[each]
            removed += self._children.pop(each, _Children()).pages.values()
        return removed


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
