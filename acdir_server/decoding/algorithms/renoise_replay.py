"""`algorithm: renoise` for an answer that was written elsewhere, so that a judge can score it like the actor's own.

The positions are accepted as in a generation, but get the given tokens, each with its probability at that step.
"""

import math

import numpy as np

from acdir_server.decoding.algorithms.base import Change, Commit, DecodingContext, Judgement, LogitsRequest, StepOutput
from acdir_server.decoding.algorithms.renoise import Proposal, Renoise, judged_filler
from acdir_server.decoding.algorithms.replay import LOWEST_LOGPROB, least_commits, scored_answer
from acdir_server.jobs import Job, JudgedAnswer
from acdir_server.text.detokenizer import Detokenizer


class RenoiseReplay(Renoise):
    needs_distribution = True

    def __init__(self, job: Job, answer: tuple[int, ...], context: DecodingContext) -> None:
        super().__init__(job, context)
        ends, length = context.special.ends, len(self.canvas)
        turn_end = ends[:2][-1]  # The checkpoint lists eos first, and then the token that ends a turn.
        self._answer, self._given = answer, np.array([*answer, turn_end, *[judged_filler(ends)] * length][:length])
        self._judgement: Judgement | None = None

    def stats(self) -> dict[str, object]:
        return super().stats() | {"generated_tokens": 0, "completion_tokens": 0, "tokens_per_forward": 0.0}

    def judged_answer(self) -> JudgedAnswer | None:
        return scored_answer(self._answer, self._judgement, self.context.tokenizer) if self._judgement else None

    def _new_detokenizer(self) -> Detokenizer:
        """No stop string cuts the answer."""
        return Detokenizer(self.context.tokenizer, self.context.special.ends, (), len(self.canvas), self.job.prompt.ids)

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
