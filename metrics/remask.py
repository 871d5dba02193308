"""Counting what remasking did in one answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


@dataclass
class RemaskCounters:
    decisions: list[int] = field(default_factory=lambda: [0, 0, 0])  # By tokens remasked: none, one, and two or more.
    positions: set[int] = field(default_factory=set)
    candidates: int = 0
    score_sum: float = 0.0
    log_probability_sum: float = 0.0
    same_step_refills: int = 0
    deferred_refills: int = 0
    changes: int = 0
    remasks_beyond_two: int = 0

    @property
    def remasks(self) -> int:
        return self.decisions[1] + 2 * self.decisions[2] + self.remasks_beyond_two

    def decision(
        self, positions: Sequence[int], scores: Sequence[float], candidates: int, log_probability: float
    ) -> None:
        self.decisions[min(len(positions), 2)] += 1
        self.remasks_beyond_two += max(len(positions) - 2, 0)
        self.positions.update(positions)
        self.candidates += candidates
        self.score_sum += sum(scores)
        self.log_probability_sum += log_probability

    def refill(self, same_step: bool, changed: bool) -> None:
        self.same_step_refills += same_step
        self.deferred_refills += not same_step
        self.changes += changed

    def figures(self, generated_tokens: int) -> dict[str, float]:
        """Return the remask keys of a stats row."""
        decisions, refills = sum(self.decisions), self.same_step_refills + self.deferred_refills
        return {
            "policy_decisions": decisions,
            **{f"count{count}_decisions": times for count, times in enumerate(self.decisions)},
            "candidate_count_mean": _share(self.candidates, decisions),
            "selected_score_mean": _share(self.score_sum, self.remasks),
            "action_score_mean": _share(self.log_probability_sum, decisions),
            "remask_count": self.remasks,
            "unique_remask_count": len(self.positions),
            "remask_ratio": _share(len(self.positions), generated_tokens),
            "same_step_refill_count": self.same_step_refills,
            "deferred_refill_count": self.deferred_refills,
            "deferred_pending_count": self.remasks - refills,
            "same_token_refill_count": refills - self.changes,
            "effective_change_count": self.changes,
            "same_token_refill_rate": _share(refills - self.changes, refills),
            "effective_change_rate": _share(self.changes, refills),
        }
