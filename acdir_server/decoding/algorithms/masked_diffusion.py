"""One answer being decoded: its canvas, what it needs from the next pass, and how the output moves it on.

Two blocks matter. Tokens are committed in `block`. Checks look at the window that ends with `checked_block`, which is
the same block or, until a check of it finds no mask and remasks nothing, the one before. So a block's closing check
rides on the next block's first pass. All positions here count from the start of the canvas.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from acdir_server.decoding.algorithms.base import (
    Change,
    Check,
    Commit,
    DecodingAlgorithm,
    DecodingContext,
    Judgement,
    LogitsRequest,
    Remask,
    StepOutput,
)
from acdir_server.decoding.cache import Focus, Segment, cache_policy
from acdir_server.decoding.editing import BlockEditor
from acdir_server.decoding.endings import all_tokens_but, endings
from acdir_server.decoding.noise import Use, gumbel, pass_keys, uniform
from acdir_server.decoding.schedule import schedule_of
from acdir_server.jobs import Job
from acdir_server.metrics.remask import RemaskCounters
from acdir_server.settings import MAX_WINDOW, USUAL_GEN_LENGTH
from acdir_server.text.detokenizer import Detokenizer
from acdir_server.text.special_ids import SpecialIds
from acdir_server.text.tokenizer import Tokenizer

_FIXED_SHARE_POLICIES = ("confidence", "entropy", "margin", "random", "sequential")


class _Try(NamedTuple):
    canvas: np.ndarray
    last_commits: dict[int, Commit]
    detokenizer: Detokenizer


class MaskedDiffusion(DecodingAlgorithm):
    # The state of the present try:
    detokenizer: Detokenizer
    times_remasked: np.ndarray
    block: int
    _block_start: int
    _block_stop: int
    checked_block: int
    open: list[int]  # The block's masks that were never committed.
    _step: int
    _editor: BlockEditor | None
    _refills: dict[int, int]  # Remasked positions, and the tokens that they held.
    _unchecked: set[int]  # Commits that must pass a check before the answer may end.

    def __init__(
        self,
        job: Job,
        special: SpecialIds,
        tokenizer: Tokenizer,
        safe_confidence: float | None,
        context: DecodingContext | None = None,
    ) -> None:
        super().__init__(job, context or DecodingContext())
        self.schedule = schedule_of(job.settings, self.context.card, self.offset)
        if job.open_ended:  # It ends where the cache does, if that comes before the end of the context.
            slots = self.context.cache_slots // self.copies
            room = max(slots - slots % job.settings.block_length - self.offset, self.schedule.stop(0))
            self.schedule = replace(self.schedule, gen_length=min(self.schedule.gen_length, room))
        self._usual_length = self.schedule.stop(int(self.schedule.block_of(np.array(USUAL_GEN_LENGTH - 1))))
        self._special, self._tokenizer, self._mask = special, tokenizer, special.mask
        self._safe_confidence = np.inf if safe_confidence is None else safe_confidence

        length = self.schedule.gen_length
        parts = (job.prompt.ids, np.full(length, special.mask), job.prompt.suffix_ids)
        self.tokens = np.concatenate([np.asarray(part, np.int32) for part in parts])
        self.canvas = self.tokens[self.offset : self.offset + length]
        self.commit_probability = np.zeros(length, np.float32)
        self.commit_pass = np.zeros(length, np.int32)
        self.last_commits: dict[int, Commit] = {}
        self.cache = cache_policy(job, self.context.card, self.context.chunk_tokens // self.copies)
        # A block-causal cache starts with room for a usual reply, and grows with a longer one.
        reserved = self.offset + self._usual_length if self.context.card.block_causal else len(self.tokens)
        self.cache_slots = self.copies * reserved if self.cache.keeps_cache else 0

        self.speculates = job.settings.speculate > 0 and self.cache.keeps_cache
        self.proposals: Iterable[Commit] = ()  # What the last step would have committed, in that order.
        # Of a guess: for each assumed token, the sequence whose pass would commit it.
        self.drafted: dict[int, MaskedDiffusion] = {}

        self.checking = job.settings.remask_method != "actor_only"
        self._fixed_course = (
            self.context.card.block_causal
            and job.settings.unmask_policy in _FIXED_SHARE_POLICIES
            and job.settings.edit_threshold is None
            and not (self.context.judge or job.settings.cfg_scale or self.speculates)
            and not (job.grammar or job.settings.min_tokens)
        )
        self.counters = RemaskCounters()
        self.edit_count = 0
        self.answer_scores: list[float] = []  # One for each try that has been judged.
        self.kept_try: int | None = None  # Set once no further try will follow.
        self._best: _Try | None = None
        self._postponed: set[int] = set()  # Positions that this try commits last in their block.
        if job.candidate and not job.settings.temperature:  # Greedy candidates would all be the same.
            self._explore()
        self._begin_try()
        self._plan()

    @property
    def segment(self) -> Segment:
        """The canvas's own view in the next pass."""
        return self.segments[0]

    @property
    def finished(self) -> bool:
        return self.kept_try is not None if self.context.judge else self._try_finished

    @property
    def final_tokens(self) -> int:
        """How many of the first tokens no check, edit or retry can reach any more."""
        if self.settings.max_tries > 1:
            return 0
        if self.checking:
            return self._window_start()
        return self._block_start if self._editing else self._first_mask()

    @property
    def is_dictated(self) -> bool:
        """Whether a grammar, and not the actor, chose some of the reply's tokens."""
        return False

    @property
    def masked_share(self) -> float:
        """A critic reads this as the time. An open-ended canvas counts as one of the usual length, as in training."""
        length = self._usual_length if self.job.open_ended else len(self.canvas)
        return max(1 - (len(self.last_commits) - len(self._refills)) / length, 0.0)

    @property
    def most_cache_slots(self) -> int:
        return self.copies * len(self.tokens) if self.cache_slots else 0

    @property
    def outgrew_cache(self) -> bool:
        return 0 < self.cache_slots < self.copies * (self.offset + self._block_stop)

    def grow_cache(self) -> None:
        length = min(2 * self._block_stop, len(self.canvas))
        self.cache_slots = self.copies * (self.offset + length)
        self.cache = cache_policy(self.job, self.context.card, self.context.chunk_tokens // self.copies)
        self._plan()

    @property
    def remask_room(self) -> int:
        budget, per_step = self.settings.max_total_remask_per_sample, self.settings.max_remasks_per_step
        return min(budget - self.counters.remasks, per_step) if budget else per_step

    def share_after(self, steps: int) -> int:
        """What the schedule gives the step of this block that follows `steps` more."""
        return max(self.schedule.share(self.block, self._step + steps), 1)

    def fork(self) -> Self:
        """A copy that can take a step without remasks, and leave this one as it is."""
        fork = copy(self)
        fork.tokens = self.tokens.copy()
        fork.canvas = fork.tokens[self.offset : self.offset + len(self.canvas)]
        fork.commit_probability, fork.commit_pass = self.commit_probability.copy(), self.commit_pass.copy()
        fork.last_commits, fork._refills = dict(self.last_commits), dict(self._refills)
        fork.cache, fork._editor, fork._unchecked = copy(self.cache), copy(self._editor), set(self._unchecked)
        if self.checking or self._refills:
            fork.counters = replace(self.counters, decisions=list(self.counters.decisions))
        fork.detokenizer = self.detokenizer.copy()
        return fork

    def predict_next_segment(self, share: int) -> Segment | None:
        segment, schedule = self.segments[0], self.schedule
        if not self._fixed_course or self.checking or self._refills or segment.is_prefill:
            return None
        start, stop = segment.stop - segment.block_length, segment.stop
        if share >= len(self.open):  # The block's final tokens are stored by the next one's first pass.
            if self.block + 1 == schedule.blocks or stop + segment.block_length > self.cache_slots:
                return None
            stop += segment.block_length
        return Segment(start, stop, stop, self.tokens, 0, segment.block_length)

    @property
    def _editing(self) -> bool:
        return self._editor is not None and not self._editor.done

    @property
    def _reply_written(self) -> bool:
        """Only a check can still change it. A block-causal model always finishes the block in which the reply ends."""
        end = self.detokenizer.end
        if end is None or self._refills:
            return False
        in_open_block = (self.open or self._editing) and end.reach > self._block_start
        return not (in_open_block and self.context.card.block_causal)

    @property
    def _try_finished(self) -> bool:
        end = self.detokenizer.end
        if end is None or not self._reply_written:
            return False
        return not self.checking or all(position >= end.reach for position in self._unchecked)

    def _plan(self) -> None:
        offset, stop = self.offset, self.offset + self._block_stop
        # The judge shares a closing check's pass where that is exact, and else gets one of its own.
        self.judging = bool(self.context.judge) and (self._reply_written if self.cache.exact else self._try_finished)
        if self.judging:
            segment = self.cache.exact_segment(self.tokens, Focus(offset, stop, offset))
        else:
            start, first_read = self._window_start() if self.checking else self._block_start, self._first_mask()
            if self.checking or self._editing:
                first_read = min(start, first_read)
            segment = self.cache.segment(self.tokens, Focus(offset + start, stop, offset + first_read))
        self.segments = (
            self._with_twins([segment], [self._mask_prompt(segment.tokens)]) if self.copies > 1 else [segment]
        )

    def _query(self) -> LogitsRequest:
        judged = range(self.detokenizer.end.reach) if self.judging and self.detokenizer.end else ()
        if judged and self._try_finished:
            return LogitsRequest([], [], [], 0, judged)
        visible = []
        if self.checking and not (self._refills and self.settings.reforward_after_remask):
            visible = self._committed(self._window_start(), self.schedule.stop(self.checked_block)).tolist()
        competing = self.schedule.competing(self.open, self._step)
        if self._postponed:
            competing = [position for position in competing if position not in self._postponed] or competing
        share = min(self.share_after(0), len(competing))
        query = LogitsRequest(competing, list(self._refills), visible, share, judged)
        if self._editing:
            editable = self._committed(self._block_start, self._block_stop)
            query = query._replace(asked=np.stack((np.zeros_like(editable), editable, self.canvas[editable]), axis=1))
        if self.settings.min_tokens and self.detokenizer.end_ids:
            allowed = all_tokens_but(tuple(self.detokenizer.end_ids), self.context.card.vocab_size)
            query = query._replace(restricted=range(self.settings.min_tokens), allowed=allowed)
        return query

    def _update(self, output: StepOutput) -> Change:
        if self.judging and self._try_finished:
            change = Change(self.block, [], {}, [], try_index=len(self.answer_scores))
        else:
            change = self._take_step(output)
        if output.judgement and self._try_finished and not (change.remasks or change.edits):
            change = change._replace(judgement=output.judgement, reopened=self._end_try(output.judgement))
        return change

    def _take_step(self, output: StepOutput) -> Change:
        block, check, commits, was_full = self.block, output.check, output.commits, not (self.open or self._refills)
        remasks, self.proposals = check.remasks if check else [], output.proposals
        if check:
            self._note_check(check)
        edits = self._editor.select(output.candidates, self.canvas) if self._editor else []
        if remasks and self.settings.reforward_after_remask:
            commits, edits = [], []  # They were chosen beside the tokens that now go; the next pass chooses again.
        elif remasks:
            edits = [edit for edit in edits if all(edit.position != remask.position for remask in remasks)]
        replaced = self._commit(commits)
        if edits:
            replaced |= self._edit(edits)
        self._remask(remasks)
        if self._editor:
            self._editor.note_pass(was_full, not (self.open or self._refills), bool(edits))
        self._extend_text()
        self._move_on()
        return Change(block, commits, replaced, remasks, edits, check.scores if check else (), len(self.answer_scores))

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
            self._write(commit)
            if commit.position in self._refills:
                replaced[commit.position] = previous = self._refills.pop(commit.position)
                self.counters.refill(self.settings.reforward_after_remask, previous != commit.token)
        if len(commits) > len(replaced):
            self.open = [position for position in self.open if position not in self.last_commits]
            self._step += 1
        return replaced

    def _edit(self, edits: list[Commit]) -> dict[int, int]:
        replaced = {edit.position: int(self.canvas[edit.position]) for edit in edits}
        for edit in edits:
            self._write(edit)
            self.detokenizer.take_back(edit.position)
        self.edit_count += len(edits)
        return replaced

    def _write(self, commit: Commit) -> None:
        position = commit.position
        self.canvas[position] = commit.token
        self.last_commits[position] = commit
        self.cache.invalidate(self.offset + position)
        if self.checking or self.context.judge:
            self.commit_probability[position] = probability = np.exp(commit.logprob)
            self.commit_pass[position] = self.passes
            if probability < self._safe_confidence:
                self._unchecked.add(position)

    def _remask(self, remasks: list[Remask]) -> None:
        for position, token, *_ in remasks:
            self.canvas[position] = self._mask
            self.times_remasked[position] += 1
            self._refills[position] = token
            self.cache.invalidate(self.offset + position)
            self.detokenizer.take_back(position)

    def _move_on(self) -> None:
        if not self.checking:
            self.checked_block = self.block
        # The last block, once full, always establishes an end.
        if (
            not (self.open or self._refills or self._editing or self.detokenizer.end)
            and self.checked_block == self.block
        ):
            self._open_block(self.block + 1)

    def _open_block(self, block: int) -> None:
        """This block, or the next that has a mask: a retry may have kept whole blocks."""
        while True:
            start, stop = self.schedule.start(block), self.schedule.stop(block)
            self.block, self._block_start, self._block_stop, self._step = block, start, stop, 0
            self.open = [position for position in range(start, stop) if position not in self.last_commits]
            self._extend_text()
            if self.open or self.detokenizer.end:
                break
            block += 1
        threshold = self.settings.edit_threshold
        self._editor = None if threshold is None else BlockEditor(threshold, self.settings.max_edit_passes)

    def _begin_try(self) -> None:
        settings = self.settings
        limit = min(settings.max_tokens or settings.gen_length, settings.gen_length, len(self.canvas))
        ends, stops = endings(self.job, self._special, self._tokenizer)
        self.detokenizer = Detokenizer(self._tokenizer, ends, stops, limit, self.job.prompt.ids, settings.min_tokens)
        self.times_remasked = np.zeros(len(self.canvas), np.int8)
        self._refills, self._unchecked, self.proposals = {}, set(), ()
        self._open_block(0)
        self.checked_block = self.block

    def _end_try(self, judgement: Judgement) -> list[int]:
        """Keep the best try if this is the last. Else begin another, and return the positions that it reopens."""
        if self._best is None or judgement.score > max(self.answer_scores):
            self._best = _Try(self.canvas.copy(), self.last_commits, self.detokenizer)
        scores = self.answer_scores = [*self.answer_scores, judgement.score]
        if judgement.score >= self.context.accept_score or len(scores) == self.settings.max_tries:
            self.canvas[:], self.last_commits, self.detokenizer = self._best
            self.kept_try = scores.index(max(scores))
            return []
        reach = len(judgement.token_scores)
        noise = gumbel(uniform(pass_keys([self]), np.arange(reach), Use.RETRY))
        masked = {*self.context.retry.reopened(judgement.token_scores, noise).tolist(), *range(reach, len(self.canvas))}
        reopened = sorted(masked & self.last_commits.keys())
        self.canvas[reopened] = self._mask
        self.last_commits = {position: each for position, each in self.last_commits.items() if position not in masked}
        self.cache.invalidate(self.offset + reopened[0])
        self.cache.clear()
        self._explore()
        self._begin_try()
        return reopened

    def _explore(self) -> None:
        self.settings = self.context.retry.settings(self.job.settings)
        noise = uniform(pass_keys([self]), np.arange(len(self.canvas)), Use.POSTPONE)
        self._postponed = self.context.retry.postponed(noise)

    def _extend_text(self) -> None:
        known, first_mask = len(self.detokenizer.tokens), self._first_mask()
        if known < first_mask:
            self.detokenizer.extend(self.canvas[known:first_mask].tolist())

    def _mask_prompt(self, tokens: np.ndarray) -> np.ndarray:
        masked = np.full_like(tokens, self._mask)
        canvas = slice(self.offset, len(tokens) - len(self.job.prompt.suffix_ids))
        masked[canvas] = tokens[canvas]
        return masked

    def _committed(self, start: int, stop: int) -> np.ndarray:
        return np.flatnonzero(self.canvas[start:stop] != self._mask) + start

    def _window_start(self) -> int:
        """Where the widest window that the settings allow starts."""
        forced = self.settings.force_remask_window
        return self.schedule.start(self.checked_block + 1 - (forced if forced > 0 else MAX_WINDOW))

    def _first_mask(self) -> int:
        first_open = self.open[0] if self.open else self._block_stop
        return min(first_open, *self._refills) if self._refills else first_open
