"""Right answers with a planted mistake, which teach the judge mistakes that the actor itself hardly ever makes."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

_DRAWS = 8  # Each costs a call of the scorer.
_EVERYWHERE_SHARE = 0.7


class MistakePlanter:
    """Replaces a token by one that follows the same token in other answers, so that the text stays plausible."""

    def __init__(self, answers: Sequence[Sequence[int]], seed: int) -> None:
        self._random = random.Random(seed)
        self._tokens = [token for answer in answers for token in answer]
        self._followers: dict[int, list[int]] = defaultdict(list)
        for answer in answers:
            for previous, token in pairwise((-1, *answer)):
                self._followers[previous].append(token)

    def plant(self, answer: Sequence[int], is_right: Callable[[list[int]], bool]) -> list[int] | None:
        """Return the answer with a token changed, once or wherever it stands. None if the scorer minded no change."""
        for position in self._random.sample(range(len(answer)), min(_DRAWS, len(answer))):
            old, previous = answer[position], answer[position - 1] if position else -1
            plausible = [token for token in self._followers[previous] if token != old]
            new, everywhere = self._random.choice(plausible or self._tokens), self._random.random() < _EVERYWHERE_SHARE
            changed = [
                new if at == position or (everywhere and token == old) else token for at, token in enumerate(answer)
            ]
            if not is_right(changed):
                return changed
        return None
