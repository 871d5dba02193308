"""An engine's inputs and outputs, as plain picklable data."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from acdir_server.settings import RequestSettings
from acdir_server.text.banned_words import BannedWords
from acdir_server.text.grammar.compiler import Grammar
from acdir_server.text.prompts import Prompt
from acdir_server.text.reply_format import ReplyFormat
from acdir_server.text.reply_reader import AssistantMessage, ReplyReader

Status = Literal["ok", "cancelled", "failed"]
Masks = tuple[tuple[int, ...], ...]  # Each mask lists positions in a continuation.


@dataclass(frozen=True)
class Scoring:
    """Continuations of a job's prompt, to be scored."""

    indices: tuple[int, ...]  # Each continuation's item index in the request.
    continuations: tuple[tuple[int, ...], ...]
    samples: int
    is_greedy: bool
    given_masks: tuple[Masks, ...] = ()  # For each continuation, if the request gave them. Otherwise masks are drawn.

    @property
    def masks(self) -> list[int]:
        if self.given_masks:
            return list(map(len, self.given_masks))
        return [count_masks(continuation, self.samples) for continuation in self.continuations]


def count_masks(continuation: Sequence[int], samples: int) -> int:
    """Return how many masks score a continuation: every possible mask, up to `samples`."""
    return min(2 ** len(continuation) - 1, samples)


@dataclass(frozen=True)
class Hole:
    """A hole before a suffix, whose length is to be found. The job's `gen_length` is its ceiling."""

    anchor: tuple[int, ...]  # The suffix's first tokens, which the search looks for.
    room: int  # The most masks that fit in the context.
    steps: int  # The steps that the request wants over the whole hole, or 0.


@dataclass(frozen=True)
class GivenCanvas:
    tokens: dict[int, int]  # By position.
    holes: tuple[range, ...]


@dataclass(frozen=True)
class Likelihood:
    index: int
    loglikelihood: float  # In nats, summed over the tokens. A bound for diffusion models, unless masks are given.
    std_error: float | None  # 0 if the bound is exact; None if there was only one sample.
    is_greedy: bool | None  # None unless asked for.
    tokens: int
    token_logprobs: list[list[float]] | None = None  # For each given mask, in the order of its positions.


@dataclass(frozen=True)
class JudgedToken:
    token: str
    score: float  # The probability that the token is right.


@dataclass(frozen=True)
class JudgedAnswer:
    answer_score: float  # The probability that the answer is right.
    tokens: tuple[JudgedToken, ...]  # Without the end token.


@dataclass(frozen=True, eq=False)
class TokenLimits:
    """What `allowed_token_ids` and `bad_words` leave."""

    allowed: np.ndarray  # One bit for each token, in an array of int32.
    safe: frozenset[int]  # Tokens that fit at every position, beside any neighbours. There is at least one.
    words: BannedWords | None


