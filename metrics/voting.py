"""Metrics over several samples of one problem: the majority vote and pass@k."""

import math
from collections.abc import Sequence

from .math_equality import same_answer
from .spelling import bare_forms


def majority(answers: Sequence[str | None], by_value: bool = False) -> int | None:
    """Return the commonest answer's index; the earliest wins a tie. None abstains. `by_value` equates 1/2 and 0.5."""
    votes: dict[int, int] = {}  # By the index of each distinct answer's first sample.
    for index, answer in enumerate(answers):
        if answer:
            first = next((each for each in votes if _agree(answer, answers[each] or "", by_value)), index)
            votes[first] = votes.get(first, 0) + 1
    return max(votes, key=votes.__getitem__, default=None)


def _agree(first: str, second: str, by_value: bool) -> bool:
    if bare_forms(first) & bare_forms(second):
        return True
    are_formulas = _is_formula(first) and _is_formula(second)
    return by_value and are_formulas and same_answer(first, second)


def _is_formula(text: str) -> bool:
    return len(text) <= 200 and any(map(str.isdigit, text)) and not text.startswith('"')


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that k samples, drawn without replacement, include a right one (the Codex estimator)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def usual_ks(samples: int) -> list[int]:
    return sorted({k for k in (1, 2, 5, 10, 100) if k < samples} | {samples})
