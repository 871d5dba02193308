"""Completing a required call that the token limit has cut. It runs only in `host`'s processes."""

import re
import signal
import string
from collections import Counter
from collections.abc import Mapping, Sequence

from llguidance import LLMatcher

from acdir_server.text.grammar import limits

_WHOLE_STRING = re.compile(rb'[^"]*+"(?:[^"\\]|\\.)*+"', re.DOTALL)
_BETWEEN_VALUES = b'}],:n0"f[{'  # First what closes, and then what begins the emptiest value of each type.
_FILLERS = bytes(dict.fromkeys((":@." + string.digits + string.ascii_letters).encode() + bytes(range(256))))


def short_ending(
    matcher: LLMatcher,
    cut_call: Sequence[bytes],
    spellings: Sequence[bytes],
    byte_ids: Mapping[int, int],
    closer_id: int | None,
    quote_id: int | None,
) -> list[int]:
    """Return a few tokens that complete the matcher's text, or none if the search finds none in time.

    `spellings` has each token's bytes, and `byte_ids` the token of each byte. `closer_id` is a closer that has no text.
    `cut_call` is split at each `quote_id`, the token that some formats have at both ends of a string.
    """
    ending: list[int] = []
    used, rest = Counter[int](), _after_strings(b"".join(cut_call[::2]))
    is_quoted = len(cut_call) % 2 == 0
    while not matcher.is_accepting():
        # Fillers take turns, since repeating one would never leave a pattern such as `[0-9]+@`.
        first = b"" if is_quoted else b'"' if b'"' in rest else _BETWEEN_VALUES
        fillers = map(byte_ids.get, sorted(_FILLERS, key=used.__getitem__))
        order = (closer_id, *map(byte_ids.get, first), quote_id, *fillers)
        choices = (token for token in order if token is not None)
        token = next((each for each in choices if matcher.try_consume_tokens([each])), None)
        seconds_left = signal.getitimer(signal.ITIMER_PROF)[0]  # Until the kernel ends this process.
        if token is None or seconds_left < limits.TOKEN_S:
            return []
        ending.append(token)
        is_quote = token == quote_id or spellings[token] == b'"'
        used = Counter() if is_quote else used + Counter(spellings[token])  # Each string starts afresh.
        is_quoted ^= token == quote_id
        rest = rest if is_quoted else _after_strings(rest + spellings[token])
    return ending


def _after_strings(text: bytes) -> bytes:
    """Return what follows the last whole JSON string. It holds a quote only if a string is open."""
    end = 0
    while found := _WHOLE_STRING.match(text, end):
        end = found.end()
    return text[end:]
