"""Decoding under a grammar.

A grammar reads left to right, but a step commits anywhere. So a block starts unconstrained, except that its first
mask may take only allowed tokens. The grammar checks a token once all earlier tokens are committed. A rejected token
is erased with all later tokens, which were chosen to fit it, and the rest of its block is filled left to right.
Every step then commits the first mask, which guarantees progress.

The critic reads each token's probability, and would mistake a token that the grammar forced for a confident one.
So the judge gets the probability from before the grammar, and a reply with a forced token has no `answer_score`.
A forced token has no gate score. For a token that took no pass, the judge gets the probability in the finished reply.

Backtracking skips a commit that the grammar left no alternative to. A replacement is chosen freely, like any commit.
In a block that is filled in order it waits until it is the first mask, and the ban is lifted if nothing else fits then.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from acdir_server.decoding.algorithms.base import Change, Commit, DecodingContext, LogitsRequest, Probe, StepOutput
from acdir_server.decoding.algorithms.generation import without_tokens
from acdir_server.decoding.algorithms.retrying import RetryingDiffusion
from acdir_server.decoding.backtracking import Branch
from acdir_server.decoding.probe import MIN_ALLOWED_MASS, allowed_logprob, restrict
from acdir_server.errors import RequestError
from acdir_server.jobs import Job
from acdir_server.text.grammar.compiler import Grammar, refusal
from acdir_server.text.grammar.cursor import GrammarCursor


class ConstrainedDiffusion(RetryingDiffusion):
    def __init__(self, job: Job, grammar: Grammar, context: DecodingContext) -> None:
        self._cursor = GrammarCursor(grammar, context.special.ends)
        self._rejected: set[int] = set()  # The positions rejected in this step.
        self._failure: RequestError | None = None
        super().__init__(job, context)
        self.speculates = False  # A draft cannot share the cursor.
        # Without a remask, a block is filled freely, edited and filled in order, each at most once.
        passes_to_close = job.settings.max_edit_passes + 4
        self._max_passes = 4 * len(self.canvas) + self.schedule.blocks * passes_to_close

    @property
    def has_given_text(self) -> bool:
        tokens = self.detokenizer.end.reach if self.detokenizer.end else len(self.canvas)
        forced = (commit.is_forced for at, commit in self.canvas.commits.items() if at < tokens)
        return super().has_given_text or any(forced)

    def _fixed_positions(self) -> Collection[int]:
        return set(np.flatnonzero(np.isnan(self.unforced_probability())).tolist())

    def _has_replacement(self, branch: Branch) -> bool:
        self._cursor.take(0, branch.canvas.tokens[: branch.position].tolist())
        allowed, banned = self._cursor.allowed(branch.position), branch.banned_tokens(self.detokenizer.end_ids)
        return bool(without_tokens(allowed, banned, self.context.card.vocab_size).any())

    def _position_to_replace(self) -> int | None:
        """Return a banned position only if the grammar does not need the pass's one restriction."""
        position = super()._position_to_replace()
        is_grammars_turn = position == self._first_mask() or self.reads_proposals or self.canvas.remasked
        return None if is_grammars_turn and not self.detokenizer.end else position

    @property
    def reads_proposals(self) -> bool:
        return self.block.index == self._block_in_order and not self.detokenizer.end

    @property
    def editing(self) -> bool:
        """Turn editing off after a rejection, or the rejected edit could recur forever."""
        return self.block.index != self._block_in_order and super().editing

    def _begin_try(self) -> None:
        self._block_in_order: int | None = None
        self._streamed = 0  # After a rejection, the check's window must not reach back into these tokens.
        self.checks.block = 0
        self._passes_since_remask = 0
        super()._begin_try()

    def _logits_request(self) -> LogitsRequest:
        request, first, bans = super()._logits_request(), self._first_mask(), self.backtracking.bans
        if self.detokenizer.end or not (request.open or request.refills) or self._position_to_replace() is not None:
            return request
        if self.reads_proposals:
            request = request._replace(open=self.schedule.competing(self.block.masks, self.block.step))
        if bans:  # Only the first mask's ban can be enforced in this pass.
            competing = [first] if first in bans else [position for position in request.open if position not in bans]
            request = request._replace(open=competing, share=min(request.share, len(competing)))
        try:
            allowed = self._cursor.allowed(first)
        except RequestError as error:  # Deferred to the update, because raising here would fail the whole batch.
            self._failure = error.with_traceback(None)
            return request
        if first in bans and (others := without_tokens(allowed, bans[first], self.context.card.vocab_size)).any():
            allowed = others
        return restrict(request, first, allowed, probed=self.context.judge is not None)

    def _update(self, output: StepOutput) -> Change:
        if self._failure:
            raise self._failure
        # Remasks and tries are limited, so this bounds the request's total passes.
        self._passes_since_remask += 1
        if self._passes_since_remask > self._max_passes:
            raise refusal("this model's tokens cannot spell it")
        change = super()._update(output)
        if change.restored:  # A trace never shows a restored commit that this same pass rejected.
            restored = {commit.position for commit, _ in change.restored}
            change = change._replace(
                restored=[(commit, at) for commit, at in change.restored if commit.position not in change.rejected],
                rejected=[position for position in change.rejected if position not in restored],
            )
        if change.remasks:
            self._passes_since_remask = 0
        if self.finished and self.detokenizer.end:
            self._cursor.conclude(self.detokenizer)
        return change

    def _take_step(self, output: StepOutput) -> Change:
        if self.reads_proposals:  # The policy says how many to commit, and the grammar which.
            refills = [commit for commit in output.commits if commit.position in self.canvas.remasked]
            output = replace(output, commits=sorted(output.proposals)[: len(output.commits) - len(refills)] + refills)
        if (probe := output.probe) and probe.free.position == self._first_mask() and not self.detokenizer.end:
            first = probe.free.position
            commits = [self._noting_force(each, probe) if each.position == first else each for each in output.commits]
            output = replace(output, commits=commits)
        before, self._rejected = set(self.canvas.commits) - self.canvas.remasked.keys(), set()
        change = super()._take_step(output)
        written = [*change.commits, *([] if change.remasks else self._write_forced_tokens())]
        commits, edits = (
            [each for each in own if self.canvas.commits.get(each.position) is each] for own in (written, change.edits)
        )
        return change._replace(commits=commits, edits=edits, rejected=sorted(self._rejected & before))

    def _noting_force(self, commit: Commit, probe: Probe) -> Commit:
        """Return the first mask's commit with its unforced probability, and without a gate score if it was forced."""
        free, log_mass = probe.free, allowed_logprob(commit, probe)
        if free.token != commit.token and self.backtracking.forbids(free):  # The ban's share is not the grammar's.
            is_forced = math.exp(log_mass) < MIN_ALLOWED_MASS * (1 - math.exp(free.logprob))
        else:
            is_forced = free.token != commit.token or log_mass < math.log(MIN_ALLOWED_MASS)
        known = commit.unforced_probability  # Under a bias or a penalty, the device has computed it.
        return commit._replace(
            unforced_probability=math.exp(commit.logprob + log_mass) if known is None else known,
            is_forced=is_forced,
            gate_score=0.0 if is_forced else commit.gate_score,
        )

    def _write_forced_tokens(self) -> list[Commit]:
        written: list[Commit] = []
        while self.block.masks and not (self.detokenizer.end or self.canvas.remasked):
            first = self.block.masks[0]
            pairs = zip(self.block.masks, self._cursor.forced(first), strict=False)
            forced = [Commit.given(at, token) for index, (at, token) in enumerate(pairs) if at == first + index]
            if not forced:
                break
            self._commit(forced)
            self._extend_text()
            self._advance_block()
            written += forced
            if first not in self.canvas.commits:
                break
        return written

    def _extend_text(self) -> None:
        detokenizer, known = self.detokenizer, len(self.detokenizer.tokens)
        tokens = (
            [] if detokenizer.end else self.canvas.tokens[known : min(self._first_mask(), detokenizer.limit)].tolist()
        )
        if not tokens:
            return
        fitting = self._cursor.take(known, tokens)
        detokenizer.extend(tokens[:fitting])
        if fitting < len(tokens) and not detokenizer.end:  # Nothing after a stop string needs to fit.
            self._reject(known + fitting)
        elif detokenizer.end and self._cursor.is_complete(len(detokenizer.tokens)):
            detokenizer.end = detokenizer.end._replace(reason="stop")  # Complete even without an end token.

    def _reject(self, position: int) -> None:
        rejected = [at for at in self.canvas.commits if at >= position]
        self._rejected.update(rejected)
        self.canvas.erase(rejected)
        self.checks.pending = {at for at in self.checks.pending if at < position}
        self.cache.invalidate(self.offset + position)
        block = self._block_in_order = int(self.schedule.block_of(np.array(position)))
        if block < self.block.index:
            self.cache.force_refresh()
        self._streamed = min(self._window_start(), position)
        self.checks.block = min(self.checks.block, block)
        self._open_block(block)

    def _window_start(self) -> int:
        return max(super()._window_start(), self._streamed)
