"""Keeps `bad_words` off a canvas, in whatever order it is written.

No run of decided positions ever spells a banned word. Each row loses the tokens that would complete one with its
decided neighbours. The rows of one step cannot see each other, so the host then drops the commits that clash.
"""

from collections.abc import Iterator, Mapping, Sequence

from acdir_server.decoding.algorithms.base import Commit
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm


def banned_at(algorithm: GenerationAlgorithm, position: int, pending: Mapping[int, int]) -> set[int]:
    """Return the tokens that would complete a word here, once the `pending` tokens are written at their positions."""
    limits, canvas, ends = algorithm.job.token_limits, algorithm.canvas, algorithm.detokenizer.end_ids
    if not (limits and limits.words):
        return set()

    def neighbours(positions: range) -> Iterator[int]:
        for at in positions:
            token = pending.get(at, canvas.tokens.item(at) if canvas.decided[at] else None)
            if token is None or token in ends:
                return
            yield token

    left, right = neighbours(range(position - 1, -1, -1)), neighbours(range(position + 1, len(canvas)))
    return limits.words.between(left, right, algorithm.context.tokenizer).difference(ends)


def without_clashes(
    algorithm: GenerationAlgorithm, commits: Sequence[Commit], edits: Sequence[Commit]
) -> tuple[list[Commit], list[Commit]]:
    """Return the commits and edits that can be written together. Commits go before edits, and each by confidence."""
    pending: dict[int, int] = {}
    for own in (commits, edits):
        for commit in sorted(own, key=lambda commit: -commit.confidence):
            if commit.token not in banned_at(algorithm, commit.position, pending):
                pending[commit.position] = commit.token
    return [each for each in commits if each.position in pending], [each for each in edits if each.position in pending]
