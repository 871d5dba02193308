"""The problems that a critic is trained and validated on, and which replies to them are right."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from acdir_server.evaluation.judge import Judge, ScorerError, reads_rows, rows_digest
from acdir_server.metrics.datafile import Item
from acdir_server.metrics.record import DataError
from acdir_server.metrics.references import without_gsm8k_marks
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.training.problems import UNANSWERED, Problems
from acdir_server.training.recipes import CriticData

log = logging.getLogger(__name__)

_CAREFUL = {"careful": True}  # The `info` of a problem whose solution the actor wrote.
_NUMBER_SCORERS = ("auto", "math", "number")


class ProblemSets(Problems):
    options: CriticData

    def __init__(self, options: CriticData, planner: Planner, engine: EngineOptions | None = None) -> None:
        """Load the problems. `engine` supplies a scorer's plug-in and its options."""
        engine = engine or planner.config.options
        self._reads_rows = reads_rows(options.scorer, engine)
        super().__init__(options, planner)
        self.judge = Judge(self._scorer, self._task, engine)
        if self._reads_rows:
            self.validation, self._items = (list(map(self._marked, each)) for each in (self.validation, self._items))
        if self.unanswered():
            log.info("Where the data gives no answers, the actor's own careful answers will stand in for them.")
        self.has_references = all(item.references != UNANSWERED for item in self.validation)
        # With no scorer named, only the careful answer's own text is right: no answers showed which scorer fits.
        self._names_scorer = options.scorer != "auto" or options.task is not None
        self._careful: dict[str, set[str]] = {}  # For each prompt without a reference: the actor's careful answers.

    def _marked(self, item: Item) -> Item:
        """Mark the item for a careful answer, unless its own answer is a reply that the scorer accepts."""
        with contextlib.suppress(ScorerError):  # The file's answer need not have a reply's form.
            if item.references and self.judge(reference_text(item), item).correct:
                return item
        return replace(item, solution=None, info=_CAREFUL)

    def unanswered(self) -> list[Item]:
        if not self._reads_rows:
            return super().unanswered()
        return [item for item in (*self.validation, *self._items) if item.info == _CAREFUL and item.solution is None]

    def fingerprint(self) -> str:
        return super().fingerprint() + (rows_digest([*self._items, *self.validation]) if self._reads_rows else "")

    def is_right(self, item: Item, reply: str) -> bool:
        careful = self._careful.get(repr(item.messages)) if self._careful else None
        if careful and (reply.strip() in careful or not self._names_scorer):
            return reply.strip() in careful
        return self.judge(reply, item).correct

    def take_as_references(self, replies: Sequence[str]) -> None:
        """Make these replies the references of the `unanswered` problems."""
        answered = {
            id(item): replace(item, solution=reply.strip())
            if self._reads_rows  # The scorer alone decides what is right.
            else self._also_right(replace(item, references=[], solution=reply.strip(), info=_CAREFUL), reply)
            for item, reply in zip(self.unanswered(), replies, strict=True)
        }
        self.validation = [answered.get(id(item), item) for item in self.validation]
        self._items = [answered.get(id(item), item) for item in self._items]

    def add_references(self, replies: Sequence[str]) -> None:
        """Count one more reply as right for each validation problem."""
        self.validation = [self._also_right(*pair) for pair in zip(self.validation, replies, strict=True)]

    def _also_right(self, item: Item, reply: str) -> Item:
        """Return the item with the reply as a further reference, or with the answer that its scorer extracts."""
        self._careful.setdefault(repr(item.messages), set()).add(reply.strip())
        # Some scorers would extract nothing from a reply that only repeats its reference.
        other = replace(item, references=["0" if self.judge.name in _NUMBER_SCORERS else reply])
        extracted = self.judge(reply, other).extracted if self._names_scorer else None
        return replace(item, references=[*item.references, extracted or reply])

    def _problems(self, path: str) -> list[Item]:
        try:
            return super()._problems(path)
        except DataError as error:
            if "--answer_field" not in str(error):
                raise
            raise DataError(f"{error} To train without answers, give --answer_field none.") from error


def written_solution(item: Item) -> str:
    """Return the reference solution in a reply's style, without GSM8K's calculator notes and `####` mark."""
    if item.info == _CAREFUL:
        return item.solution or ""
    return without_gsm8k_marks(item.solution or f"The answer is {item.answer}.", "The answer is {}.")


def reference_text(item: Item) -> str:
    """Return the reference reply: the worked solution if there is one, else the answer as it was typed."""
    return written_solution(item if item.solution else replace(item, solution=item.typed_answer or item.answer))
