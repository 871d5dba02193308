"""What answers an evaluation's questions: an engine in this process, or an endpoint."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from acdir_server.metrics.datafile import Item


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: str | None = None
    stats: dict[str, Any] = field(default_factory=dict)  # The stats row, or what `usage` tells of it.
    refusal: str | None = None  # Why the problem does not fit the context. Asking again would not help.


# Takes a problem and its seed. A `GenerationError` fails that problem alone; any other error ends the run.
Ask = Callable[[Item, int], Awaitable[Reply]]


class Source(Protocol):
    settings: dict[str, Any]  # All that can change an answer. A run resumes only if these are equal.
    locations: dict[str, Any]  # Paths, for the record. They may differ between machines.
    concurrency: int

    @property
    def context(self) -> int: ...

    def count_tokens(self, question: str) -> int:
        """The length of the prompt that this question becomes."""

    def connect(self) -> AbstractAsyncContextManager[Ask]:
        """Load the model or reach the server. A run with nothing left to do never calls this."""
