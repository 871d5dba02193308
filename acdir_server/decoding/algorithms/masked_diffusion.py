"""Masked diffusion: fill a canvas of masks block by block, with optional checks and edits.

Tokens are committed in the open `block`. A check looks at the window that ends with `checks.block`, which is the open
block or, until a check finds no mask there and remasks nothing, the one before. So a block's closing check shares the
next block's first pass. All positions count from the start of the canvas.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from acdir_server.decoding.algorithms import masked_lookahead
from acdir_server.decoding.algorithms.base import (
    Change,
    Check,
    Commit,
    DecodingContext,
    LogitsRequest,
    Remask,
    StepOutput,
)
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.decoding.cache import Focus, Segment
from acdir_server.decoding.editing import BlockEditor
from acdir_server.decoding.schedule import schedule_of
from acdir_server.decoding.word_bans import without_clashes
from acdir_server.jobs import Job
from acdir_server.metrics.remask import RemaskCounters
from acdir_server.settings import MAX_WINDOW, USUAL_GEN_LENGTH


@dataclass
class OpenBlock:
    index: int
    start: int
    stop: int
    masks: list[int]  # The positions that were never committed.
    editor: BlockEditor | None = None
    step: int = 0


@dataclass
class Checks:
    active: bool  # False without a remask method, and once the remask budget is spent.
    block: int = 0
    pending: set[int] = field(default_factory=set)  # Commits that must pass a check before the answer may end.
    counters: RemaskCounters = field(default_factory=RemaskCounters)


class MaskedDiffusion(GenerationAlgorithm):
    block: OpenBlock

    def __init__(self, job: Job, context: DecodingContext) -> None:
        settings, offset = job.settings, len(job.prompt.ids)
        self.schedule = schedule = schedule_of(settings, context.card, offset)
        if job.open_ended:  # The reply ends where the cache does, if that comes before the end of the context.
            room = context.card.whole_blocks(context.cache_tokens, offset, settings.block_length)
            self.schedule = replace(schedule, gen_length=min(schedule.gen_length, max(room, schedule.stop(0))))
        super().__init__(job, context, self.schedule.gen_length, context.special.mask)
        self.checks, self.edit_count = Checks(settings.remask_method != "actor_only"), 0
        self.speculates = settings.speculate > 0 and self.cache.keeps_cache
        self.proposals: Iterable[Commit] = ()  # The last step's candidates, in the order in which it would commit them.
        self.drafted: dict[int, MaskedDiffusion] = {}  # In a draft: the fork that would commit each assumed token.
        self._is_predictable = masked_lookahead.changes_only_ids(self)
        self._begin_try()
        self.plan()

    @property
    def finished(self) -> bool:
        return self._try_finished

    @property
    def final_tokens(self) -> int:
        if self.checks.active:
            return self._window_start()
        return self.block.start if self.editing else self._first_mask()

    @property
    def cache_tokens(self) -> int:
        """A block-causal cache holds the open block, and the next for a pass that is started ahead."""
        if not self.context.card.block_causal:
            return super().cache_tokens
        return min(self.offset + self.block.stop + self.schedule.block_length, self.max_length)

    @property
    def masked_share(self) -> float:
        """The time that a critic reads. An open-ended canvas counts as one of the usual length, as in training."""
        canvas, length = self.canvas, len(self.canvas)
        if self.job.open_ended:
            length = self.schedule.stop(int(self.schedule.block_of(np.array(USUAL_GEN_LENGTH - 1))))
        return max(1 - (len(canvas.commits) - len(canvas.remasked)) / length, 0.0)

    @property
    def remask_room(self) -> int:
        """The most tokens that the next check may remask."""
        budget, per_step = self.settings.max_total_remask_per_sample, self.settings.max_remasks_per_step
        return min(budget - self.checks.counters.remasks, per_step) if budget else per_step

    def stats(self) -> dict[str, Any]:
        counters = self.checks.counters.figures(len(self.canvas.commits))
        return super().stats() | {"edit_count": self.edit_count, **counters}

    def unforced_probability(self) -> np.ndarray:
        """Return the actor's probability of each commit before any constraint, for a judge. NaN is unknown."""
        probability = self.canvas.commit_probability.copy()
        for position, commit in self.canvas.commits.items():
            if commit.unforced_probability is not None:
                probability[position] = commit.unforced_probability
        return probability

    def trace_layout(self) -> dict[str, int]:
        lead = {"block_offset": self.schedule.lead} if self.context.card.block_causal else {}
        return {"length": len(self.canvas), "block_length": self.schedule.block_length, **lead}

    def share_after(self, steps: int) -> int:
        """Return the share of the open block's step that follows `steps` more."""
        return max(self.schedule.share(self.block.index, self.block.step + steps), 1)

    def fork(self) -> Self:
        """Return a copy that can take a step without remasks, and leave this algorithm as it is."""
        fork, checks = copy(self), self.checks
        fork.canvas, fork.detokenizer, fork.cache = self.canvas.snapshot(), self.detokenizer.copy(), copy(self.cache)
        fork.block = replace(self.block, editor=copy(self.block.editor))
        fork.checks = replace(checks, pending=set(checks.pending))
        if checks.active or self.canvas.remasked:
            fork.checks.counters = replace(checks.counters, decisions=list(checks.counters.decisions))
        return fork

    def predict_next_segment(self, share: int) -> Segment | None:
        return masked_lookahead.predict_segment(self, share) if self._is_predictable else None

    def guess_next_segment(self, share: int) -> Segment | None:
        return masked_lookahead.guess_segment(self, share)

    def plan(self) -> None:
        offset, stop, tokens = self.offset, self.offset + self.block.stop, self.canvas.sequence
        # The judge shares a closing check's pass where that pass is exact, and else gets one of its own.
        self.judging = bool(self.context.judge) and (self._reply_written if self.cache.exact else self._try_finished)
        if self.judging:
            segment = self.cache.exact_segment(tokens, Focus(offset, stop, offset))
        else:
            start, first_read = self._window_start() if self.checks.active else self.block.start, self._first_mask()
            if self.checks.active or self.editing or self.context.gate:
                first_read = min(start, first_read)
            segment = self.cache.segment(tokens, Focus(offset + start, stop, offset + first_read))
        self.segments = (
            self._with_twins([segment], [self._mask_prompt(segment.tokens)]) if self.copies > 1 else [segment]
        )

    @property
    def editing(self) -> bool:
        return self.block.editor is not None and not self.block.editor.done

    @property
    def _is_block_full(self) -> bool:
        return not (self.block.masks or self.canvas.remasked)

    @property
    def _reply_written(self) -> bool:
        """Whether only a check can still change the reply. A block-causal model first finishes its open block."""
        end = self.detokenizer.end
        if end is None or self.canvas.remasked:
            return False
        in_open_block = (self.block.masks or self.editing) and end.reach > self.block.start
        return not (in_open_block and self.context.card.block_causal)

    @property
    def _try_finished(self) -> bool:
        end = self.detokenizer.end
        if end is None or not self._reply_written:
            return False
        return not self.checks.active or all(position >= end.reach for position in self.checks.pending)

    def _logits_request(self) -> LogitsRequest:
        canvas, block = self.canvas, self.block
        judged = range(self.detokenizer.end.reach) if self.judging and self.detokenizer.end else ()
        if judged and self._try_finished:
            return LogitsRequest([], [], [], 0, judged)
        visible = []
        if self.checks.active and not (canvas.remasked and self.settings.reforward_after_remask):
            visible = canvas.decided_between(self._window_start(), self.schedule.stop(self.checks.block)).tolist()
        competing = self._competing()
        share = min(self.share_after(0), len(competing))
        request = LogitsRequest(competing, list(canvas.remasked), visible, share, judged)
        if self.context.gate and competing:
            request = request._replace(context=canvas.decided_between(block.start, block.stop).tolist())
        if self.editing:
            editable = canvas.decided_between(block.start, block.stop)
            asked = np.stack((np.zeros_like(editable), editable, canvas.tokens[editable]), axis=1)
            request = request._replace(asked=asked)
        return self._with_min_tokens(request)

    def _competing(self) -> list[int]:
        return self.schedule.competing(self.block.masks, self.block.step)

    def _update(self, output: StepOutput) -> Change:
        if self.judging and self._try_finished:
            return Change(self.block.index, [], {}, [])
        return self._take_step(output)

    def _take_step(self, output: StepOutput) -> Change:
        block, check, commits, was_full = self.block, output.check, output.commits, self._is_block_full
        remasks, self.proposals = check.remasks if check else [], output.proposals
        if check:
            self._note_check(check)
        edits = block.editor.select(output.candidates, self.canvas.tokens) if block.editor else []
        if remasks and self.settings.reforward_after_remask:
            commits, edits = [], []  # They were chosen beside the remasked tokens, so the next pass chooses again.
        elif remasks:
            edits = [edit for edit in edits if all(edit.position != remask.position for remask in remasks)]
        if self.settings.bad_words:
            for position in self.canvas.remasked:  # A refill may be dropped, and the next pass must compute it again.
                self.cache.invalidate(self.offset + position)
            commits, edits = without_clashes(self, commits, edits)
        replaced = self._commit(commits)
        if edits:
            replaced |= self._edit(edits)
        self._remask(remasks)
        if self.block.editor:
            self.block.editor.note_pass(was_full, self._is_block_full, bool(edits))
        self._extend_text()
        self._advance_block()
        scores = check.scores if check else ()
        return Change(block.index, commits, replaced, remasks, edits, scores)

    def _note_check(self, check: Check) -> None:
        checks, positions = self.checks, [remask.position for remask in check.remasks]
        scores = [remask.score for remask in check.remasks]
        checks.counters.decision(positions, scores, check.candidates, check.log_probability)
        checks.active = self.remask_room > 0
        if not check.remasks:
            stop = self.schedule.stop(checks.block)
            checks.pending = {position for position in checks.pending if position >= stop}
            if not self.canvas.remasked:
                checks.block = self.block.index

    def _commit(self, commits: list[Commit]) -> dict[int, int]:
        """Write the commits, and return the earlier token of each that is a refill."""
        replaced, canvas = {}, self.canvas
        for commit in commits:
            self._write(commit)
            if commit.position in canvas.remasked:
                replaced[commit.position] = previous = canvas.remasked.pop(commit.position)
                self.checks.counters.refill(self.settings.reforward_after_remask, previous != commit.token)
        if len(commits) > len(replaced):
            self.block.masks = [position for position in self.block.masks if position not in canvas.commits]
            self.block.step += 1
        return replaced

    def _edit(self, edits: list[Commit]) -> dict[int, int]:
        replaced = {edit.position: int(self.canvas.tokens[edit.position]) for edit in edits}
        for edit in edits:
            self._write(edit)
            self.detokenizer.take_back(edit.position)
        self.edit_count += len(edits)
        return replaced

    def _write(self, commit: Commit) -> None:
        self.canvas.write(commit, self.passes)
        self.cache.invalidate(self.offset + commit.position)
        if self.checks.active and np.exp(commit.logprob) < self.context.safe_confidence:
            self.checks.pending.add(commit.position)

    def _remask(self, remasks: list[Remask]) -> None:
        for remask in remasks:
            self.canvas.remask(remask.position)
            self.cache.invalidate(self.offset + remask.position)
            self.detokenizer.take_back(remask.position)

    def _advance_block(self) -> None:
        """Open the next block once this one is full and checked. A full last block always ends the reply."""
        if not self.checks.active:
            self.checks.block = self.block.index
        if self._is_block_full and not (self.editing or self.detokenizer.end) and self.checks.block == self.block.index:
            self._open_block(self.block.index + 1)

    def _open_block(self, index: int) -> None:
        """Open this block, or the next that has a mask: a retry may have kept whole blocks."""
        while True:
            start, stop = self.schedule.start(index), self.schedule.stop(index)
            masks = [position for position in range(start, stop) if position not in self.canvas.commits]
            self.block = OpenBlock(index, start, stop, masks)
            self._extend_text()
            if self.block.masks or self.detokenizer.end:
                break
            index += 1
        if (threshold := self.settings.edit_threshold) is not None:
            self.block.editor = BlockEditor(threshold, self.settings.max_edit_passes)

    def _begin_try(self) -> None:
        self.checks.pending, self.proposals = set(), ()
        self._open_block(0)
        self.checks.block = self.block.index

    def _extend_text(self) -> None:
        known, first_mask = len(self.detokenizer.tokens), self._first_mask()
        if known < first_mask:
            self.detokenizer.extend(self.canvas.tokens[known:first_mask].tolist())

    def _mask_prompt(self, tokens: np.ndarray) -> np.ndarray:
        masked = np.full_like(tokens, self.context.special.mask)
        reply = slice(self.offset, len(tokens) - len(self.job.prompt.suffix_ids))
        masked[reply] = tokens[reply]
        return masked

    def _window_start(self) -> int:
        return self.start_of_window(self.checks.block)

    def start_of_window(self, last_block: int) -> int:
        """Return where the widest window that the settings allow starts."""
        forced = self.settings.force_remask_window
        return self.schedule.start(last_block + 1 - (forced if forced > 0 else MAX_WINDOW))

    def _first_mask(self) -> int:
        first_open = self.block.masks[0] if self.block.masks else self.block.stop
        return min(first_open, *self.canvas.remasked) if self.canvas.remasked else first_open