@dataclass(frozen=True, eq=False)
class Job:
    """One choice of one request. `settings` holds the effective values, with canvas, steps and seed resolved."""

    request_id: str
    item_index: int  # The index among all choices of the request, ordered by prompt.
    prompt: Prompt
    settings: RequestSettings
    retry_count: int = 0
    received: float = field(default_factory=time.time)
    streamed: bool = True  # False if only the result will be read. A service may then leave the other events out.
    candidate: int = 0  # Under `best_of`, the index among the prompt's candidates.
    hole: Hole | None = None
    canvas: GivenCanvas | None = None
    scoring: Scoring | None = None  # If set, the job scores continuations instead of generating.
    open_ended: bool = False  # No length was given, so the canvas takes all the available room.
    grammar: Grammar | None = None  # From `structured_outputs`, or from tools whose calls must be valid.
    token_limits: TokenLimits | None = None
    answer: tuple[int, ...] | None = None  # If set, the job replays and judges these tokens. They hold no end token.
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)

    def reader(self) -> ReplyReader:
        """Return a new reader, which splits the text of this job's deltas into reasoning, content and tool calls."""
        return ReplyReader(self.reply_format, f"{self.request_id}/{self.received}/{self.item_index}")

    @property
    def needs_judge(self) -> bool:
        return self.answer is not None or self.settings.needs_judge

    @property
    def copies(self) -> int:
        """The copies that a pass computes. Guidance adds a second, with the prompt masked."""
        return 2 if self.settings.cfg_scale else 1


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability at its last commit, with that pass's top (token id, log-probability) pairs."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Delta:
    """Text that can no longer be remasked or cut. A job's deltas, joined, are its result's text."""

    job: Job
    text: str
    logprobs: list[TokenLogprob]
    token_ids: list[int] = field(default_factory=list)  # These two are set under `return_token_ids`.
    commit_steps: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """What one pass did, for a job that asked for a trace. `record` is ready for JSON.

    The record holds `pass` (from 0), `block`, `commits` (position, token_id, token, confidence, and for a refill
    previous_token_id and previous_token) and `remasks` (position, token_id, token, confidence, score). The first record
    also holds `canvas` (length, block_length, end_token_ids, and for a block-causal model block_offset, the prompt's
    tokens in the first block), which is enough to draw the later records. Some settings add keys:

    - `edit_threshold`: `edits`, shaped like refills.
    - `trace_scores`: `scores` (position, score) of the check, and beside `answer_score` the `answer_token_scores`.
    - `structured_outputs`: `rejected`, earlier commits that the grammar masked again before this pass's own.
    - `max_tries`: `try` (from 0). The pass that ends a try holds `reopened`, the positions that are masked for the
      next, or else `kept_try`, the try whose canvas is returned.
    - `retry: backtrack`: `banned` (try, position, token_id, token) beside `reopened`. If that try is an earlier one,
      the next record's `commits` begin with the tokens that return from it, each with `restored_from_pass`.
    - A sampler plug-in: `length`, where the canvas's length changes. Tokens that move are remasked and committed anew.
    - `unmask_policy: critic`: each commit that the gate chose has its `score`.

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
    token_ids: list[int]  # The tokens of the reply. `return_token_ids` adds its end token or stop string.
    canvas_ids: list[int]  # The whole canvas; after an early stop it still holds masks.
    stats: dict[str, Any]  # The stats row.
    logprobs: list[TokenLogprob] = field(default_factory=list)
    trace: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    too_large: bool = False  # The job failed because of its size, so a retry would fail too.
    refused: bool = False  # The engine would not start the job, for a reason that the caller can mend.
    likelihoods: list[Likelihood] = field(default_factory=list)  # Set for a scoring job.
    fills: list[str] | None = None  # Set for a job with a `canvas`: the text of each hole.
    judged: JudgedAnswer | None = None  # Set for a job with an `answer`.
    rank_score: float = 0.0  # The judge's score, which ranks `best_of`. Under a grammar it is no probability.
    # Under `return_token_ids`: the pass that last wrote each token, numbered as in the trace. -1 marks a given token.
    commit_steps: list[int] = field(default_factory=list)

    @property
    def prompt_token_ids(self) -> list[int]:
        return list(self.job.prompt.ids)

    @property
    def message(self) -> AssistantMessage:
        """`text`, split into reasoning, content and tool calls."""
        return AssistantMessage.join(self.job.reader().feed(self.text, is_last=True))


Event = Delta | Step | Result


def pick_best(results: Sequence[Result]) -> list[Result]:
    """Return each prompt's `n` best-scoring candidates, best first, given one request's results."""
    results = sorted(results, key=lambda result: result.job.item_index)
    settings = results[0].job.settings if results else RequestSettings()
    if settings.candidates == settings.n:
        return results
    groups = (results[start : start + settings.candidates] for start in range(0, len(results), settings.candidates))
    return [result for group in groups for result in sorted(group, key=_best_first)[: settings.n]]


def _best_first(result: Result) -> tuple[bool, float]:
    score = result.stats["answer_score"]
    return score is None, -(result.rank_score if score is None else score)
