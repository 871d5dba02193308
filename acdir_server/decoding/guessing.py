"""Guessing a sequence's later canvases, and telling whether a step really led to one.

A guess is a copy of the sequence that has taken a made-up step. Its view, query and noise are those that the sequence
itself will have if it takes that step. So the guess's output can then be applied as the next step's, with no loss.
"""

from collections.abc import Iterator
from itertools import islice

from acdir_server.decoding.policy import Policy
from acdir_server.decoding.sequence import Sequence
from acdir_server.decoding.work import Check, Commit, StepOutput


def guesses(sequence: Sequence, policy: Policy) -> Iterator[Sequence]:
    """Each is the one before, plus the next candidates of the last logits. A remasked token is guessed to come back.

    They end where the tokens to compute would change, as at a block's end: one pass cannot build on its own new keys.
    """
    last, proposals = sequence, iter(sequence.proposals)
    while not last.judging:
        query = last.query()
        competing, share = set(query.open), max(policy.share(query.share, last.context.card), 1)
        commits = list(islice((each for each in proposals if each.position in competing), share))
        commits += [sequence.last_commits[position] for position in query.refills]
        if not commits:
            return
        guess = last.fork()
        guess.update(StepOutput(commits, Check([], 0, 0.0) if query.visible else None))
        if guess.finished or guess.judging or _extent(guess) != _extent(sequence):
            return
        guess.guessed = last.guessed | {commit.position: last for commit in commits}
        guess.guessed_step = _written(commits)
        yield guess
        last = guess


def came_true(guess: Sequence, sequence: Sequence, output: StepOutput, edited: bool) -> bool:
    """Whether the sequence, which has just taken `output`, is now where the guess was."""
    remasked = bool(output.check and output.check.remasks)
    goes_on = not (sequence.finished or sequence.judging)
    return goes_on and not (remasked or edited) and _written(output.commits) == guess.guessed_step


def _extent(sequence: Sequence) -> tuple[int, ...]:
    view = sequence.view
    return view.start, view.stop, view.seen, view.unstored


def _written(commits: list[Commit]) -> dict[int, int]:
    return {commit.position: commit.token for commit in commits}
