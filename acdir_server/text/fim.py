"""Fill-in-the-middle (FIM) markers: reading them out of a prompt, and writing a model's own."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from acdir_server.text.tokenizer import Tokenizer


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str


_SPELLINGS = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
)
_FILE_MARKERS = ("<|repo_name|>", "<|file_sep|>", "<repo_name>", "<file_sep>")  # They introduce other files.
_ALL_MARKERS = (*(marker for markers in _SPELLINGS for marker in markers), *_FILE_MARKERS, "<|fim_pad|>")
_FILE_MARKER = re.compile("|".join(map(re.escape, _FILE_MARKERS)))
_INSIDE_A_MARKER = re.compile("(?<=<)(?=" + "|".join(re.escape(marker[1:]) for marker in _ALL_MARKERS) + ")")


def split_at_markers(prompt: str) -> tuple[Markers, str, str] | None:
    """Return the markers, the prefix and the suffix of a FIM prompt, or None. Other files begin the prefix."""
    for markers in _SPELLINGS:
        if prompt.endswith(markers.middle):
            files, _, rest = prompt.removesuffix(markers.middle).partition(markers.prefix)
            prefix, found, suffix = rest.partition(markers.suffix)
            if found:
                return markers, _FILE_MARKER.sub("\n", files) + prefix, suffix
    return None


def own_markers(tokenizer: Tokenizer) -> Markers | None:
    """Return the markers that are tokens of this tokenizer."""
    return next((markers for markers in _SPELLINGS if None not in map(tokenizer.token_id, markers)), None)


def marker_stops(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Return the markers after which a model is no longer writing the middle."""
    return tuple(marker for marker in _ALL_MARKERS if tokenizer.token_id(marker) is not None)


def encode_document(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a user's file. Special-token strings stay text, and so do markers, which need not be special."""
    return [token for piece in _INSIDE_A_MARKER.split(text) for token in tokenizer.encode_plain(piece)]


def text_encoder(tokenizer: Tokenizer, is_document: bool) -> Callable[[str], list[int]]:
    return functools.partial(encode_document, tokenizer) if is_document else tokenizer.encode


def with_markers(tokenizer: Tokenizer, markers: Markers, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
    before, between, after = map(tokenizer.token_id, markers)
    assert before is not None and between is not None and after is not None  # They come from `own_markers`.
    return [before, *prefix, between, *suffix, after]
