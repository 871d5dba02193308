"""Fits the text around an editor's cursor into a number of tokens, keeping what is nearest to the cursor."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from acdir_server.text.fim import encode_document
from acdir_server.text.tokenizer import Tokenizer

_MOST_CHARS_A_TOKEN = 16  # On average. It bounds the text that is tokenised.
_SUFFIX_SHARE = 0.25  # The suffix gets more if the prefix leaves it.


class CursorContext(NamedTuple):
    prefix: str
    suffix: str
    is_cut: bool


def fit_context(tokenizer: Tokenizer, extra: Sequence[str], prefix: str, suffix: str, budget: int) -> CursorContext:
    """Return the context within `budget` tokens. The last `extra` texts that still fit begin the prefix."""

    def count(text: str) -> int:
        return budget + 1 if len(text) > _MOST_CHARS_A_TOKEN * budget else len(encode_document(tokenizer, text))

    def keep(text: str, tokens: int, from_end: bool = False) -> str:
        def part(chars: int) -> str:
            return text[len(text) - chars :] if from_end else text[:chars]

        if count(text) <= tokens:
            return text
        sizes = range(1, min(len(text), _MOST_CHARS_A_TOKEN * tokens) + 1)
        return part(bisect_right(sizes, tokens, key=lambda chars: count(part(chars))))

    kept_suffix = keep(suffix, max(int(_SUFFIX_SHARE * budget), budget - count(prefix)))
    room = budget - count(kept_suffix)
    kept_prefix = keep(prefix, room, from_end=True)
    if (kept_prefix, kept_suffix) != (prefix, suffix):
        return CursorContext(kept_prefix, kept_suffix, True)
    room -= count(prefix)
    for text in filter(None, reversed(extra)):
        lines = text if text.endswith("\n") else f"{text}\n"
        if (room := room - count(lines)) < 0:
            break
        prefix = lines + prefix
    return CursorContext(prefix, suffix, room < 0)
