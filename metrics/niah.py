"""A needle in a haystack: a number hidden in filler, or RULER's files. Lengths count prompt and answer, in tokens."""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .datafile import ANSWER_FIELDS, QUESTION_FIELDS, Item, ask
from .records import DataError, read_records
from .references import answer_texts

MapCell = Mapping[str, Any]  # `length`, `depth`, `count`, `refused` and the mean `score`.

ANSWER_TOKENS = 32
RULER_ANSWER_TOKENS = 128
_DIGITS = 7
_FILLER = (
    "The ferry leaves when the tide turns.",
    "A heron stands in the shallows.",
    "Nets dry along the harbour wall.",
    "The baker opens before dawn.",
    "Fog settles over the marsh.",
    "Someone is mending a boat.",
    "The road follows the old canal.",
    "Rain comes in from the west.",
)
_OPENING = "Somewhere in this text is a secret number. Find it.\n\nHere it begins."
_NEEDLE = "The secret number is {}."
_QUESTION = "\n\nWhat is the secret number?"


def needles(
    lengths: Sequence[int],
    depths: Sequence[int],
    repeats: int,
    seed: int,
    count_tokens: Callable[[str], int],
    answer_tokens: int = ANSWER_TOKENS,
) -> list[Item]:
    """Return problems that fit each length to within a sentence, with the needle at each depth, in percent.

    `count_tokens` gives a prompt's length with its chat template. It is called only a few times, since it may ask a
    server. Repeats are the outermost loop, so that the first problems already cover the whole map.
    """
    bare = count_tokens(_prompt([], 0, "1" * _DIGITS))
    costs = {sentence: count_tokens(_prompt([sentence], 0, "1" * _DIGITS)) - bare for sentence in _FILLER}
    if min(costs.values()) < 1:
        raise DataError("The server's count of prompt tokens does not grow with the prompt. Use --data instead.")
    least = bare + _DIGITS + answer_tokens  # Another number may take more tokens, but not more than one a digit.
    if min(lengths) < least:
        raise DataError(f"The length {min(lengths)} cannot hold the question and the answer. Use at least {least}.")
    items = []
    for repeat, length, depth in itertools.product(range(repeats), lengths, depths):
        name = f"{length}-{depth}-{repeat}"
        generator = random.Random(f"{seed}:{name}")
        number = str(generator.randrange(10 ** (_DIGITS - 1), 10**_DIGITS))
        filler, room = [], length - least
        while costs[sentence := generator.choice(_FILLER)] <= room:
            filler.append(sentence)
            room -= costs[sentence]
        prompt = _prompt(filler, round(len(filler) * depth / 100), number)
        items.append(Item(name, ask(prompt), [number], info={"length": length, "depth": depth}))
    return items


def _prompt(filler: list[str], place: int, number: str) -> str:
    return " ".join([_OPENING, *filler[:place], _NEEDLE.format(number), *filler[place:]]) + _QUESTION


def read_ruler(path: Path | str) -> list[Item]:
    """Read RULER's `input` and `outputs`. For the map, length rounds up to a power of two and depth to a tenth."""
    items = []
    for index, record in enumerate(read_records(path, (*QUESTION_FIELDS, *ANSWER_FIELDS))):
        text = record.require(("input", *QUESTION_FIELDS), "question")
        if not isinstance(text, str):
            raise DataError(f"{record.place}: `input` must be text.")
        references = answer_texts(record, ("outputs", *ANSWER_FIELDS))
        info = {}
        if (place := text.find(references[0])) >= 0:
            info["depth"] = 10 * round(10 * place / len(text))
        if (length := str(record.first(["length"])).removesuffix(".0")).isdecimal():
            info["length"] = round_length(int(length))
        messages = ask(text + str(record.first(["answer_prefix"]) or ""))
        items.append(Item(str(index), messages, references, info=info, record=record.written))
    return items


def round_length(tokens: int) -> int:
    return 1 << max(tokens - 1, 0).bit_length()


def map_grid(cells: Sequence[MapCell]) -> tuple[list[int], list[int], list[list[MapCell | None]]]:
    """Return the lengths, the depths, and a row of cells for each depth."""
    placed = {(cell["length"], cell["depth"]): cell for cell in cells}
    lengths, depths = sorted({length for length, _ in placed}), sorted({depth for _, depth in placed})
    return lengths, depths, [[placed.get((length, depth)) for length in lengths] for depth in depths]


def map_label(cell: MapCell | None) -> str | None:
    if cell is None:
        return None
    return "refused" if cell["refused"] == cell["count"] else f"{100 * cell['score']:.0f}"
