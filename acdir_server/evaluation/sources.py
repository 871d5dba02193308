"""The interface to an evaluation's source of replies: an engine in this process, or an endpoint."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from acdir_server.evaluation.options import Plan
from acdir_server.metrics.datafile import Item
from acdir_server.metrics.stats_log import without_output_counts

PROMPT_END_TOKENS = 12  # Enough to hold `<think>` and line breaks, spelt in single characters.


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str | None = None
    stats: dict[str, Any] = field(default_factory=dict)  # The stats row, or the counts from `usage`.
    refusal: str | None = None  # Why the problem does not fit the context. Asking again would not help.
    trace: list[dict[str, Any]] | None = None
    loglikelihoods: list[float] | None = None  # One for each of the item's `continuations`.
    further_samples: tuple["Completion", ...] = ()
    starts_in_thought: bool = False  # The prompt opened `<think>`. Set only if the reply reached its length limit.
    is_cut: bool = False  # Whether the likelihoods' context was cut on the left to fit.

    @classmethod
    def of_likelihoods(cls, values: list[float], rows: Iterable[dict[str, Any]], is_cut: bool) -> "Completion":
        """Build a completion from likelihoods. Options may share a stats row; the distinct rows' counts are summed."""
        distinct = list({row.get("item_index"): row for row in rows}.values())
        stats = without_output_counts(distinct[0])
        for name in stats.keys() & {"forward_passes", "masked_views", "scored_items", "scored_tokens"}:
            stats[name] = sum(row[name] for row in distinct)
        return cls("", stats=stats, loglikelihoods=values, is_cut=is_cut)

    @property
    def is_truncated(self) -> bool:
        return any(each.finish_reason == "length" for each in (self, *self.further_samples))

    def inside_thought(self) -> "Completion":
        """Return a copy in which each truncated sample is marked as starting inside the prompt's `<think>`."""
        further = tuple(each.inside_thought() for each in self.further_samples)
        return replace(self, starts_in_thought=self.finish_reason == "length", further_samples=further)


# Takes a problem and its seed. A `GenerationError` fails that problem alone; any other error ends the run.
Ask = Callable[[Item, int], Awaitable[Completion]]


class Source(Protocol):
    plan: Plan  # With the scorer that suits the model.
    settings: dict[str, Any]  # Everything that can change an answer. A run resumes only if these are equal.
    locations: dict[str, Any]  # Paths, for the record. They may differ between machines.
    concurrency: int

    @property
    def context(self) -> int: ...

    def count_tokens(self, question: str) -> int:
        """Return the number of tokens in this question's prompt."""

    def decoding(self) -> dict[str, Any]:
        """Return the effective decoding settings, as far as they are known before the first reply."""

    def check_model(self, earlier: dict[str, Any]) -> None:
        """Raise if the model differs from the one in the stats `earlier`, as far as is known without a request."""

    def needs_a_reply_to_check(self, earlier: dict[str, Any]) -> bool:
        """Return whether only a new reply can show that the model and its settings are those of `earlier`."""

    def connect(self) -> AbstractAsyncContextManager[Ask]:
        """Load the model or reach the server."""
