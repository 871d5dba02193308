"""What goes into an engine and what comes out of it: plain, picklable data."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from acdir_server.settings import RequestSettings
from acdir_server.text.grammar.compiler import Grammar
from acdir_server.text.prompts import Prompt

Status = Literal["ok", "cancelled", "failed"]


@dataclass(frozen=True)
class Scoring:
    """Continuations of a job's prompt, to be scored."""

    indices: tuple[int, ...]  # Of their items in the request.
    continuations: tuple[tuple[int, ...], ...]
    samples: int
    is_greedy: bool

    @property
    def masks(self) -> list[int]:
        return [count_masks(each, self.samples) for each in self.continuations]


def count_masks(continuation: Sequence[int], samples: int) -> int:
    """Return how many masks score a continuation: all that it has, up to `samples`."""
    return min(2 ** len(continuation) - 1, samples)


@dataclass(frozen=True)
class Likelihood:
    index: int
    loglikelihood: float  # The diffusion bound, in nats, summed over the tokens.
    std_error: float | None  # 0 if it is exact, and None if a single sample cannot tell.
    is_greedy: bool | None  # None unless asked for.
    tokens: int


@dataclass(frozen=True, eq=False)
class Job:
    """One choice of one request. Its settings are the effective ones: canvas, steps and seed are settled."""

    request_id: str
    item_index: int  # Among all choices of the request, prompt by prompt.
    prompt: Prompt
    settings: RequestSettings
    retry_count: int = 0
    received: float = field(default_factory=time.time)
    streamed: bool = True  # False if only the result will be read. A service may then leave the other events out.
    candidate: int = 0  # Under `best_of`, its number among its prompt's candidates.
    scoring: Scoring | None = None  # With this, the job scores and generates nothing.
    open_ended: bool = False  # The canvas is all the room that there is, since nothing gave it a length.
    grammar: Grammar | None = None  # That of `structured_outputs`.


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability as of its last commit, and the likeliest (token id, log-probability) pairs then."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Delta:
    """Text that can no longer be remasked or cut. A job's deltas, joined, are its result's text."""

    job: Job
    text: str
    logprobs: list[TokenLogprob]


@dataclass(frozen=True)
class Step:
    """What one pass did, for a job that asked for a trace. `record` is ready for JSON.

    It holds `pass` (from 0), `block`, `commits` (position, token_id, token, confidence, and for a refill
    previous_token_id and previous_token) and `remasks` (position, token_id, token, confidence, score). The first
    also holds `canvas` (length, block_length, end_token_ids, and for a block-causal model block_offset, the prompt's
    tokens in the first block), which is all that it takes to draw the rest. Some settings add keys:

    - `edit_threshold`: `edits`, shaped like refills.
    - `trace_scores`: `scores` (position, score) of the check, and beside `answer_score` the `answer_token_scores`.
    - `structured_outputs`: `rejected`, earlier commits that the grammar masked again before this pass's own.
    - `max_tries`: `try` (from 0). The pass that ends a try holds `reopened`, the positions that are masked for the
      next, or else `kept_try`, the try whose canvas is returned.

    The pass in which a critic judges the answer holds `answer_score`, which is null if a grammar chose tokens.
    """

    job: Job
    record: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """The last event of a job. Every accepted job gets exactly one, however it ends."""

    job: Job
    status: Status
    text: str
    finish_reason: Literal["stop", "length"] | None  # None unless the status is "ok".
    token_ids: list[int]  # The tokens of the reply.
    canvas_ids: list[int]  # The whole canvas; after an early stop it still holds masks.
    stats: dict[str, Any]  # The stats row.
    logprobs: list[TokenLogprob] = field(default_factory=list)
    trace: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    too_large: bool = False  # It failed for its size, so sending it again is of no use.
    likelihoods: list[Likelihood] = field(default_factory=list)  # Of a job that scores.
    rank_score: float = 0.0  # The judge's score, also where a grammar makes it no probability. It orders `best_of`.


Event = Delta | Step | Result


def pick_best(results: Sequence[Result]) -> list[Result]:
    """Of one request's results in order, each prompt's `n` candidates that were judged best, the best first."""
    settings = results[0].job.settings if results else RequestSettings()
    if settings.candidates == settings.n:
        return list(results)
    groups = (results[start : start + settings.candidates] for start in range(0, len(results), settings.candidates))
    return [each for group in groups for each in sorted(group, key=_doubt)[: settings.n]]


def _doubt(result: Result) -> tuple[bool, float]:
    score = result.stats["answer_score"]
    return score is None, -(result.rank_score if score is None else score)
