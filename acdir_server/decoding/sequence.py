"""One answer being decoded: its canvas, what it needs from the next pass, and how the outcome moves it on.

Two blocks matter. Tokens are committed in `block`. Checks look at the window that ends with `checked_block`, which is
the same block or, until a check of it finds no mask and remasks nothing, the one before. So a block's closing check
rides on the next block's first pass. All positions here count from the start of the canvas.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from acdir_server.decoding.schedule import Schedule
from acdir_server.jobs import Job
from acdir_server.metrics.remask import RemaskCounters
from acdir_server.settings import CACHED_MODES, MAX_REMASKS_PER_STEP, MAX_WINDOW
from acdir_server.setup import SpecialIds
from acdir_server.text.tokenizer import Tokenizer
from acdir_server.text.transcript import Transcript


class Feed(NamedTuple):
    """A pass computes tokens [start, stop) of the whole sequence, and they attend to its first `seen`."""

    start: int
    stop: int
    seen: int


class Turn(NamedTuple):
    """The positions that a pass decides for one sequence. Their rows come in this order."""

    open: list[int]  # The block's masks, which compete for the step's share.
    refills: list[int]  # Remasked positions; all are filled.
    visible: list[int]  # The tokens to check; none if this pass has no check.
    share: int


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


@dataclass(slots=True)
class Outcome:
    commits: list[Commit] = field(default_factory=list)
    check: Check | None = None
    finite: bool = True


class Change(NamedTuple):
    """What a pass really did."""

    block: int
    commits: list[Commit]
    replaced: dict[int, int]  # For each refill, the token that was there before.
    remasks: list[Remask]


class Sequence:
    def __init__(self, job: Job, special: SpecialIds, tokenizer: Tokenizer, safe_confidence: float | None) -> None:
        self.job = job
        self.settings = settings = job.settings
        self.schedule = Schedule(settings.gen_length, settings.block_length, settings.block_steps)
        self._mask = special.mask
        self._safe_confidence = np.inf if safe_confidence is None else safe_confidence

        length = settings.gen_length
        self.offset = len(job.prompt.ids)
        self.tokens = np.array([*job.prompt.ids, *[special.mask] * length, *job.prompt.suffix_ids], np.int32)
        self.canvas = self.tokens[self.offset : self.offset + length]
        self.commit_probability = np.zeros(length, np.float32)
        self.commit_pass = np.zeros(length, np.int32)
        self.times_remasked = np.zeros(length, np.int8)
        self.last_commits: dict[int, Commit] = {}

        self.passes = self.block = self.checked_block = self._step = 0
        self.checking = settings.remask_method != "actor_only"
        self.counters = RemaskCounters()
        self.open = list(range(self.schedule.stop(0)))
        self._refills: dict[int, int] = {}  # Remasked positions, and the tokens that they held.
        self._just_refilled: list[int] = []  # The cache still holds masks there.
        self._unchecked: set[int] = set()  # Commits that must pass a check before the answer may end.
        self._cached_block: int | None = None

        ends = () if settings.ignore_eos else special.ends
        limit = min(settings.max_tokens or length, length)
        self.transcript = Transcript(tokenizer, ends, settings.stop, limit, after=job.prompt.ids)
        self.copies = 2 if settings.cfg_scale else 1  # Guidance also runs the sequence with its prompt masked.
        self.cache_slots = self.copies * len(self.tokens) if settings.llada_fast_mode in CACHED_MODES else 0
        self.feed = self._feed()

    @property
    def cost(self) -> int:
        """The tokens that the next pass computes."""
        return self.copies * (self.feed.stop - self.feed.start)

    @property
    def relies_on_cache(self) -> bool:
        return self.feed.stop - self.feed.start < self.feed.seen

    @property
    def finished(self) -> bool:
        end = self.transcript.end
        if end is None or self._refills:
            return False
        return not self.checking or all(position >= end.reach for position in self._unchecked)

    @property
    def final_tokens(self) -> int:
        """How many of the first tokens no check can reach any more."""
        return self._window_start() if self.checking else self._first_mask()

    @property
    def masked_share(self) -> float:
        return 1 - (len(self.last_commits) - len(self._refills)) / len(self.canvas)

    @property
    def remask_room(self) -> int:
        budget = self.settings.max_total_remask_per_sample
        return min(budget - self.counters.remasks, MAX_REMASKS_PER_STEP) if budget else MAX_REMASKS_PER_STEP

    def without_prompt(self) -> np.ndarray:
        tokens = np.full_like(self.tokens, self._mask)
        tokens[self.offset : self.offset + len(self.canvas)] = self.canvas
        return tokens

    def turn(self) -> Turn:
        visible = []
        if self.checking and not (self._refills and self.settings.reforward_after_remask):
            start, stop = self._window_start(), self.schedule.stop(self.checked_block)
            visible = (np.flatnonzero(self.canvas[start:stop] != self._mask) + start).tolist()
        share = 1 if self.settings.unmask_policy == "threshold" else self.schedule.share(self.block, self._step)
        return Turn(self.open, list(self._refills), visible, min(share, len(self.open)))

    def update(self, outcome: Outcome) -> Change:
        block, check, commits = self.block, outcome.check, outcome.commits
        remasks = check.remasks if check else []
        if check:
            self._note_check(check)
        if remasks and self.settings.reforward_after_remask:
            commits = []  # They were chosen beside the tokens that now go; the next pass chooses again.
        replaced = self._commit(commits)
        self._remask(remasks)
        self.passes += 1
        self._cached_block = block
        self.transcript.extend(self.canvas[len(self.transcript.tokens) : self._first_mask()].tolist())
        self._move_on()
        return Change(block, commits, replaced, remasks)

    def _note_check(self, check: Check) -> None:
        positions, scores = [each.position for each in check.remasks], [each.score for each in check.remasks]
        self.counters.decision(positions, scores, check.candidates, check.log_probability)
        self.checking = self.remask_room > 0
        if not check.remasks:
            stop = self.schedule.stop(self.checked_block)
            self._unchecked = {position for position in self._unchecked if position >= stop}
            if not self._refills:
                self.checked_block = self.block

    def _commit(self, commits: list[Commit]) -> dict[int, int]:
        replaced = {}
        for commit in commits:
            position = commit.position
            self.canvas[position] = commit.token
            self.last_commits[position] = commit
            if position in self._refills:
                replaced[position] = self._refills.pop(position)
                self.counters.refill(self.settings.reforward_after_remask, replaced[position] != commit.token)
            if self.checking:
                self.commit_probability[position] = probability = np.exp(commit.logprob)
                self.commit_pass[position] = self.passes
                if probability < self._safe_confidence:
                    self._unchecked.add(position)
        if len(commits) > len(replaced):
            self.open = [position for position in self.open if position not in self.last_commits]
            self._step += 1
        self._just_refilled = list(replaced)
        return replaced

    def _remask(self, remasks: list[Remask]) -> None:
        for position, token, *_ in remasks:
            self.canvas[position] = self._mask
            self.times_remasked[position] += 1
            self._refills[position] = token
            self.transcript.take_back(position)

    def _move_on(self) -> None:
        if not self.checking:
            self.checked_block = self.block
        # The last block, once full, always establishes an end.
        if not (self.open or self._refills or self.transcript.end) and self.checked_block == self.block:
            self.block += 1
            self._step = 0
            self.open = list(range(self.schedule.start(self.block), self.schedule.stop(self.block)))
        self.feed = self._feed()

    def _feed(self) -> Feed:
        mode, whole = self.settings.llada_fast_mode, len(self.tokens)
        block_stop = self.offset + self.schedule.stop(self.block)
        if mode == "truncate_future":
            return Feed(0, block_stop, block_stop)
        if mode not in CACHED_MODES or self._cached_block != self.block:
            return Feed(0, whole, whole)
        start = self._window_start() if self.checking else self.schedule.start(self.block)
        start = min([start, *self._refills, *self._just_refilled])
        return Feed(self.offset + start, block_stop if mode == "dual_cache" else whole, whole)

    def _window_start(self) -> int:
        """Where the widest window that the settings allow starts."""
        forced = self.settings.force_remask_window
        return self.schedule.start(self.checked_block + 1 - (forced if forced > 0 else MAX_WINDOW))

    def _first_mask(self) -> int:
        return min([self.open[0] if self.open else self.schedule.stop(self.block), *self._refills])
