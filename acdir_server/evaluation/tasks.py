"""From a task's options to its problems and scorer."""

import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from acdir_server.errors import UsageError
from acdir_server.evaluation.options import Plan, TaskOptions
from acdir_server.evaluation.sources import Source
from acdir_server.metrics import demo_task, niah
from acdir_server.metrics.datafile import Item, ask, read_items
from acdir_server.metrics.public_sets import PUBLIC_SETS
from acdir_server.metrics.records import DataError
from acdir_server.text.prompts import MATH_INSTRUCTION

DEMO_PROBLEMS = 200
_SCORERS = {"demo": "number", "niah": "contains_all", "file": "auto"}


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item]
    scorer: str

    def identity(self) -> dict[str, Any]:
        """The content decides what is the same task, not a file's name or format."""
        content = json.dumps([(item.messages, item.references) for item in self.items])
        digest = hashlib.sha256(content.encode()).hexdigest()
        return {"task": self.name, "total": len(self.items), "problems_sha256": digest, "scorer": self.scorer}


def load_task(plan: Plan, source: Source) -> Task:
    options = plan.task
    try:
        items = _items(plan, source)[: options.limit]
    except DataError as error:
        raise UsageError(str(error)) from error
    instruction = options.instruction
    if instruction is None and options.task in PUBLIC_SETS and source.settings.get("prompt_style") != "math":
        instruction = MATH_INSTRUCTION
    if instruction:
        items = [_instruct(item, instruction) for item in items]
    return Task(options.task, items, options.scorer or _SCORERS.get(options.task, "math"))


def _items(plan: Plan, source: Source) -> list[Item]:
    options = plan.task
    if options.data and options.task == "niah":
        return niah.read_ruler(options.data)
    if options.data:
        return read_items(options.data, options.question_field, options.answer_field, options.decimal)
    if options.task == "niah":
        return _needles(plan, source)
    if options.task == "demo":
        return _demo(options, plan.engine.seed)
    parts = [read_items(path) for path in PUBLIC_SETS[options.task].fetch()]
    if len(parts) == 1:
        return parts[0]
    # Subjects are mixed evenly, so that the first problems are a fair sample.
    spread = sorted(
        (index / len(part), number, index) for number, part in enumerate(parts) for index in range(len(part))
    )
    return [dataclasses.replace(parts[number][index], id=f"{number}-{index}") for _, number, index in spread]


def _needles(plan: Plan, source: Source) -> list[Item]:
    options = plan.task
    extra = f"\n\n{options.instruction}" if options.instruction else ""
    lengths = options.lengths or [source.context // 4, source.context // 2, source.context]
    return niah.needles(
        sorted(lengths),
        sorted(options.depths),
        options.repeats,
        plan.engine.seed,
        lambda text: source.count_tokens(text + extra),
        plan.answer_tokens,
    )


def _demo(options: TaskOptions, seed: int) -> list[Item]:
    given = options.operations or demo_task.DEFAULT_OPERATIONS
    try:
        problems = _demo_problems(options.limit or DEMO_PROBLEMS, seed, options.split, (given[0], given[-1]))
    except ValueError as error:
        raise UsageError(str(error)) from error
    return [Item(str(index), ask(problem.question), [problem.answer]) for index, problem in enumerate(problems)]


# Every cell of a matrix asks for the same ones.
_demo_problems = functools.lru_cache(maxsize=4)(demo_task.problems)


def _instruct(item: Item, instruction: str) -> Item:
    messages = [dict(message) for message in item.messages]
    asker = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    asker["content"] += f"\n\n{instruction}"
    return dataclasses.replace(item, messages=messages)
