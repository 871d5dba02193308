"""The problems to train and validate on: a user's file, or the demo task."""

import hashlib
import logging
import random
from collections.abc import Callable
from dataclasses import replace

from pydantic import ValidationError

from acdir_server.errors import RequestError, UsageError
from acdir_server.evaluation.options import TaskOptions
from acdir_server.evaluation.tasks import build_task, read_problems
from acdir_server.metrics import demo_task
from acdir_server.metrics.datafile import Item, ask, read_questions
from acdir_server.planner import Planner
from acdir_server.settings import RequestSettings, explain
from acdir_server.training.recipes import TrainingData

log = logging.getLogger(__name__)

UNANSWERED = [""]  # The references of a question without any.
_DEMO_EPOCH = (2**31, 5000)  # A start and a count in the endless demo task, far from the problems that a critic gets.


class Problems:
    """`training(start, count)` returns a slice of an endless, seeded sequence without validation questions."""

    training: Callable[[int, int], list[Item]]
    _reads_rows = False  # Whether a scorer reads each record, which then needs no answer.

    def __init__(self, options: TrainingData, planner: Planner) -> None:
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
            questions = set(map(_asked, held_out))
            self._items = [item for item in items if _asked(item) not in questions]
            if not self._items:
                raise UsageError(f"{options.data} has no question left beside those for validation. Add more to it.")
            self.training = self._cycle
        self.validation = held_out[: options.validation_size]

    def one_epoch(self) -> list[Item]:
        return self.training(0, len(self._items)) if self._items else self.training(*_DEMO_EPOCH)

    def unanswered(self) -> list[Item]:
        return [item for item in (*self.validation, *self._items) if item.references == UNANSWERED]

    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self._items, self.validation)).encode()).hexdigest()

    def _cycle(self, start: int, count: int) -> list[Item]:
        size = len(self._items)
        epochs = range(start // size, (start + count - 1) // size + 1)
        orders = {epoch: random.Random(f"{self._seed}:{epoch}").sample(self._items, size) for epoch in epochs}
        return [orders[index // size][index % size] for index in range(start, start + count)]

    def _prompted(self, items: list[Item]) -> list[Item]:
        """Return the problems with the prompts that `acdir eval` would use."""
        defaults, by_rows = self._planner.defaults, self._reads_rows
        options = self._task
        if options.answer_field == "none":  # Few-shot examples still have answers.
            options = options.model_copy(update={"answer_field": None})
        task = build_task(options, self._seed, defaults.prompt_style, defaults.use_chat_template, items, by_rows)
        self._scorer = task.scorer
        return task.items

    def _questions(self, path: str) -> list[Item]:
        """Return the file's problems without references, or none if the file has answers to use."""
        task = self._task
        if self._reads_rows or task.answer_field not in (None, "none"):
            return []
        reading = task.model_dump(include={"encoding", "ignore_fields"})
        found = read_questions(path, task.question_field, task.choices_field, task.answer_field == "none", **reading)
        return [replace(item, references=UNANSWERED) for item in found]

    def _problems(self, path: str) -> list[Item]:
        return read_problems(self._task, path, self._reads_rows)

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


def _task_options(options: TrainingData, is_demo: bool) -> TaskOptions:
    given = options.model_dump(exclude_defaults=True, include=set(TaskOptions.model_fields))
    if is_demo:
        given |= {"task": "demo", "data": options.validation_data}
    elif not (options.task or hasattr(options, "scorer")):  # Nothing is scored, and `auto` would warn of long answers.
        given["scorer"] = "exact"
    try:
        task = TaskOptions(**given)
    except ValidationError as error:
        raise UsageError(f"{explain(error)}.") from error
    if task.scorer == "likelihood":
        raise UsageError("The scorer `likelihood` generates no answer for a critic to judge. Use --scorer choice.")
    return task.model_copy(update={"scorer": "choice"}) if task.by_likelihood else task


def _asked(item: Item) -> tuple[str, ...]:
    """Return the texts that make a question distinct, the last turn first. Many chats may end with "Go on"."""
    return tuple(message["content"] for message in reversed(item.messages))


def _hold_out(items: list[Item], most: int) -> list[Item]:
    """Return a tenth of the distinct questions, up to `most`, chosen by hash so that file order does not matter."""
    distinct = {_asked(item): item for item in items}
    ranked = sorted(distinct, key=lambda texts: [hashlib.sha256(text.encode()).digest() for text in texts])
    return [distinct[question] for question in ranked[: min(most, max(1, len(ranked) // 10))]]


def _demo_items(count: int, seed: int, split: str) -> list[Item]:
    found = demo_task.problems(count, seed, split)
    return [Item(str(index), ask(item.question), [item.answer], item.solution) for index, item in enumerate(found)]
