"""Keeping a request's text apart from the template's, so that only the template writes control tokens and markers."""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from acdir_server.text.tokenizer import Tokenizer


class Escaper:
    """Replaces special-token strings by placeholders before a chat is rendered, and encodes them as text afterwards.

    `markers` are strings such as `<tool_response>`, which shape a prompt though they need not be special tokens.
    `opener` is the one among them that begins a tool call.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str] = (), opener: str = "") -> None:
        self._tokenizer = tokenizer
        self._opener = opener
        self._mark = uuid.uuid4().hex  # Random, so that no user's text contains it.
        self._with_markers = re.compile("|".join([tokenizer.special_pattern.pattern, *map(re.escape, markers)]))

    def escape(self, value: Any, markers_too: bool = False) -> Any:
        """Return a JSON value with placeholders in all of its strings."""
        if isinstance(value, str) and markers_too:
            return self._with_markers.sub(self._escape_marker, value)
        if isinstance(value, str):
            return self._tokenizer.special_pattern.sub(self._placeholder, value)
        if isinstance(value, Mapping):
            return {self.escape(key, markers_too): self.escape(each, markers_too) for key, each in value.items()}
        return [self.escape(each, markers_too) for each in value] if isinstance(value, list) else value

    def encode(self, rendered: str) -> list[int]:
        tokenizer = self._tokenizer
        if self._mark not in rendered:
            return tokenizer.encode(rendered)
        ids: list[int] = []
        for index, piece in enumerate(tokenizer.special_pattern.split(rendered)):  # Text and special tokens alternate.
            if index % 2:
                ids += tokenizer.encode(piece)
                continue
            for part in piece.split(f"{self._mark}|"):
                text = re.sub(rf"{self._mark}\((\w+)\)", lambda found: bytes.fromhex(found[1]).decode(), part)
                ids += tokenizer.encode_plain(text)
        return ids

    def _placeholder(self, found: re.Match[str]) -> str:
        return f"{self._mark}({found[0].encode().hex()})"

    def _escape_marker(self, found: re.Match[str]) -> str:
        """Keep a marker's text where other token ids can tell it from the template's, and otherwise alter the text.

        The opener is always altered: replies are read as text, so a model that only quoted it would make a call.
        """
        first, rest, token = found[0][0], found[0][1:], self._tokenizer.token_id(found[0])
        if token is None or found[0] == self._opener:
            return ("&lt;" if first == "<" else f"&#{ord(first)};") + rest
        if token in self._tokenizer.special_ids:
            return self._placeholder(found)
        return f"{first}{self._mark}|{rest}"  # The tokenizer finds an added token in any text, so encode two parts.
