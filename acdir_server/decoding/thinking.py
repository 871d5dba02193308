"""`thinking_token_budget`: closes a thought that is still open after that many tokens of the reply."""

from acdir_server.decoding.algorithms.base import Commit
from acdir_server.decoding.algorithms.generation import GenerationAlgorithm
from acdir_server.text.reasoning import THOUGHT_MARKERS


def closing_commit(algorithm: GenerationAlgorithm, positions: range) -> Commit | None:
    """Return the marker to write, if the budget ends at one of `positions` and the tokens before them leave it open."""
    budget = algorithm.settings.thinking_token_budget
    if budget is None or budget not in positions:
        return None
    opener, closer = map(algorithm.context.tokenizer.token_id, THOUGHT_MARKERS)
    before = algorithm.canvas.sequence[: algorithm.offset + positions.start]
    markers = before[(before == opener) | (before == closer)]
    if closer is None or not len(markers) or markers[-1] == closer:
        return None
    return Commit.given(budget, closer)
