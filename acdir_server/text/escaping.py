"""Keeping a request's text apart from the template's, so that only the template writes control tokens and markers."""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from acdir_server.text.tokenizer import Tokenizer


class Escaper:
    """Replaces special-token strings by placeholders before a chat is rendered, and encodes them as text afterwards.

    `markers` are strings such as `<tool_response>`, which shape a prompt without being special tokens.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._mark = uuid.uuid4().hex  # Random, so that no user's text contains it.
        self._with_markers = re.compile("|".join([tokenizer.special_pattern.pattern, *map(re.escape, markers)]))

    def escape(self, value: Any, markers_too: bool = False) -> Any:
        """Return a JSON value with placeholders in all of its strings."""
        if isinstance(value, str):
            return (self._with_markers if markers_too else self._tokenizer.special_pattern).sub(self._replace, value)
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

    def _replace(self, found: re.Match[str]) -> str:
        text = found[0]
        token = self._tokenizer.token_id(text)
        if token in self._tokenizer.special_ids:
            return f"{self._mark}({text.encode().hex()})"
        if token is not None:  # The tokenizer finds an added token in any text, so encode it in two parts.
            return f"{text[0]}{self._mark}|{text[1:]}"
        return f"&lt;{text[1:]}"  # The template's marker is ordinary text too, so only other text can differ from it.
