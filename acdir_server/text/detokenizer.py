"""The text of a canvas's committed prefix: incremental decoding, the end of the reply, and what is safe to send."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from copy import copy
from typing import Literal, NamedTuple, Self

from acdir_server.text.tokenizer import Tokenizer


class _DecoderState(NamedTuple):
    """The decoder's state after some tokens."""

    chars: int  # The length of the text that later tokens cannot change.
    context: tuple[int, ...]  # The last tokens that gave text. Some decoders need them to place spaces.
    pending: tuple[int, ...]  # Tokens that end inside a character.


class End(NamedTuple):
    reach: int  # The number of canvas tokens up to and including the end token or stop string.
    tokens: int  # The tokens of the reply.
    reason: Literal["stop", "length"]
    chars: int | None = None  # Where a stop string starts.


class Detokenizer:
    """Decodes tokens as they are added, and rolls back after a remask. Without stop strings, decoding is lazy."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        stops: Sequence[str],
        limit: int,
        after: Sequence[int] = (),
        min_tokens: int = 0,
        markers: Collection[str] = (),
    ) -> None:
        """Start a reply. `after` is the prompt, whose last token sets the first space in WordPiece or SentencePiece."""
        self.tokens: list[int] = []
        self.end: End | None = None
        self.call_ending: Sequence[int] = ()  # What a grammar adds to the text of a cut call. It is on no canvas.
        self._tokenizer = tokenizer
        self.end_ids = end_ids
        self._stops = stops
        self.limit = limit
        self._min_tokens = min_tokens  # A stop string that starts within this many tokens is ignored.
        self._text = ""
        self._kept = tokenizer.special_ids & set(map(tokenizer.token_id, markers))  # These special tokens have text.
        whole = "\N{REPLACEMENT CHARACTER}" not in tokenizer.decode(after[-1:])
        # `_states[n]` is the state after n decoded tokens.
        self._states = [_DecoderState(0, tuple(after[-1:]) if whole else (), ())]

    def copy(self) -> Self:
        other = copy(self)
        other.tokens, other._states = list(self.tokens), list(self._states)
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
                searched = self._states[count].chars
                self._decode(count + 1)
                self.end = self._find_stop(self._text, searched, count + 1)
            if not self.end and count + 1 == self.limit:
                self._close(End(self.limit, self.limit, "length"))

    def take_back(self, position: int) -> None:
        """Remove the token at `position` and all later tokens."""
        if self.end and position < self.end.reach:
            self.end = None
        del self.tokens[position:], self._states[position + 1 :]
        self._text = self._text[: self._states[-1].chars]

    def reply(self) -> str:
        """Return the text up to the end, or all so far."""
        tokens = [*self.tokens, *self.call_ending]
        return self._continuation(self._states[0].context, tokens)[: self.end.chars if self.end else None]

    def safe_prefix(self, final_tokens: int) -> tuple[str, int]:
        """Return the text that is safe to stream once `final_tokens` tokens are final, and its token count."""
        count = min(final_tokens, len(self.tokens))
        self._decode(count)
        text = self._text[: self._states[count].chars]
        safe = min((first_overlap(text, stop) for stop in self._stops), default=len(text))
        if self.end and self.end.chars is not None:
            safe = min(safe, self.end.chars)
        return text[:safe], self._tokens_before(safe)

    def _close(self, end: End) -> None:
        """End the reply. A pending partial character now counts as text, and may hold a stop string."""
        if self._stops and self._states[-1].pending:
            end = self._find_stop(self.reply(), len(self._text), end.reach) or end
        self.end = end

    def _continuation(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        return self._text_of([*context, *tokens])[len(self._text_of(context)) :]

    def _text_of(self, tokens: Sequence[int]) -> str:
        if not self._kept:
            return self._tokenizer.decode(tokens)
        special = self._tokenizer.special_ids
        return self._tokenizer.decode([each for each in tokens if each in self._kept or each not in special], False)

    def _decode(self, count: int) -> None:
        for token in self.tokens[len(self._states) - 1 : count]:
            state = self._states[-1]
            pending = (*state.pending, token)
            fresh = self._continuation(state.context, pending)
            if fresh.endswith("\N{REPLACEMENT CHARACTER}"):
                state = state._replace(pending=pending)
            elif fresh:
                self._text += fresh
                state = _DecoderState(len(self._text), pending, ())
            self._states.append(state)

    def _find_stop(self, text: str, searched: int, reach: int) -> End | None:
        if self._min_tokens >= len(self._states):
            return None
        state = self._states[self._min_tokens]
        earliest = state.chars + (len(self._continuation(state.context, state.pending)) if state.pending else 0)
        found = (text.find(stop, max(searched - len(stop) + 1, earliest)) for stop in self._stops)
        start = min((start for start in found if start >= 0), default=None)
        return None if start is None else End(reach, max(self._tokens_before(start), self._min_tokens), "stop", start)

    def _tokens_before(self, chars: int) -> int:
        return min(bisect_left(self._states, chars, key=lambda state: state.chars), len(self.tokens))


def first_overlap(text: str, stop: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
