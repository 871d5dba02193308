"""Speculative decoding. A draft is a canvas that the next steps will probably produce.

A draft has a fork of the algorithm that has taken an assumed step. Its segments, logits request and noise equal the
algorithm's after that step. So the draft's output can then be applied as the next step's, losslessly.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice

from acdir_server.decoding.algorithms.base import Check, Commit, StepOutput
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.cache import Segment
from acdir_server.decoding.policy import Policy


class Draft:
    """One speculated step. The fork is built lazily, so the host makes it while the device computes the segments."""

    def __init__(self, original: MaskedDiffusion, previous: "Draft | None", commits: list[Commit]) -> None:
        self.original, self._previous, self.commits = original, previous, commits
        self.page_tables: list[list[int]] = []  # The engine gives a draft its own pages for the keys that it writes.
        self.adapter_slot = 0  # The engine sets this to the request's slot.
        self.segments: list[Segment] = []
        for segment in (previous or original).segments:
            tokens = segment.tokens.copy()
            for commit in commits:
                tokens[original.offset + commit.position] = commit.token
            self.segments.append(segment._replace(tokens=tokens))

    @cached_property
    def algorithm(self) -> MaskedDiffusion | None:
        """The fork, or None if the step changes which tokens are computed. Read it before the original is updated."""
        parent = self._previous.algorithm if self._previous else self.original
        if parent is None:
            return None
        fork = parent.fork()
        change = fork.update(StepOutput(self.commits, Check([], 0, 0.0) if parent.logits_request().visible else None))
        if change and len(change.commits) < len(self.commits):  # The dropped commits would spell one of `bad_words`.
            return None
        if fork.finished or fork.judging or _extent(fork.segments[0]) != _extent(self.segments[0]):
            return None
        fork.drafted = parent.drafted | {commit.position: parent for commit in self.commits}
        return fork

    def is_accepted(self, output: StepOutput, edited: bool) -> bool:
        """Return whether the original, which has just taken `output`, is now in the state that the draft assumed."""
        remasked = bool(output.check and output.check.remasks)
        goes_on = not (self.original.finished or self.original.judging)
        return goes_on and not (remasked or edited) and _written(output.commits) == _written(self.commits)


def propose_drafts(algorithm: MaskedDiffusion, policy: Policy) -> Iterator[Draft]:
    """Yield drafts, each the previous one plus the next candidates. A remasked token is assumed to come back."""
    if algorithm.judging or algorithm.segments[0].is_prefill:
        return
    request, draft, masks = algorithm.logits_request(), None, len(algorithm.block.masks)
    competing = set(request.open)
    proposals = (commit for commit in algorithm.proposals if commit.position in competing)
    refills = [algorithm.canvas.commits[position] for position in request.refills]
    may_stay_in_a_full_block = algorithm.checks.active or algorithm.settings.edit_threshold is not None
    for steps in count():
        share = max(policy.share(min(algorithm.share_after(steps), masks), algorithm.context.card), 1)
        commits = list(islice(proposals, share))
        masks -= len(commits)
        if not (commits or refills) or not (masks or may_stay_in_a_full_block):
            return
        draft, refills = Draft(algorithm, draft, commits + refills), []
        yield draft


def _extent(segment: Segment) -> tuple[int, ...]:
    return segment.start, segment.stop, segment.seen, segment.unstored


def _written(commits: list[Commit]) -> dict[int, int]:
    return {commit.position: commit.token for commit in commits}
