"""What a format of tool calls defines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

Schema = dict[str, Any]


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # A JSON object.
    length: int  # The characters that were read, from the start of the opener to the end of the body.


class Terms(Protocol):
    """Makes the terms of a rule in llguidance's Lark syntax."""

    def text(self, text: str) -> str:
        """Return a term for exactly this ordinary text."""

    def marker(self, marker: str) -> str:
        """Return a term for a marker: its own token if the vocabulary has one, or else its text."""

    def json(self, schema: Schema) -> str:
        """Return a term for a JSON value of this schema."""


class CallFormat(ABC):
    """A call is `opener`, a body and `closer`. Formats hold no state, and are pickled with jobs."""

    parser_names: tuple[str, ...]  # vLLM's values of `--tool-call-parser` for this format.
    opener: str
    closer: str
    body_start: str  # How every body begins, after any whitespace. An opener before other text is streamed at once.
    # Every string that gives a prompt or a call its structure. A tool's text is escaped so that it holds none.
    # Those that are special tokens are kept in the reply's text, where `read` sees them.
    markers: tuple[str, ...]
    separator = "\n"  # Between two calls.
    is_parallel = True  # Whether the template takes several calls in one message.
    is_whole_reply = False  # Whether a call counts only if no text comes before it.
    drops_lone_results = False  # Whether the template leaves out a result that follows no call.

    @abstractmethod
    def read(self, text: str, schemas: Mapping[str, Schema]) -> ParsedCall | None:
        """Return the call whose opener begins `text`, or None if its body is unfinished or malformed.

        `schemas` has each function's parameters, for formats that do not write the types of values.
        """

    @abstractmethod
    def rule(self, name: str, parameters: Schema, terms: Terms) -> str:
        """Return a Lark expression for the body of a valid call, or raise `ValueError` with the obstacle."""
