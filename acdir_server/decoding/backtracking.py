"""Backtracking: go back to just before the commit that the judge blames, and ban its token there.

Every commit of every try is a possible branch, and the next try takes the likeliest branch that is left. So a try
either undoes another commit of the first answer, or keeps an earlier ban and mends a second mistake.
"""

import heapq
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from acdir_server.decoding.algorithms.base import Commit, Judgement
from acdir_server.decoding.canvas import Canvas

_LEAST_SHARE = 1e-6  # Float32 cannot tell a smaller remainder of the probability from 0.
# A judge without `blame` would always pick the replacement, so each earlier ban puts its branches behind all others.
_DEPTH_PENALTY = 1e6


@dataclass(frozen=True, order=True)
class Branch:
    """A commit of an earlier try, which a later try may undo."""

    cost: float  # Minus the log-probability that this commit is the first mistake.
    try_index: int
    position: int
    depth: int = field(compare=False)  # How many bans led to that try.
    canvas: Canvas = field(compare=False)
    reach: int = field(compare=False)
    bans: dict[int, tuple[int, ...]] = field(compare=False)

    def banned_tokens(self, end_ids: Collection[int]) -> tuple[int, ...]:
        """Return what the position may no longer hold. One end token's ban covers all, since they read alike."""
        token = self.canvas.commits[self.position].token
        return *self.bans.get(self.position, ()), *(end_ids if token in end_ids else (token,))

    def kept(self, block_stop: int) -> set[int]:
        """Return the positions that were committed in earlier passes, within the reply and up to this one's block."""
        stop, passes = min(self.reach, block_stop), self.canvas.commit_pass
        return set(np.flatnonzero(passes[:stop] < passes[self.position]).tolist())


class Backtracking:
    def __init__(self) -> None:
        self.bans: dict[int, tuple[int, ...]] = {}  # The present try's banned tokens, by position.
        self._depth = 0
        self._first_pass = 0  # Commits before this pass were inherited, and already have their branches.
        self._branches: list[Branch] = []  # A heap.

    def add_try(self, try_index: int, canvas: Canvas, judgement: Judgement, fixed: Collection[int]) -> None:
        """Add a branch for each commit of a judged try, but for the `fixed` positions, where no other token fits."""
        blame, penalty = judgement.blame, 0.0
        if blame is None:
            blame = judgement.token_scores - np.logaddexp.reduce(judgement.token_scores)
            penalty = _DEPTH_PENALTY
        costs = self._depth * penalty - math.log(max(1 - judgement.score, _LEAST_SHARE)) - blame.astype(np.float64)
        branches = (
            Branch(cost, try_index, position, self._depth, canvas, len(costs), self.bans)
            for position, cost in enumerate(costs.tolist())
            if canvas.commit_pass[position] >= self._first_pass and position not in fixed
        )
        for branch in branches:
            heapq.heappush(self._branches, branch)

    def take_branch(self, has_replacement: Callable[[Branch], bool]) -> Branch | None:
        """Remove and return the likeliest branch at whose position another token can be written."""
        while self._branches:
            if has_replacement(branch := heapq.heappop(self._branches)):
                return branch
        return None

    def follow(self, branch: Branch, kept: set[int], first_pass: int, end_ids: Collection[int]) -> None:
        """Set the bans of the try that follows the branch."""
        self.bans = {at: tokens for at, tokens in branch.bans.items() if at in kept}
        self.bans[branch.position] = branch.banned_tokens(end_ids)
        self._depth, self._first_pass = branch.depth + 1, first_pass

    def forbids(self, commit: Commit) -> bool:
        return commit.token in self.bans.get(commit.position, ())
