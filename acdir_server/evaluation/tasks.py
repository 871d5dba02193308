"""Building a task from its options: its problems with their prompts, and its scorer's name."""

import dataclasses
import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from acdir_server.errors import UsageError
from acdir_server.evaluation.examples import Examples, by_subject
from acdir_server.evaluation.judge import reads_rows
from acdir_server.evaluation.options import Plan, TaskOptions
from acdir_server.evaluation.prompts import Wording
from acdir_server.evaluation.published_prompts import WORDINGS
from acdir_server.evaluation.sources import Source
from acdir_server.metrics import demo_task, niah
from acdir_server.metrics.answer_meaning import COMPARING_SCORERS
from acdir_server.metrics.datafile import Item, ask, read_items
from acdir_server.metrics.evalplus import as_evalplus_runs_it
from acdir_server.metrics.public_sets import (
    EVALPLUS_TASKS,
    PUBLIC_SETS,
    REASONING_TASKS,
    read_hellaswag,
    without_padding,
)
from acdir_server.metrics.records import DataError
from acdir_server.metrics.scorers import SCORERS
from acdir_server.text.prompts import MATH_INSTRUCTION

log = logging.getLogger(__name__)

DEMO_PROBLEMS = 200
_SCORER_BY_TASK = {"demo": "number", "niah": "contains_all", **dict.fromkeys(REASONING_TASKS, "choice")}
_SCORER_BY_KIND = {"answer": "math", "choice": "likelihood", "code": "code", "summary": "rouge"}
_NEEDED_PART = {"choice": "options", "code": "tests"}
_LONGEST_SHORT_ANSWER = 8  # Words.


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item]
    scorer: str
    num_fewshot: int = 0
    # Takes a problem's index and a count, and returns the problem with that many few-shot examples.
    with_examples: Callable[[int, int], Item] | None = None

    def identity(self) -> dict[str, Any]:
        """Return the task's identity. It hashes the content, so a file's name and format do not matter."""
        digest = hashlib.sha256(b"[")
        for index, item in enumerate(self.items):
            content = [item.messages, item.references, *item.continuations, *item.contexts]
            digest.update((", " * bool(index) + json.dumps(content)).encode())
        digest.update(b"]")
        shots = {"num_fewshot": self.num_fewshot} if self.num_fewshot else {}
        problems = {"task": self.name, "total": len(self.items), "problems_sha256": digest.hexdigest()}
        return {**problems, "scorer": self.scorer, **shots}


def load_task(plan: Plan, source: Source) -> Task:
    options, settings = plan.task, source.settings
    try:
        needles = _needles(plan, source) if options.task == "niah" and not options.data else None
    except DataError as error:
        raise UsageError(str(error)) from error
    style, is_chat = settings.get("prompt_style", "default"), settings.get("use_chat_template", True)
    return build_task(options, plan.engine.seed, style, is_chat, needles, reads_rows(options.scorer, plan.engine))


def build_task(
    options: TaskOptions,
    seed: int,
    prompt_style: str = "default",
    use_chat_template: bool = True,
    items: Sequence[Item] | None = None,
    scorer_reads_rows: bool = False,
) -> Task:
    """Build a task. If given, `items` replace the task's own problems, and get the same prompts."""
    try:
        items = (_problems(options, seed, scorer_reads_rows) if items is None else items)[: options.limit]
        scorer = _scorer(options, items)
        public, shots = PUBLIC_SETS.get(options.task), options.shots
        examples = Examples(_example_pool(options, seed, shots, scorer_reads_rows) if shots else [], shots)
    except DataError as error:
        raise UsageError(str(error)) from error
    instruction = options.instruction
    is_math = public and public.kind == "answer"
    if instruction is None and is_math and prompt_style != "math" and (use_chat_template or not shots):
        instruction = MATH_INSTRUCTION
    usual: Literal["letter", "text"] = "text" if options.task in ("arc_challenge", "hellaswag") else "letter"
    if scorer == "likelihood":
        wording = Wording(options.task, instruction, use_chat_template, options.likelihood_of or usual)
    else:
        wording = WORDINGS.get(options.task, Wording)(options.task, instruction, use_chat_template)

    def pose(index: int, count: int) -> Item:
        return wording.pose(items[index], examples.of(items[index])[:count])

    return Task(options.task, [pose(index, shots) for index in range(len(items))], scorer, shots, pose)


