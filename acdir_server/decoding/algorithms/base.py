"""The interface between the engine and a decoding algorithm. Nothing here needs torch.

For each pass an algorithm plans *segments*, the runs of tokens to compute, and a *logits request*, the positions that
need logits. The algorithm changes only when it is given that pass's `StepOutput`, so a failed pass can be run again.
Positions count from the first token after the prompt, except in a segment.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from acdir_server.decoding.cache import CachePolicy, Segment, cache_policy
from acdir_server.decoding.retry import Retry
from acdir_server.jobs import Job, Likelihood
from acdir_server.networks.card import ActorCard
from acdir_server.text.special_ids import SpecialIds
from acdir_server.text.tokenizer import Tokenizer

_NO_ROWS = np.empty((0, 3), np.int64)


class Tempering(NamedTuple):
    """How to sample the asked rows of a canvas. The arrays have an entry for each row."""

    temperature: float
    keys: np.ndarray  # The bits of each row's noise.
    pinned: np.ndarray  # Where the asked token is certain, whatever the model predicts.


class Draws(NamedTuple):
    """A sample for each row that had a `Tempering`."""

    tokens: np.ndarray
    logprobs: np.ndarray  # Of those tokens, before the temperature.
    entropy: np.ndarray  # After the temperature.
    conditioning: Any  # For the next step's segment. It stays on the device.


class LogitsRequest(NamedTuple):
    """The positions that get logits in one pass. Their rows come in the order of these fields."""

    open: list[int]  # Undecided positions that compete for the step's share.
    refills: list[int]  # Remasked positions; all are filled.
    visible: list[int]  # The tokens to check; none if this pass has no check.
    share: int  # How many tokens the schedule gives this step. The unmask policy may commit another number.
    judged: Sequence[int] = ()  # The tokens of a finished reply, to be judged as a whole.
    context: Sequence[int] = ()  # The open block's tokens, which the gate reads beside the candidates.
    # [rows, 3], in the order of the segments: a segment, a position, and a token whose probability is wanted. Nothing
    # is committed for these rows. All other rows are read from the first segment.
    asked: np.ndarray = _NO_ROWS
    tempering: Tempering | None = None
    restricted: range = range(0)  # The positions at which only `allowed` tokens may be written.
    allowed: np.ndarray | None = None  # One bit for each token, in an array of int32.
    is_probed: bool = False  # Whether the last two asked rows give a `Probe`. The last ignores the restriction.
    noise_lag: int | None = None  # If set, a row gets the noise of pass `position - noise_lag`, not of this pass.


class Commit(NamedTuple):
    position: int
    token: int
    confidence: float
    logprob: float
    top: list[tuple[int, float]]
    gate_score: float = 0.0  # 0 unless the gate chose this commit.
    # For a judge: the actor's probability before any bias, penalty or restriction. NaN for a token that took no pass.
    unforced_probability: float | None = None
    is_forced: bool = False  # Whether a grammar chose this token, or removed much of the position's probability.
    # If asked for: the log-probability after the temperature and the filters. `top` then holds such values too.
    processed_logprob: float | None = None

    @classmethod
    def given(cls, position: int, token: int) -> "Commit":
        """Return the commit of a token that the actor did not choose, and that took no pass."""
        return cls(position, token, 1.0, 0.0, [], unforced_probability=math.nan, is_forced=True)


class Probe(NamedTuple):
    """What a restriction did at its position."""

    free: Commit  # The choice without the restriction.
    allowed_logprob: float  # Of all allowed tokens together.


class Remask(NamedTuple):
    position: int
    token: int
    probability: float
    score: float


class Check(NamedTuple):
    remasks: list[Remask]
    candidates: int
    log_probability: float
    scores: Sequence[tuple[int, float]] = ()  # Each visible position and its score, under `trace_scores`.


class Judgement(NamedTuple):
    score: float  # The probability that the answer is right.
    token_scores: np.ndarray  # For each judged token, the log-odds that it is wrong.
    blame: np.ndarray | None = None  # As in `AnswerVerdict`.


@dataclass(slots=True)
class StepOutput:
    """What the device decided for one request in one pass."""

    commits: list[Commit] = field(default_factory=list)
    check: Check | None = None
    finite: bool = True
    judgement: Judgement | None = None
    draws: Draws | None = None
    candidates: Sequence[Commit] = ()  # For each asked row, the token that the actor would write there.
    probe: Probe | None = None
    asked_logprobs: Sequence[float] = ()  # For each asked row, if the algorithm `needs_distribution`.
    # For each asked row, all of `unmask`'s columns, if the algorithm `needs_distribution`.
    asked_rows: np.ndarray = field(default_factory=lambda: _NO_ROWS)
    proposals: Iterable[Commit] = ()  # If the algorithm `reads_proposals`: for each open position, by falling priority.


class Change(NamedTuple):
    """What a pass did to the canvas, for the trace."""

    block: int
    commits: list[Commit]
    replaced: dict[int, int]  # For each refill and edit, the token that was there before.
    remasks: list[Remask]
    edits: Sequence[Commit] = ()
    scores: Sequence[tuple[int, float]] = ()
    try_index: int = 0
    judgement: Judgement | None = None
    reopened: Sequence[int] = ()  # The committed positions that the next try starts without.
    banned: tuple[int, Commit] | None = None  # The try that the next one goes back to, and the commit that it bans.
    # In a try's first pass: the commits that it took from another try than the previous one, each with its pass.
    restored: Sequence[tuple[Commit, int]] = ()
    rejected: Sequence[int] = ()  # The earlier commits that a grammar has masked again.
    has_given_text: bool = False  # Whether the actor did not write all of the judged reply, so its score means nothing.
    figures: Mapping[str, float] | None = None  # The algorithm's own keys of the trace record.


@dataclass(frozen=True)
class Method:
    """A remask rule, an unmask policy or a sampler with its plug-in options. Equal methods run as one batch."""

    name: str
    options_json: str = ""
    options: Any = field(default=None, compare=False)  # An instance of the plug-in's `Options`.


@dataclass(frozen=True)
class DecodingContext:
    """What the engine adds to a job's own settings."""

    card: ActorCard
    special: SpecialIds
    tokenizer: Tokenizer
    policy: Method
    rule: Method = field(default_factory=lambda: Method("actor_only"))
    chunk_tokens: int = 2**31  # The most tokens of one pass for work that can be split, such as a prefill.
    cache_tokens: int = 2**31  # The longest sequence that the whole cache can hold for this job.
    window_tokens: int = 2**31  # The slots of the sliding layers' cache.
    safe_confidence: float = np.inf  # A commit at this probability or above needs no closing check.
    judge: Method | None = None  # The rule that gives the `answer_score`.
    gate: Method | None = None  # The rule that scores candidates.
    accept_score: float = 0.5
    retry: Retry = field(default_factory=Retry)
    sequence_tokens: int = 2**31  # The server's context length.
    max_gen_length: int = 2**31
    sampler: Method | None = None  # The plug-in that `algorithm` names.


