"""The tries of one request: a judge scores each finished reply, and the best is kept."""

from dataclasses import dataclass, field
from typing import Any

from acdir_server.decoding.canvas import Canvas
from acdir_server.text.detokenizer import Detokenizer


@dataclass
class Tries:
    limit: int
    accept_score: float
    scores: list[float] = field(default_factory=list)  # One for each try that has been judged.
    kept: int | None = None  # Set once no further try will follow.
    best: tuple[Canvas, Detokenizer] | None = None
    postponed: set[int] = field(default_factory=set)  # Positions that the present try commits last in their block.

    @property
    def wants_another(self) -> bool:
        """Whether the judge doubted the last try, and a further one is allowed."""
        return self.scores[-1] < self.accept_score and len(self.scores) < self.limit

    @property
    def kept_score(self) -> float:
        return 0.0 if self.kept is None else self.scores[self.kept]

    def add(self, score: float, canvas: Canvas, detokenizer: Detokenizer) -> None:
        if self.best is None or score > max(self.scores):
            self.best = canvas, detokenizer
        self.scores.append(score)

    def keep_best(self, canvas: Canvas) -> Detokenizer:
        """Restore the best try on `canvas`, and return its text."""
        assert self.best
        canvas.restore(self.best[0])
        self.kept = self.scores.index(max(self.scores))
        return self.best[1]

    def stats(self, has_begun: bool, has_given_text: bool) -> dict[str, Any]:
        return {
            "answer_score": None if self.kept is None or has_given_text else self.kept_score,
            "tries": len(self.scores) + (self.kept is None and has_begun),
            "kept_try": self.kept,
        }