def _scorer(options: TaskOptions, items: Sequence[Item]) -> str:
    public, kinds = PUBLIC_SETS.get(options.task), {item.kind for item in items}
    scorer = options.scorer or _SCORER_BY_TASK.get(options.task, _SCORER_BY_KIND[public.kind] if public else "auto")
    if scorer == "auto" and kinds & {"code", "summary"}:
        scorer = "code" if "code" in kinds else "rouge"
    needed = {"likelihood": "choice", "code": "code"}.get(scorer) or (public and public.kind)
    if needed in _NEEDED_PART and (odd := next((item for item in items if item.kind != needed), None)):
        raise UsageError(
            f"The problem {odd.id!r} of {options.data or options.task} has no {_NEEDED_PART[needed]}, which the task "
            f"{options.task} needs with the scorer {scorer}. Check the file's layout, or choose another."
        )
    for item in (item for item in items if item.needs != "any"):
        takes_all = ("auto", "choice") if item.options else COMPARING_SCORERS
        is_plugin = scorer not in (*SCORERS, "likelihood", "code")
        if scorer not in takes_all and not (is_plugin and options.list_answers is None):
            raise UsageError(
                f"The problem {item.id!r} needs all of its answers, which the scorer {scorer} does not check. "
                f"Use --scorer {takes_all[-1] if item.options else 'auto'}, or --list_answers any."
            )
    sentences = sum(len(text.split()) > _LONGEST_SHORT_ANSWER for item in items for text in item.references[:1])
    if scorer == "auto" and sentences > len(items) / 2:
        log.warning(
            "Most references are whole sentences, which few replies will match. Consider --scorer rouge or "
            "--scorer number, or name the field of the final answer with --answer_field."
        )
    return scorer


def _problems(options: TaskOptions, seed: int, scorer_reads_rows: bool) -> list[Item]:
    if options.data and options.task == "niah":
        return niah.read_ruler(options.data)
    if options.task == "demo" and not options.data:
        return _demo(options, options.limit or DEMO_PROBLEMS, seed, options.split)
    public = PUBLIC_SETS.get(options.task)
    paths = [options.data] if options.data else PUBLIC_SETS[options.task].fetch()
    parts = [read_problems(options, path, scorer_reads_rows) for path in paths]
    if options.subject_field and not any(item.subject for item in parts[0]):
        raise UsageError(f"No problem of {options.data} has a {options.subject_field!r}. Correct --subject_field.")
    if public and (count := sum(map(len, parts))) != public.size:
        log.warning("These are %d problems, and published scores of %s are on %d.", count, options.task, public.size)
    if len(parts) > 1:
        parts = [
            [dataclasses.replace(each, id=f"{n}-{i}") for i, each in enumerate(part)] for n, part in enumerate(parts)
        ]
    elif options.task in ("mmlu", "mmlu_pro"):
        parts = list(by_subject(parts[0]).values())
    # Subjects are mixed evenly, so that the first problems are a fair sample.
    spread = sorted((i / len(part), number, i) for number, part in enumerate(parts) for i in range(len(part)))
    return [parts[number][index] for _, number, index in spread]


def read_problems(options: TaskOptions, path: Path | str, scorer_reads_rows: bool = False) -> list[Item]:
    if options.task == "hellaswag":
        return read_hellaswag(path)
    layout = (options.question_field, options.answer_field, options.decimal)
    reading = options.model_dump(include={"encoding", "ignore_fields", "list_answers"})
    for name in ("subject_field", "solution_field"):
        reading[name] = getattr(options, name) or getattr(PUBLIC_SETS.get(options.task), name, None)
    reading |= {"scorer": options.scorer or "auto", "scorer_reads_rows": scorer_reads_rows}
    items = read_items(path, *layout, options.choices_field, options.choice_answers, **reading)
    if options.task in EVALPLUS_TASKS:
        return [as_evalplus_runs_it(item, path) for item in items]
    if options.task == "mmlu_pro":
        return list(map(without_padding, items))
    if options.task == "mmlu" and (found := re.fullmatch(r"(\w+)_(?:test|dev|val)\.csv", Path(path).name)):
        return [dataclasses.replace(item, subject=item.subject or found[1]) for item in items]
    return items


def _example_pool(options: TaskOptions, seed: int, count: int, scorer_reads_rows: bool) -> list[Item]:
    public = PUBLIC_SETS.get(options.task)
    if options.fewshot_data:
        pool = read_problems(options, options.fewshot_data, scorer_reads_rows)
        if (name := options.solution_field) and not any(item.worked_reply for item in pool):
            raise UsageError(f"No example of {options.fewshot_data} has a {name!r}. Correct --solution_field.")
        return pool
    if options.task == "demo":
        return _demo(options, count, seed, "train")
    if not (public and public.example_files):
        raise UsageError(f"The task {options.task} has no examples of its own. Give a file with --fewshot_data.")
    usual_layout = TaskOptions(task=options.task).model_copy(update={"solution_field": options.solution_field})
    return [item for path in public.fetch(examples=True) for item in read_problems(usual_layout, path)][
        public.first_example :
    ]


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


def _demo(options: TaskOptions, count: int, seed: int, split: str) -> list[Item]:
    given = options.operations or demo_task.DEFAULT_OPERATIONS
    try:
        problems = _demo_problems(count, seed, split, (given[0], given[-1]))
    except ValueError as error:
        raise UsageError(str(error)) from error
    return [Item(str(index), ask(each.question), [each.answer], each.solution) for index, each in enumerate(problems)]


# Cached, because every cell of a matrix generates the same problems.
_demo_problems = functools.lru_cache(maxsize=4)(demo_task.problems)
