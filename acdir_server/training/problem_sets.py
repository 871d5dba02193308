"""The problems that a critic is trained and validated on: a user's file, or the demo task."""

import hashlib
import logging
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic import ValidationError

from acdir_server.errors import RequestError, UsageError
from acdir_server.evaluation.judge import Judge
from acdir_server.evaluation.options import TaskOptions
from acdir_server.evaluation.tasks import build_task, read_problems
from acdir_server.metrics import demo_task
from acdir_server.metrics.datafile import Item, ask, read_questions
from acdir_server.metrics.record import DataError
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import RequestSettings, explain
from acdir_server.training.recipes import CriticData

log = logging.getLogger(__name__)

_UNANSWERED = [""]  # The references of a question without any.
_CAREFUL = {"careful": True}  # The `info` of a problem whose solution the actor wrote.
_NUMBER_SCORERS = ("auto", "math", "number")


class ProblemSets:
    """`training(start, count)` returns a slice of an endless, seeded sequence without validation questions."""

    training: Callable[[int, int], list[Item]]

    def __init__(self, options: CriticData, planner: Planner, engine: EngineOptions | None = None) -> None:
        """Load the problems. `engine` supplies a scorer's plug-in and its options."""
        self.options, self._planner, self._seed = options, planner, planner.config.options.seed
        is_demo = options.data == "demo" or (not options.data and options.task == "demo")
        is_demo |= not options.data and not options.task and planner.config.is_demo
        if not options.data and not is_demo:
            raise UsageError("Give --data FILE: questions, best with answers, such as GSM8K's training set.")
        self._task = _task_options(options, is_demo)
        held_out = self._read(options.validation_data) if options.validation_data else []
        if is_demo:
            self._items: list[Item] = []
            self.training = lambda start, count: self._prompted(_demo_items(count, self._seed * 2**32 + start, "train"))
            held_out = held_out or self._prompted(_demo_items(options.validation_size, 0, "validation"))
        else:
            items = self._read(str(options.data))
            held_out = held_out or _hold_out(items, options.validation_size)
            questions = {item.question for item in held_out}
            self._items = [item for item in items if item.question not in questions]
            if not self._items:
                raise UsageError(f"{options.data} has no question left beside those for validation. Add more to it.")
            self.training = self._cycle
        self.validation = held_out[: options.validation_size]
        self.judge = Judge(self._scorer, self._task, engine or planner.config.options)
        self.has_references = all(item.references != _UNANSWERED for item in self.validation)
        # With no scorer named, only the careful answer's own text is right: no answers showed which scorer fits.
        self._names_scorer = options.scorer != "auto" or options.task is not None
        self._careful: dict[str, set[str]] = {}  # For each prompt without a reference: the actor's careful answers.

    def is_right(self, item: Item, reply: str) -> bool:
        careful = self._careful.get(repr(item.messages)) if self._careful else None
        if careful and (reply.strip() in careful or not self._names_scorer):
            return reply.strip() in careful
        return self.judge(reply, item).correct

    def unanswered(self) -> list[Item]:
        return [item for item in (*self.validation, *self._items) if item.references == _UNANSWERED]

    def take_as_references(self, replies: Sequence[str]) -> None:
        """Make these replies the references of the `unanswered` problems."""
        answered = {
            id(item): self._also_right(replace(item, references=[], solution=reply.strip(), info=_CAREFUL), reply)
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

    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self._items, self.validation)).encode()).hexdigest()

    def _cycle(self, start: int, count: int) -> list[Item]:
        size = len(self._items)
        epochs = range(start // size, (start + count - 1) // size + 1)
        orders = {epoch: random.Random(f"{self._seed}:{epoch}").sample(self._items, size) for epoch in epochs}
        return [orders[index // size][index % size] for index in range(start, start + count)]

    def _prompted(self, items: list[Item]) -> list[Item]:
        """Return the problems with the prompts that `acdir eval` would use."""
        defaults = self._planner.defaults
        task = build_task(self._task, self._seed, defaults.prompt_style, defaults.use_chat_template, items)
        self._scorer = task.scorer
        return task.items

    def _questions(self, path: str) -> list[Item]:
        """Return the file's problems without references, or none if the file has answers to use."""
        task = self._task
        if task.answer_field not in (None, "none"):
            return []
        reading = task.model_dump(include={"encoding", "ignore_fields"})
        found = read_questions(path, task.question_field, task.choices_field, task.answer_field == "none", **reading)
        if found:
            log.info("%s gives no answers, so the actor's own careful answers will stand in for them.", path)
        return [replace(item, references=_UNANSWERED) for item in found]

    def _problems(self, path: str) -> list[Item]:
        try:
            return read_problems(self._task, path)
        except DataError as error:
            if "--answer_field" not in str(error):
                raise
            raise DataError(f"{error} To train without answers, give --answer_field none.") from error

    def _read(self, path: str) -> list[Item]:
        usable, refusals = [], []
        # An explicit `gen_length` makes the planner refuse a prompt that leaves too little room for the canvas.
        request = RequestSettings(gen_length=self._planner.defaults.gen_length, seed=0, remask_method="actor_only")
        for item in self._prompted(self._questions(path) or self._problems(path)):
            try:
                self._planner.jobs([item.messages], request)
                usable.append(item)
            except RequestError as error:
                refusals.append(f"problem {item.id}: {error}")
        if not usable:
            raise UsageError(f"The actor can take none of the problems in {path}. The first is {refusals[0]}")
        if refusals:
            log.warning("Leaving out %d of the problems in %s. The first is %s", len(refusals), path, refusals[0])
        return usable


def _task_options(options: CriticData, is_demo: bool) -> TaskOptions:
    given = options.model_dump(exclude_defaults=True, include=set(TaskOptions.model_fields))
    if is_demo:
        given |= {"task": "demo", "data": options.validation_data}
    try:
        task = TaskOptions(**given)
    except ValidationError as error:
        raise UsageError(f"{explain(error)}.") from error
    if task.scorer == "likelihood":
        raise UsageError("The scorer `likelihood` generates no answer for a critic to judge. Use --scorer choice.")
    return task.model_copy(update={"scorer": "choice"}) if task.by_likelihood else task


def written_solution(item: Item) -> str:
    """Return the reference solution in a reply's style, without GSM8K's calculator notes and `####` mark."""
    if item.info == _CAREFUL:
        return item.solution or ""
    solution = item.solution or f"The answer is {item.answer}."
    return re.sub(r"^#### *(.+)$", r"The answer is \1.", re.sub(r"<<[^<>]*>>", "", solution), flags=re.MULTILINE)


def reference_text(item: Item) -> str:
    """Return the reference reply: the worked solution if there is one, else the bare answer."""
    return written_solution(item) if item.solution else item.answer


def _hold_out(items: list[Item], most: int) -> list[Item]:
    """Return a tenth of the distinct questions, up to `most`, chosen by hash so that file order does not matter."""
    distinct = {item.question: item for item in items}
    ranked = sorted(distinct, key=lambda question: hashlib.sha256(question.encode()).digest())
    return [distinct[question] for question in ranked[: min(most, max(1, len(ranked) // 10))]]


def _demo_items(count: int, seed: int, split: str) -> list[Item]:
    found = demo_task.problems(count, seed, split)
    return [Item(str(index), ask(item.question), [item.answer], item.solution) for index, item in enumerate(found)]
