"""Seeded problems in three splits that share no question, and the reader of a reply's final answer."""

import itertools
import random
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from .stories import MAX_OPERATIONS, tell_story

SPLITS = ("train", "validation", "test")
DEFAULT_OPERATIONS = (2, 5)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    answer: str


def split_of(question: str) -> str:
    """Return a question's split. It depends only on the text, so no seed can leak a test question into training."""
    return {0: "test", 1: "validation"}.get(zlib.crc32(question.encode()) % 8, "train")


def problem_stream(
    seed: int = 0, split: str = "test", operations: tuple[int, int] = DEFAULT_OPERATIONS
) -> Iterator[Problem]:
    """Yield problems without end. `operations` is the fewest and the most equations in a solution."""
    if split not in SPLITS:
        raise ValueError(f"Unknown split {split!r}. Choose one of: {', '.join(SPLITS)}.")
    if not 1 <= operations[0] <= operations[1] <= MAX_OPERATIONS:
        raise ValueError(f"operations must be a range (fewest, most) within 1 to {MAX_OPERATIONS}, not {operations}.")
    generator = random.Random(f"{split}:{seed}")
    stories = (tell_story(generator, generator.randint(*operations)) for _ in itertools.count())
    return (Problem(*story) for story in stories if split_of(story[0]) == split)


def problems(
    count: int, seed: int = 0, split: str = "test", operations: tuple[int, int] = DEFAULT_OPERATIONS
) -> list[Problem]:
    """Return the first `count` problems of `problem_stream`. A longer list begins with every shorter one."""
    if count < 0:
        raise ValueError(f"count must be 0 or more, not {count}.")
    return list(itertools.islice(problem_stream(seed, split, operations), count))


def final_answer(text: str) -> str | None:
    """Return a reply's last number, without thousands separators, or None. GSM8K is commonly scored this way."""
    numbers = _NUMBER.findall(text)
    return numbers[-1].replace(",", "") if numbers else None
