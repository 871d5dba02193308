"""Masked diffusion under a judge: a doubted reply is decoded again, by a restart or by backtracking."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from acdir_server.decoding.algorithms.base import Change, DecodingContext, Judgement, LogitsRequest, StepOutput
from acdir_server.decoding.algorithms.generation import without_tokens
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.backtracking import Backtracking, Branch
from acdir_server.decoding.noise import Use, gumbel, pass_keys, uniform
from acdir_server.decoding.probe import restrict, with_own_probability
from acdir_server.decoding.tries import Tries
from acdir_server.jobs import Job


class RetryingDiffusion(MaskedDiffusion):
    """Without a judge in the context, this decodes as `MaskedDiffusion` does."""

    def __init__(self, job: Job, context: DecodingContext) -> None:
        self.tries, self.backtracking = Tries(job.settings.max_tries, context.accept_score), Backtracking()
        self._restored: dict[int, int] = {}  # For the next trace record; as in `Change`.
        super().__init__(job, context)
        if job.candidate and not self.settings.temperature:  # Greedy candidates would all be the same.
            self._explore()

    @property
    def finished(self) -> bool:
        return self.tries.kept is not None if self.context.judge else super().finished

    @property
    def final_tokens(self) -> int:
        return 0 if self.settings.max_tries > 1 else super().final_tokens

    @property
    def has_given_text(self) -> bool:
        """Whether part of the reply came from a final assistant message or a grammar, and not from the actor."""
        return self.job.prompt.is_prefilled

    @property
    def rank_score(self) -> float:
        return self.tries.kept_score

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.tries.stats(self.passes > 0, self.has_given_text)

    def _competing(self) -> list[int]:
        """A banned token's replacement is committed alone, before anything can be chosen to fit the old token."""
        if (banned := self._position_to_replace()) is not None:
            return [banned]
        competing, postponed = super()._competing(), self.tries.postponed
        return [position for position in competing if position not in postponed] or competing

    def _position_to_replace(self) -> int | None:
        return next((position for position in self.backtracking.bans if position in self.block.masks), None)

    def _logits_request(self) -> LogitsRequest:
        request, position = super()._logits_request(), self._position_to_replace()
        if position is None or not request.open:
            return request
        if request.restricted and request.refills:  # A pass has one restriction, and the refills need that one.
            return request._replace(open=[], share=0)
        allowed = request.allowed if position in request.restricted else None
        allowed = without_tokens(allowed, self.backtracking.bans[position], self.context.card.vocab_size)
        return restrict(request._replace(asked=request.asked[:0]), position, allowed)  # Edits wait for the replacement.

    def _update(self, output: StepOutput) -> Change:
        restored = [(self.canvas.commits[position], at) for position, at in self._restored.items()]
        change = super()._update(output)._replace(try_index=len(self.tries.scores), restored=restored)
        self._restored = {}
        if output.judgement and self._try_finished and not (change.remasks or change.edits):
            change = change._replace(judgement=output.judgement, has_given_text=self.has_given_text)
            return self._end_try(output.judgement, change)
        return change

    def _take_step(self, output: StepOutput) -> Change:
        change = super()._take_step(self._under_bans(output) if self.backtracking.bans else output)
        if self._position_to_replace() is not None:  # A draft's check would read the restricted probability.
            self.proposals = ()
        return change

    def _under_bans(self, output: StepOutput) -> StepOutput:
        """Return the output without edits that would undo a ban, and with each replacement's own probability."""
        commits, probe = output.commits, output.probe
        if probe and (position := probe.free.position) in self.backtracking.bans:
            commits = [with_own_probability(each, probe) if each.position == position else each for each in commits]
        edits = [each for each in output.candidates if not self.backtracking.forbids(each)]
        return replace(output, commits=commits, candidates=edits)

    def _fixed_positions(self) -> Collection[int]:
        """Return the positions whose tokens the actor had no say in."""
        return ()

    def _has_replacement(self, branch: Branch) -> bool:
        """Return whether a token that is not banned may stand at the branch's position."""
        limits = self.job.token_limits
        return not limits or not limits.safe.issubset(branch.banned_tokens(self.detokenizer.end_ids))

    def _end_try(self, judgement: Judgement, change: Change) -> Change:
        """Begin another try, or keep the best one if this is the last."""
        tries, settings, judged = self.tries, self.job.settings, self.canvas.snapshot()
        tries.add(judgement.score, judged, self.detokenizer)
        if tries.wants_another:
            if settings.retry == "restart":
                return change._replace(reopened=self._restart(judgement))
            self.backtracking.add_try(change.try_index, judged, judgement, self._fixed_positions())
            if branch := self.backtracking.take_branch(self._has_replacement):
                banned = branch.try_index, branch.canvas.commits[branch.position]
                return change._replace(reopened=self._backtrack(branch), banned=banned)
        self.detokenizer = tries.keep_best(self.canvas)
        return change

    def _restart(self, judgement: Judgement) -> list[int]:
        """Begin a sampled try, and return the positions that it reopens."""
        canvas, reach = self.canvas, len(judgement.token_scores)
        noise = gumbel(uniform(pass_keys([self]), np.arange(reach), Use.RETRY))
        doubted = set(self.context.retry.reopened(judgement.token_scores, noise).tolist())
        reopened = sorted(position for position in canvas.commits if position in doubted or position >= reach)
        canvas.erase(reopened)
        self._explore()
        self._decode_again(reopened[0])
        return reopened

    def _backtrack(self, branch: Branch) -> list[int]:
        """Begin a try from the canvas before the branch's commit, and return the positions that it reopens."""
        canvas, before = self.canvas, self.canvas.commits
        kept = branch.kept(self.schedule.stop(int(self.schedule.block_of(np.array(branch.position)))))
        canvas.restore(branch.canvas)
        canvas.erase([position for position in canvas.commits if position not in kept])
        reopened = sorted(position for position, commit in before.items() if canvas.commits.get(position) is not commit)
        restored = sorted(position for position in kept if before.get(position) is not canvas.commits[position])
        self._restored = {position: canvas.commit_pass.item(position) for position in restored}
        self.settings, self.tries.postponed = self.context.retry.backtrack_settings(self.job.settings), set()
        self.backtracking.follow(branch, kept, self.passes + 1, self.detokenizer.end_ids)
        self._decode_again(min(branch.position, *reopened, *restored))
        return reopened

    def _decode_again(self, first_changed: int) -> None:
        self.canvas.times_remasked.fill(0)
        # A refill has no ban, so a banned position is never remasked.
        self.canvas.times_remasked[list(self.backtracking.bans)] = self.settings.max_remasks_per_position
        self.cache.invalidate(self.offset + first_changed)
        self.cache.force_refresh()
        self.detokenizer = self._new_detokenizer()
        self._begin_try()

    def _explore(self) -> None:
        """Sample, and commit in another order, so that this try differs from the greedy one."""
        self.settings = self.context.retry.settings(self.job.settings)
        noise = uniform(pass_keys([self]), np.arange(len(self.canvas)), Use.POSTPONE)
        self.tries.postponed = self.context.retry.postponed(noise)
