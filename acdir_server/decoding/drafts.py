"""Guessing a sequence's later canvases, and telling whether a step really led to one.

A guess has a copy of the sequence that has taken a made-up step. Its view, query and noise are those that the sequence
itself will have if it takes that step. So the guess's output can then be applied as the next step's, with no loss.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice

from acdir_server.decoding.algorithms.base import Check, Commit, StepOutput
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.cache import Segment
from acdir_server.decoding.policy import Policy


class Draft:
    """Its views are ready at once, so that the device can encode them while the host makes the copy."""

    def __init__(self, original: MaskedDiffusion, before: "Draft | None", commits: list[Commit]) -> None:
        self.original, self._before, self._commits = original, before, commits
        self.segments: list[Segment] = []
        for segment in (before or original).segments:
            tokens = segment.tokens.copy()
            for commit in commits:
                tokens[original.offset + commit.position] = commit.token
            self.segments.append(segment._replace(tokens=tokens))

    @cached_property
    def sequence(self) -> MaskedDiffusion | None:
        """None if the step changes which tokens are computed: one pass cannot build on its own new keys.

        It must first be read before the original moves on.
        """
        last = self._before.sequence if self._before else self.original
        if last is None:
            return None
        fork = last.fork()
        fork.update(StepOutput(self._commits, Check([], 0, 0.0) if last.query().visible else None))
        if fork.finished or fork.judging or _extent(fork.segment) != _extent(self.segments[0]):
            return None
        fork.drafted = last.drafted | {commit.position: last for commit in self._commits}
        return fork

    def came_true(self, output: StepOutput, edited: bool) -> bool:
        """Whether the original, which has just taken `output`, is now where the guess is."""
        remasked = bool(output.check and output.check.remasks)
        goes_on = not (self.original.finished or self.original.judging)
        return goes_on and not (remasked or edited) and _written(output.commits) == _written(self._commits)


def drafts(sequence: MaskedDiffusion, policy: Policy) -> Iterator[Draft]:
    """Each is the one before, plus the next candidates of the last logits. A remasked token is guessed to come back."""
    if sequence.judging or sequence.segment.is_prefill:
        return
    query, draft, masks = sequence.query(), None, len(sequence.open)
    competing = set(query.open)
    proposals = (each for each in sequence.proposals if each.position in competing)
    refills = [sequence.last_commits[position] for position in query.refills]
    may_stay_in_a_full_block = sequence.checking or sequence.settings.edit_threshold is not None
    for steps in count():
        share = max(policy.share(min(sequence.share_after(steps), masks), sequence.context.card), 1)
        commits = list(islice(proposals, share))
        masks -= len(commits)
        if not (commits or refills) or not (masks or may_stay_in_a_full_block):
            return
        draft, refills = Draft(sequence, draft, commits + refills), []
        yield draft


def _extent(segment: Segment) -> tuple[int, ...]:
    return segment.start, segment.stop, segment.seen, segment.unstored


def _written(commits: list[Commit]) -> dict[int, int]:
    return {commit.position: commit.token for commit in commits}