class DecodingAlgorithm(ABC):
    """Decodes one job. An algorithm never calls the model, so different algorithms can share a pass."""

    needs_distribution: ClassVar[bool] = False
    segments: list[Segment]  # Of the next pass.
    max_length: int  # The most tokens that the sequence can reach, the prompt included.

    def __init__(self, job: Job, context: DecodingContext) -> None:
        self.job, self.settings, self.context = job, job.settings, context
        self.offset = len(job.prompt.ids)
        self.copies = job.copies
        self.cache: CachePolicy = self._empty_cache()
        # Noise and a token's age follow `passes`, which leaves prefills out, since their number depends on the load.
        self.passes = self.prefill_passes = 0
        self.speculates = False

    @property
    def cost(self) -> int:
        """The tokens that the next pass computes."""
        tokens = 0
        for segment in self.segments:
            tokens += segment.stop - segment.start
        return tokens

    @property
    def cache_tokens(self) -> int:
        """The positions for which each copy needs cache now. It may grow up to `max_length`."""
        return self.max_length if self.cache.keeps_cache else 0

    @property
    def window_tokens(self) -> int:
        """The slots in sliding layers without which the job cannot finish."""
        return 0

    @property
    def earliest_start(self) -> int:
        """No later segment starts before this, unless the cache is reset. A sliding layer needs no older window."""
        return 0

    @property
    def relies_on_cache(self) -> bool:
        """Whether the next pass reads keys that earlier passes cached."""
        segment = self.segments[0]
        return self.cache.keeps_cache and segment.stop - segment.start - segment.unstored < segment.seen

    @property
    def reads_proposals(self) -> bool:
        return self.speculates

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def plan(self) -> None:
        """Set `segments`."""

    def logits_request(self) -> LogitsRequest:
        segment = self.segments[0]
        if not segment.is_prefill:
            return self._logits_request()
        # A prefill decides nothing. Its last row shows whether the states are finite.
        position = segment.stop - 1 + self.context.card.logit_shift - self.offset
        return LogitsRequest([], [], [], 0, asked=np.array([(0, position, 0)]))

    def update(self, output: StepOutput) -> Change | None:
        """Take the output of the pass, and plan the next. Returns a change if the trace gets a record."""
        segment, change = self.segments[0], None
        self.cache.store(segment)
        if segment.is_prefill:
            self.prefill_passes += 1
        else:
            change = self._update(output)
            self.passes += 1
        self.plan()
        return change

    def predict_next_segment(self, share: int) -> Segment | None:
        """Return the segment to run after the pending pass commits `share` tokens, or None if its output decides."""
        return None

    def guess_next_segment(self, share: int) -> Segment | None:
        """Return a segment that may well run next. Whatever does run next must write all keys that this one writes."""
        return None

    def reset_cache(self, valid_tokens: int = 0) -> None:
        """Plan again for a cache that holds only this many tokens of the prompt."""
        self.cache = self._empty_cache()
        if valid_tokens:
            self.cache.store(Segment(0, valid_tokens, valid_tokens))
        self.plan()

    def _empty_cache(self) -> CachePolicy:
        return cache_policy(self.job, self.context.card, self.context.chunk_tokens // self.copies)

    def _with_twins(self, segments: list[Segment], prompt_masked: Sequence[np.ndarray]) -> list[Segment]:
        """Return the segments, and then for guidance a twin of each with these tokens."""
        return segments + [
            segment._replace(tokens=tokens, page_table=1 if self.cache.keeps_cache else None, twin_of=index)
            for index, (segment, tokens) in enumerate(zip(segments, prompt_masked, strict=True))
        ]

    @abstractmethod
    def _logits_request(self) -> LogitsRequest: ...

    @abstractmethod
    def _update(self, output: StepOutput) -> Change | None: ...


class ScoringAlgorithm(DecodingAlgorithm):
    """Computes the likelihoods of a job's continuations."""

    needs_distribution = True
    masked_views = 0  # The masked copies of continuations that the model has read so far.

    @abstractmethod
    def likelihoods(self) -> list[Likelihood]: ...
