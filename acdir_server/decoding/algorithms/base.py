"""What the scheduler and the runner know of a job, whether it generates or scores. Nothing here needs torch.

For each pass an algorithm offers *segments*, the tokens to compute, and a *logits request*. It gets a
`StepOutput` back, and only then changes. Positions count from the first token after the prompt, except in a view.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from acdir_server.decoding.cache import CachePolicy, Segment
from acdir_server.decoding.retry import Retry
from acdir_server.jobs import Job
from acdir_server.networks.card import ActorCard

_NO_ROWS = np.empty((0, 3), np.int64)
_PLAIN_CARD = ActorCard("", 0, 0, 0, 0, None, None, True, ())


class LogitsRequest(NamedTuple):
    """The positions that get logits in one pass. Their rows come in the order of these fields."""

    open: list[int]  # The block's masks, which compete for the step's share.
    refills: list[int]  # Remasked positions; all are filled.
    visible: list[int]  # The tokens to check; none if this pass has no check.
    share: int  # What the schedule gives this step. The unmask policy has the last word.
    judged: Sequence[int] = ()  # The tokens of a finished reply, to be judged as a whole.
    # [rows, 3], in the order of the views: a view, a position in it, and a token whose probability is of interest.
    # The work itself decides what to do with these. All other rows are read from its first view.
    asked: np.ndarray = _NO_ROWS
    restricted: range = range(0)  # At these positions, only `allowed` tokens may be written:
    allowed: np.ndarray | None = None  # one bit for each token, in an array of int32.
    unrestricted_rows: int = 0  # The last asked rows, which ignore that restriction.


class Commit(NamedTuple):
    position: int
    token: int
    confidence: float
    logprob: float
    top: list[tuple[int, float]]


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


@dataclass(slots=True)
class StepOutput:
    """What the device decided for one work in one pass."""

    commits: list[Commit] = field(default_factory=list)
    check: Check | None = None
    finite: bool = True
    judgement: Judgement | None = None
    candidates: Sequence[Commit] = ()  # For each asked row, what the actor would write there.
    asked_logprobs: Sequence[float] = ()  # For each asked row, if the work `needs_distribution`.
    proposals: Iterable[Commit] = ()  # If the work `reads_proposals`: for each open position, by falling priority.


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
    rejected: Sequence[int] = ()  # The earlier commits that a grammar has masked again.
    dictated: bool = False  # Whether a grammar chose some of the judged tokens, so that the score means nothing.


@dataclass(frozen=True)
class Method:
    """A remask rule or an unmask policy with its plug-in options. Equal methods run as one batch."""

    name: str
    options_json: str = ""
    options: Any = field(default=None, compare=False)  # An instance of the plug-in's `Options`.


@dataclass(frozen=True)
class DecodingContext:
    """What the engine adds to a job's own settings. The defaults suit LLaDA with built-in methods and no judge."""

    card: ActorCard = _PLAIN_CARD
    chunk_tokens: int = 2**31  # Work that can be cut up, such as a prefill, takes at most this much of one pass.
    rule: Method | None = None
    policy: Method | None = None
    judge: Method | None = None  # The rule that gives the `answer_score`.
    accept_score: float = 0.5
    retry: Retry = field(default_factory=Retry)
    cache_slots: int = 2**31  # The size of the whole cache.


class DecodingAlgorithm(ABC):
    needs_distribution: ClassVar[bool] = False
    cache: CachePolicy
    cache_slots: int
    segments: list[Segment]  # Those of the next pass.

    def __init__(self, job: Job, context: DecodingContext) -> None:
        self.job = job
        self.settings = job.settings
        self.context = context
        self.policy = context.policy or Method(job.settings.unmask_policy)
        self.rule = context.rule or Method(job.settings.remask_method)
        self.offset = len(job.prompt.ids)
        self.copies = 2 if job.settings.cfg_scale else 1  # Guidance gives each view a twin with the prompt masked.
        # Noise and a token's age follow `passes`. It leaves prefills out, since their number depends on the load.
        self.passes = self.prefill_passes = 0
        self.drafts = self.accepted_drafts = 0  # An accepted one counts in `passes`, yet took none.
        self.speculates = False
        self.cached_tokens = 0  # Of the prompt, taken over from another request.

    @property
    def cost(self) -> int:
        """The tokens that the next pass computes."""
        tokens = 0
        for segment in self.segments:
            tokens += segment.stop - segment.start
        return tokens

    @property
    def relies_on_cache(self) -> bool:
        return self.cache_slots > 0 and self.segments[0].stop - self.segments[0].start < self.segments[0].seen

    @property
    def most_cache_slots(self) -> int:
        """The `cache_slots` that it can grow to."""
        return self.cache_slots

    @property
    def outgrew_cache(self) -> bool:
        """Whether the next pass needs more than `cache_slots`."""
        return False

    def grow_cache(self) -> None:
        """Raise `cache_slots`, and plan to compute the new, empty cache."""
        raise NotImplementedError

    @property
    def reads_proposals(self) -> bool:
        return self.speculates

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    def query(self) -> LogitsRequest:
        segment = self.segments[0]
        if not segment.is_prefill:
            return self._query()
        # A prefill decides nothing. One row shows whether its states are finite.
        return LogitsRequest([], [], [], 0, asked=np.array([(0, segment.stop - 1 - self.offset, 0)]))

    def update(self, outcome: StepOutput) -> Change | None:
        """Take the output of the pass, and plan the next. There is a change wherever the trace gets a record."""
        segment, change = self.segments[0], None
        self.cache.store(segment)
        if segment.is_prefill:
            self.prefill_passes += 1
        else:
            change = self._update(outcome)
            self.passes += 1
        self._plan()
        return change

    def predict_next_segment(self, share: int) -> Segment | None:
        """Its only view once the next pass has committed `share` tokens, if that pass can change nothing else."""
        return None

    def take_prefix(self, tokens: int) -> None:
        """Note that the empty cache has been given this many tokens of the prompt."""
        if not self.passes:
            self.cached_tokens = tokens
        self.cache.store(Segment(0, tokens, tokens))
        self._plan()

    def _with_twins(self, segments: list[Segment], prompt_masked: Sequence[np.ndarray]) -> list[Segment]:
        cache_offset = self.cache_slots // 2 if self.cache_slots else None
        return segments + [
            segment._replace(tokens=tokens, cache_offset=cache_offset, twin_of=index)
            for index, (segment, tokens) in enumerate(zip(segments, prompt_masked, strict=True))
        ]

    @abstractmethod
    def _plan(self) -> None:
        """Set `segments`."""

    @abstractmethod
    def _query(self) -> LogitsRequest: ...

    @abstractmethod
    def _update(self, output: StepOutput) -> Change | None: ...
