"""Decoding under a grammar.

A grammar reads from left to right, and a step commits anywhere. So a block begins as it would without one, except that
the first mask may take only what the grammar allows. Each token is put to the grammar once all before it are there.
If it is rejected, it goes with all after it, since they were chosen beside it, and the rest of its block is filled in
order. Then every step commits the first mask, so every step moves the reply on.
"""

from dataclasses import replace

import numpy as np

from acdir_server.decoding.sequence import Sequence
from acdir_server.decoding.work import Change, Commit, Query, StepOutput, WorkContext
from acdir_server.jobs import Job
from acdir_server.text.grammar import Grammar, GrammarCursor
from acdir_server.text.special_ids import SpecialIds
from acdir_server.text.tokenizer import Tokenizer


class ConstrainedSequence(Sequence):
    def __init__(
        self,
        job: Job,
        grammar: Grammar,
        special: SpecialIds,
        tokenizer: Tokenizer,
        safe_confidence: float | None,
        context: WorkContext,
    ) -> None:
        self._cursor = GrammarCursor(grammar, special.ends)
        self._rejected: set[int] = set()  # In the present step.
        super().__init__(job, special, tokenizer, safe_confidence, context)
        self.speculates = False  # A guess cannot share the cursor.

    @property
    def reads_proposals(self) -> bool:
        return self.block == self._block_in_order and not self.transcript.end

    @property
    def _editing(self) -> bool:
        """An edit that the grammar rejects could come back for ever."""
        return self.block != self._block_in_order and super()._editing

    def _begin_try(self) -> None:
        self._block_in_order: int | None = None
        self._streamed = 0  # A window that moves back with a rejection must stay clear of these tokens.
        self.checked_block = 0
        super()._begin_try()

    def _query(self) -> Query:
        query, first = super()._query(), self._first_mask()
        if self.transcript.end or not (query.open or query.refills):
            return query
        if self.reads_proposals:
            query = query._replace(open=self.schedule.competing(self.open, self._step))
        return query._replace(restricted=range(first, first + 1), allowed=self._cursor.allowed(first))

    def _take_step(self, output: StepOutput) -> Change:
        if self.reads_proposals:  # The policy says how many to commit, and the grammar which.
            refills = [commit for commit in output.commits if commit.position in self._refills]
            output = replace(output, commits=sorted(output.proposals)[: len(output.commits) - len(refills)] + refills)
        before, self._rejected = set(self.last_commits) - self._refills.keys(), set()
        change = super()._take_step(output)
        written = [*change.commits, *([] if change.remasks else self._write_forced_tokens())]
        commits, edits = (
            [each for each in own if self.last_commits.get(each.position) is each] for own in (written, change.edits)
        )
        return change._replace(commits=commits, edits=edits, rejected=sorted(self._rejected & before))

    def _write_forced_tokens(self) -> list[Commit]:
        written: list[Commit] = []
        while self.open and not (self.transcript.end or self._refills):
            first = self.open[0]
            pairs = zip(self.open, self._cursor.forced(first), strict=False)
            forced = [Commit(at, token, 1.0, 0.0, []) for index, (at, token) in enumerate(pairs) if at == first + index]
            if not forced:
                break
            self._commit(forced)
            self._extend_transcript()
            self._move_on()
            written += forced
            if first not in self.last_commits:
                break
        return written

    def _extend_transcript(self) -> None:
        transcript, known = self.transcript, len(self.transcript.tokens)
        tokens = [] if transcript.end else self.canvas[known : min(self._first_mask(), transcript.limit)].tolist()
        if not tokens:
            return
        fitting = self._cursor.take(known, tokens)
        transcript.extend(tokens[:fitting])
        if fitting < len(tokens):
            self._reject(known + fitting)
        elif transcript.end and self._cursor.is_complete(len(transcript.tokens)):
            transcript.end = transcript.end._replace(reason="stop")  # It needs no room for an end token.

    def _reject(self, position: int) -> None:
        self._rejected.update(each for each in self.last_commits if each >= position)
        self.canvas[position:] = self._mask
        self.last_commits = {at: commit for at, commit in self.last_commits.items() if at < position}
        self._refills, self._unchecked = {}, {at for at in self._unchecked if at < position}
        self.cache.invalidate(self.offset + position)
        block = self._block_in_order = int(self.schedule.block_of(np.array(position)))
        if block < self.block:
            self.cache.clear()
        self._streamed = min(self._window_start(), position)
        self.checked_block = min(self.checked_block, block)
        self._open_block(block)

    def _window_start(self) -> int:
        return max(super()._window_start(), self._streamed)
