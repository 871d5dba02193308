"""`bad_words`: finds the tokens that would spell a banned word together with their neighbours.

Words are matched in the tokens' bytes, so no other tokenisation gets around a ban. A match starts and ends at a
*boundary*: the edge of a token, or a place within one that is not between two ASCII letters or digits. So banning "cat"
bans the tokens " cat" and "cat's", and "c" before "at", but not the token "scatter".
"""

import functools
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile

import numpy as np

from acdir_server.text.tokenizer import Tokenizer

Ids = tuple[int, ...]

_SEPARATOR = b"\xff"  # No UTF-8 text holds this byte.


class BannedWords:
    """Tables of the tokens that can take part in a banned word. A *head* is a word's start, and a *tail* its end."""

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        vocabulary = _vocabulary(tokenizer, vocab_size)
        self.always: set[int] = set()  # The tokens that hold a whole word.
        self._after: dict[bytes, set[Ids]] = {}  # By head: the tokens that begin with the rest.
        self._before: dict[bytes, set[Ids]] = {}  # By tail: the tokens that end with the rest.
        self._between: dict[tuple[bytes, bytes], list[Ids]] = {}  # By head and tail: the tokens that are the rest.
        self._longest = 0
        for word in {word.lstrip() or word for word in words}:
            if (token := tokenizer.token_id(word)) in tokenizer.special_ids:
                self.always.add(token)
            self._add(word.encode(), vocabulary)

    def at_risk(self, in_order: bool) -> set[int]:
        """Return the tokens that some neighbours rule out. If tokens are written `in_order`, none is on the right."""
        tables = (self._after,) if in_order else (self._after, self._before, self._between)
        return set().union(*{ids for table in tables for groups in table.values() for ids in groups})

    def between(self, left: Iterable[int], right: Iterable[int], tokenizer: Tokenizer) -> set[int]:
        """Return the tokens that would complete a word between these neighbours. Both sides list the nearest first."""
        heads = [text[::-1] for text in self._prefixes(_text_of(tokenizer, token)[::-1] for token in left)]
        heads = [head for head in heads if head in self._after]
        tails = [tail for tail in self._prefixes(_text_of(tokenizer, token) for token in right) if tail in self._before]
        return set().union(
            *(ids for head in heads for ids in self._after[head]),
            *(ids for tail in tails for ids in self._before[tail]),
            *(ids for head in heads for tail in tails for ids in self._between.get((head, tail), ())),
        )

    def _prefixes(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the starts of the joined pieces that end at a boundary, up to the longest word's length."""
        text = b""
        for piece in pieces:
            yield from (text + piece[:stop] for stop in range(1, len(piece) + 1) if _is_boundary(piece, stop))
            if len(text := text + piece) >= self._longest:
                return

    def _add(self, word: bytes, vocabulary: "_Vocabulary") -> None:
        self.always.update(vocabulary.holding(word))
        self._longest = max(self._longest, len(word))
        splits = [(word[:cut], word[cut:]) for cut in range(1, len(word))]
        for index, (head, tail) in enumerate(splits):
            self._after.setdefault(head, set()).add(vocabulary.forwards.beginning_with(tail))
            self._before.setdefault(tail, set()).add(vocabulary.backwards.beginning_with(head[::-1]))
            for size, (_, later_tail) in enumerate(splits[index:]):  # At size 0, a token without text joins the two.
                if not vocabulary.forwards.has_prefix(tail[:size]):
                    break
                if ids := vocabulary.forwards.equal_to(tail[:size]):
                    self._between.setdefault((head, later_tail), []).append(ids)


class _SortedTokens:
    """The tokens in the order of their bytes, for searching by prefix."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self._ids = sorted(range(len(texts)), key=texts.__getitem__)
        self._texts = [texts[token] for token in self._ids]
        # Many words share their first and last letters, which match the most tokens.
        self.beginning_with = functools.lru_cache(maxsize=4096)(self._beginning_with)
        self.equal_to = functools.lru_cache(maxsize=4096)(self._equal_to)

    def has_prefix(self, prefix: bytes) -> bool:
        return next(self._with_prefix(prefix), None) is not None

    def _beginning_with(self, prefix: bytes) -> Ids:
        """Return the tokens that begin with `prefix`, and have a boundary after it."""
        return tuple(self._ids[at] for at in self._with_prefix(prefix) if _is_boundary(self._texts[at], len(prefix)))

    def _equal_to(self, text: bytes) -> Ids:
        return tuple(self._ids[at] for at in takewhile(lambda at: self._texts[at] == text, self._with_prefix(text)))

    def _with_prefix(self, prefix: bytes) -> Iterator[int]:
        later = range(bisect_left(self._texts, prefix), len(self._texts))
        return takewhile(lambda at: self._texts[at].startswith(prefix), later)


class _Vocabulary:
    def __init__(self, texts: Sequence[bytes]) -> None:
        self.forwards, self.backwards = _SortedTokens(texts), _SortedTokens([text[::-1] for text in texts])
        self._joined = _SEPARATOR.join(texts)
        self._stops = np.cumsum([len(text) + len(_SEPARATOR) for text in texts])

    def holding(self, word: bytes) -> Collection[int]:
        """Return the tokens that hold the word between two boundaries."""
        pattern = literal = re.escape(word)  # It comes first, which lets `re` search faster.
        if word[:1].isalnum():
            pattern += b"(?<![A-Za-z0-9]" + literal + b")"
        if word[-1:].isalnum():
            pattern += b"(?![A-Za-z0-9])"
        starts = [match.start() for match in re.finditer(pattern, self._joined)]
        return np.searchsorted(self._stops, starts, side="right").tolist()


@functools.lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> _Vocabulary:
    return _Vocabulary([_text_of(tokenizer, token) for token in range(vocab_size)])


def _text_of(tokenizer: Tokenizer, token: int) -> bytes:
    """Return the bytes that a token adds to a reply. A special token adds none."""
    is_silent = token in tokenizer.special_ids or (token >= tokenizer.size and not tokenizer.decode([token]))
    return b"" if is_silent else tokenizer.token_bytes(token)


def _is_boundary(text: bytes, place: int) -> bool:
    return place == len(text) or not text[place - 1 : place + 1].isalnum()
