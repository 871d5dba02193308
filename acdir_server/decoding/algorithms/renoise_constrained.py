"""`algorithm: renoise` under a grammar.

The tokens that the grammar has taken are pinned, and only allowed tokens may follow them. Otherwise a canvas is
denoised as usual until it settles, and then the grammar takes as much of it as fits. If that is not all, the rest is
noised again. From then on every step pins at least one more token, which bounds the steps.
"""

from contextlib import suppress
from itertools import count, takewhile

from acdir_server.decoding.algorithms.base import Change, Commit, DecodingContext, LogitsRequest, StepOutput
from acdir_server.decoding.algorithms.renoise import Proposal, Renoise
from acdir_server.errors import RequestError
from acdir_server.jobs import Job
from acdir_server.text.grammar.compiler import Grammar, refusal
from acdir_server.text.grammar.cursor import GrammarCursor


class ConstrainedRenoise(Renoise):
    def __init__(self, job: Job, grammar: Grammar, context: DecodingContext) -> None:
        self._cursor = GrammarCursor(grammar, context.special.ends)
        super().__init__(job, context)

    @property
    def _frontier(self) -> int:
        """The first position that is not pinned."""
        return self.open.start + len(self.open.pinned)

    @property
    def _room(self) -> int:
        """How many more tokens of the open canvas the grammar must take."""
        own, ends = self.open, self.context.special.ends
        has_ended = any(commit.token in ends for commit in own.pinned.values())
        return 0 if has_ended else min(own.stop, self.detokenizer.limit) - self._frontier

    def _open_canvas(self, index: int) -> None:
        super()._open_canvas(index)
        self._pin_forced_tokens()
        self._add_noise()

    def _logits_request(self) -> LogitsRequest:
        request, first = super()._logits_request(), self._frontier
        if self._room and not self.detokenizer.end:
            # An error here would fail the whole pass. The cursor raises it again before any token is pinned.
            with suppress(RequestError):
                return request._replace(restricted=range(first, first + 1), allowed=self._cursor.allowed(first))
        return request

    def _update(self, output: StepOutput) -> Change:
        change = super()._update(output)
        if self.finished and self.detokenizer.end:
            self._cursor.conclude(self.detokenizer)
        return change

    def _decide(self, proposal: Proposal, output: StepOutput) -> tuple[dict[int, Commit], bool]:
        own, first, best = self.open, self._frontier, proposal.best
        was_rejected = own.counted_from > 0
        if self._room and (proposal.is_settled or was_rejected):
            trusted = best if proposal.is_settled else proposal.accepted
            following = [best[position] for position in takewhile(trusted.__contains__, count(first + 1))]
            self._pin([best[first]._replace(is_forced=True), *following])
            self._pin_forced_tokens()
        if not self._room:
            return best, True
        if not proposal.is_settled:
            return proposal.accepted, False
        own.counted_from, own.conditioning = own.step + 1, None  # The later tokens were chosen to fit a rejected one.
        return {}, False

    def _finish_canvas(self) -> None:
        super()._finish_canvas()
        if (end := self.detokenizer.end) and end.reason == "length" and self._cursor.is_complete(end.tokens):
            self.detokenizer.end = end._replace(reason="stop")  # It needs no room for an end token.

    def _pin(self, commits: list[Commit]) -> None:
        """Pin as many of these next tokens as the grammar takes. It must take the first."""
        commits = commits[: self._room]
        taken = self._cursor.take(self._frontier, [commit.token for commit in commits])
        if not taken:
            raise refusal("this model's tokens cannot spell it")
        self.open.pinned |= {commit.position: commit for commit in commits[:taken]}

    def _pin_forced_tokens(self) -> None:
        while self._room and (forced := self._cursor.forced(self._frontier)):
            places = enumerate(forced, self._frontier)
            self._pin([Commit.given(position, token) for position, token in places])
