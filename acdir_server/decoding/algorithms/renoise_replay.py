"""`algorithm: renoise` for an answer that was written elsewhere, so that a judge can score it like the actor's own.

The positions are accepted as in a generation, but get the given tokens, each with its probability at that step.
"""

import math

import numpy as np

from acdir_server.decoding.algorithms.base import Change, Commit, DecodingContext, LogitsRequest, StepOutput
from acdir_server.decoding.algorithms.renoise import Proposal, Renoise, judged_filler
from acdir_server.decoding.algorithms.replay import LOWEST_LOGPROB, GivenAnswer, least_commits
from acdir_server.jobs import Job


class RenoiseReplay(GivenAnswer, Renoise):
    def __init__(self, job: Job, answer: tuple[int, ...], context: DecodingContext) -> None:
        super().__init__(job, context)
        ends, length = context.special.ends, len(self.canvas)
        turn_end = ends[:2][-1]  # The checkpoint lists eos first, and then the token that ends a turn.
        self._answer, self._given = answer, np.array([*answer, turn_end, *[judged_filler(ends)] * length][:length])

    def _logits_request(self) -> LogitsRequest:
        request = super()._logits_request()
        if request.tempering:
            request.asked[:, 2] = self._given[self.open.start : self.open.stop]
        return request

    def _update(self, output: StepOutput) -> Change:
        self._judgement = output.judgement
        return super()._update(output)

    def _decide(self, proposal: Proposal, output: StepOutput) -> tuple[dict[int, Commit], bool]:
        assert output.draws
        own = self.open
        by_entropy = (own.start + np.argsort(output.draws.entropy, kind="stable")).tolist()
        count = max(len(proposal.accepted), least_commits(own.step, own.stop - own.start))
        for position in [position for position in by_entropy if position not in own.pinned][:count]:
            logprob = max(output.asked_logprobs[position - own.start], LOWEST_LOGPROB)
            own.pinned[position] = Commit(position, self._given.item(position), math.exp(logprob), logprob, [])
        return {}, all(position in own.pinned for position in range(own.start, min(own.stop, len(self._answer) + 1)))
