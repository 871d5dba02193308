"""The text of a canvas's committed prefix: incremental decoding, the end of the reply, and what is safe to send."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from copy import copy
from typing import Literal, NamedTuple, Self

from acdir_server.text.tokenizer import Tokenizer


class _Mark(NamedTuple):
    """The decoder's state after some tokens."""

    chars: int  # Of text that later tokens cannot change.
    context: tuple[int, ...]  # The last tokens that gave text; some decoders space a token by its predecessor.
    pending: tuple[int, ...]  # Tokens that end inside a character.


class End(NamedTuple):
    reach: int  # The canvas tokens that establish this end, an end token or a stop string included.
    tokens: int  # The tokens of the reply.
    reason: Literal["stop", "length"]
    chars: int | None = None  # Where a stop string starts.


class Detokenizer:
    """Tokens are added in order, and a remask takes some back. Without stop strings, decoding waits to be asked."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        stops: Sequence[str],
        limit: int,
        after: Sequence[int] = (),
        min_tokens: int = 0,
    ) -> None:
        """`after` is the prompt. With WordPiece or SentencePiece, its last token decides on the reply's first space."""
        self.tokens: list[int] = []
        self.end: End | None = None
        self._tokenizer = tokenizer
        self.end_ids = end_ids
        self._stops = stops
        self.limit = limit
        self._min_tokens = min_tokens  # A stop string that starts before these is passed over.
        self._text = ""
        whole = "\N{REPLACEMENT CHARACTER}" not in tokenizer.decode(after[-1:])
        # One for each count of decoded tokens, from 0.
        self._marks = [_Mark(0, tuple(after[-1:]) if whole else (), ())]

    def copy(self) -> Self:
        other = copy(self)
        other.tokens, other._marks = list(self.tokens), list(self._marks)
        return other

    def extend(self, tokens: Sequence[int]) -> None:
        """Add tokens, up to the end of the reply."""
        for token in tokens:
            if self.end:
                return
            count = len(self.tokens)
            if token in self.end_ids:
                self._close(End(count + 1, count, "stop"))
                return
            self.tokens.append(token)
            if self._stops:
                searched = self._marks[count].chars
                self._decode(count + 1)
                self.end = self._find_stop(self._text, searched, count + 1)
            if not self.end and count + 1 == self.limit:
                self._close(End(self.limit, self.limit, "length"))

    def take_back(self, position: int) -> None:
        """Forget the token at `position` and all after it."""
        if self.end and position < self.end.reach:
            self.end = None
        del self.tokens[position:], self._marks[position + 1 :]
        self._text = self._text[: self._marks[-1].chars]

    def reply(self) -> str:
        """The text up to the end, or all so far."""
        return self._continuation(self._marks[0].context, self.tokens)[: self.end.chars if self.end else None]

    def safe_prefix(self, final_tokens: int) -> tuple[str, int]:
        """The text that the reply is sure to start with if this many tokens are final, and the tokens that spell it."""
        count = min(final_tokens, len(self.tokens))
        self._decode(count)
        text = self._text[: self._marks[count].chars]
        safe = min((_first_overlap(text, stop) for stop in self._stops), default=len(text))
        if self.end and self.end.chars is not None:
            safe = min(safe, self.end.chars)
        return text[:safe], self._tokens_before(safe)

    def _close(self, end: End) -> None:
        """No more text is coming, so that of a pending half character counts too, and may hold a stop string."""
        if self._stops and self._marks[-1].pending:
            end = self._find_stop(self.reply(), len(self._text), end.reach) or end
        self.end = end

    def _continuation(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([*context, *tokens])[len(self._tokenizer.decode(context)) :]

    def _decode(self, count: int) -> None:
        for token in self.tokens[len(self._marks) - 1 : count]:
            mark = self._marks[-1]
            pending = (*mark.pending, token)
            fresh = self._continuation(mark.context, pending)
            if fresh.endswith("\N{REPLACEMENT CHARACTER}"):
                mark = mark._replace(pending=pending)
            elif fresh:
                self._text += fresh
                mark = _Mark(len(self._text), pending, ())
            self._marks.append(mark)

    def _find_stop(self, text: str, searched: int, reach: int) -> End | None:
        if self._min_tokens >= len(self._marks):
            return None
        mark = self._marks[self._min_tokens]
        earliest = mark.chars + (len(self._continuation(mark.context, mark.pending)) if mark.pending else 0)
        found = (text.find(stop, max(searched - len(stop) + 1, earliest)) for stop in self._stops)
        start = min((start for start in found if start >= 0), default=None)
        return None if start is None else End(reach, max(self._tokens_before(start), self._min_tokens), "stop", start)

    def _tokens_before(self, chars: int) -> int:
        return min(bisect_left(self._marks, chars, key=lambda mark: mark.chars), len(self.tokens))


def _first_overlap(text: str, stop: str) -> int:
    """Where the longest tail of `text` starts that could grow into `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
