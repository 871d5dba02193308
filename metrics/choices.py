"""Multiple choice: a record's options, in any of the usual layouts, and which of them its answer means."""

import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any, Literal

from .records import DataError, Record
from .references import clean_text, parse_cell, reference_of

log = logging.getLogger(__name__)

CHOICE_FIELDS = ("choices", "options", "endings", "answer_choices", "question_choices", "multiple_choice_targets")
ChoiceAnswers = Literal["label", "text", "index0", "index1"]
_COLUMN_PREFIXES = ("", "option_", "option", "choice_", "choice", "answer_", "op", "ending", "sol", "mc_answer")
_COLUMN_LABELS = (ascii_lowercase, "0123456789", "123456789")
_WRONG_OPTION = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)(?:s|_?\d)")
_TRUE = {"1", "true"}
_LABELLED = re.compile(r"\(?(\w) ?[.):] ?(.+)", re.DOTALL)


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...]  # As the file has them, in upper case. A prompt always has letters.
    fields: tuple[str, ...]
    right: str | None = None  # The right one's letter, where the layout itself tells it.


def lettered(question: str, options: Sequence[str]) -> str:
    """The question, and below it a line for each option, unless it lists them itself."""
    listed = list(zip(ascii_uppercase, options, strict=False))
    if all(text in question and re.search(rf"\b{key}[.):] *{re.escape(text)}", question) for key, text in listed):
        return question
    return "\n".join([question, *(f"{letter}. {text}" for letter, text in listed)])


def find_options(record: Record, names: Sequence[str], answer: str) -> Options | None:
    """The options in the first field of `names`, or in columns such as A to D or `option1` and `option2`."""
    value = parse_cell(record.first(names))
    if value is not None:
        return _listed(value, record, record.name_of(names) or "")
    for prefix in _COLUMN_PREFIXES:
        for labels in _COLUMN_LABELS:
            if prefix + labels[0] in record.fields and prefix + labels[1] in record.fields:
                fields = [prefix + label for label in labels if prefix + label in record.fields]
                texts = [clean_text("" if record.first([name]) is None else record.fields[name]) for name in fields]
                while texts and not texts[-1]:
                    texts.pop()
                # Plain columns `a` and `b` may be operands, and `answer_a` and `answer_b` two right answers.
                is_meant = prefix not in ("", "answer_") or len(texts) > 2 or _label_of(answer) in ("A", "B")
                if len(texts) > 1 and is_meant:
                    return Options(tuple(texts), tuple(labels[: len(texts)].upper()), tuple(fields))
    return _among_distractors(record, answer)


def _among_distractors(record: Record, answer: str) -> Options | None:
    """GPQA and SciQ list the wrong options beside the answer. A hash shuffles them, the same way in every run."""
    fields = tuple(filter(_WRONG_OPTION.fullmatch, record.fields))
    values = [parse_cell(record.first([name])) for name in fields]
    wrong = [each for value in values for each in (value if isinstance(value, list) else [value]) if each is not None]
    texts = list(dict.fromkeys([answer, *map(clean_text, wrong)]))
    if not 1 < len(texts) <= 26 or (fields[0].endswith("s") and not isinstance(values[0], list)):
        return None
    row = ascii([clean_text(record.first(["question"])), *texts])
    texts.sort(key=lambda text: hashlib.sha256(f"{row}{text}".encode()).digest())
    return Options(tuple(texts), tuple(ascii_uppercase[: len(texts)]), fields, ascii_uppercase[texts.index(answer)])


def _listed(value: Any, record: Record, name: str) -> Options | None:
    labels: list[Any]
    match value:
        case {"text": list(texts), "label": list(labels)}:
            pass
        case dict():
            texts = [text for text in value.values() if text is not None]
            labels = [label for label, text in value.items() if text is not None]
        case [{"text": _}, *_] if all(isinstance(each, dict) for each in value):
            texts = [each.get("text") for each in value]
            labels = [each.get("label", letter) for each, letter in zip(value, ascii_uppercase, strict=False)]
        case [{"key": _, "value": _}, *_] if all(isinstance(each, dict) for each in value):
            texts, labels = [each.get("value") for each in value], [each.get("key") for each in value]
        case list():
            texts, labels = value, list(ascii_uppercase[: len(value)])
        case _:
            return None
    if not (1 < len(texts) == len(labels) <= 26 and all(isinstance(text, str | int | float) for text in texts)):
        raise DataError(
            f"{record.place}: {name!r} must hold 2 to 26 options, each a text. If these are no options, give "
            "--choices_field none."
        )
    texts, labels = list(map(clean_text, texts)), [clean_text(label).upper() for label in labels]
    parts = [found for found in map(_LABELLED.fullmatch, texts) if found]
    if [found[1].upper() for found in parts] == labels:  # "A) 21", "B) 23"
        texts = [found[2] for found in parts]
    return Options(tuple(texts), tuple(labels), (name,))


def _label_of(answer: str) -> str:
    found = re.fullmatch(r"(?i:option )?\(?(\w)(?:[.):](?: .*)?)?", answer, re.DOTALL)
    return found[1].upper() if found else answer.upper()


def _by_label(answer: str, options: Options) -> int | None:
    label = _label_of(answer)
    known = options.labels if label in options.labels else tuple(ascii_uppercase[: len(options.texts)])
    return known.index(label) if label in known else None


def _by_text(answer: str, options: Options) -> int | None:
    for spell in (str, lambda text: reference_of(text, "point").casefold()):
        if spell(answer) in (texts := list(map(spell, options.texts))):
            return texts.index(spell(answer))
    return None


def _by_index(first: int) -> Callable[[str, Options], int | None]:
    def read(answer: str, options: Options) -> int | None:
        indexes = [str(first + index) for index in range(len(options.texts))]
        number = reference_of(answer, "point")
        return indexes.index(number) if number in indexes else None

    return read


_READINGS: dict[ChoiceAnswers, Callable[[str, Options], int | None]] = {
    "label": _by_label,
    "text": _by_text,
    "index0": _by_index(0),
    "index1": _by_index(1),
}


def _is_mask(answers: list[str], options: Options) -> bool:
    """Whether the answer marks each option as right or wrong, as in `[0, 0, 1, 0]`."""
    marks = set(answers)
    return len(answers) == len(options.texts) and bool(marks & _TRUE) and marks <= {*_TRUE, "0", "false"}


def right_letters(rows: Sequence[tuple[Record, Options, list[str]]], reading: ChoiceAnswers | None) -> list[list[str]]:
    """For each record, the letters of its right options. One reading of the answers must fit the whole file."""
    if all(options.right for _, options, _ in rows):
        return [[options.right or ""] for _, options, _ in rows]
    if all(_is_mask(answers, options) for _, options, answers in rows):
        return [[ascii_uppercase[index] for index, mark in enumerate(answers) if mark in _TRUE] for *_, answers in rows]
    found = {
        name: [[read(answer, options) for answer in answers] for _, options, answers in rows]
        for name, read in _READINGS.items()
        if reading in (None, name)
    }
    misfits = {name: [row for row, each in enumerate(indexes) if None in each] for name, indexes in found.items()}
    fitting = [name for name in found if not misfits[name]]
    if not fitting:
        record, options, answers = rows[min(misfits.values(), key=len)[0]]
        raise DataError(
            f"{record.place}: the answer {answers[0][:80]!r} names none of the {len(options.texts)} options in the way "
            "that the other rows do. Give its letter or, if these are no options, --choices_field none."
        )
    if fitting == ["index0", "index1"]:
        log.warning(
            "%s: the answers are taken to count the options from 0, as in MMLU. If 1 is the first, give "
            "--choice_answers index1.",
            rows[0][0].place,
        )
    elif fitting[0] != "label" or "text" in fitting:  # A file's own numeric labels win over indexes.
        for row, (record, _, answers) in enumerate(rows):
            if other := next((name for name in fitting if found[name][row] != found[fitting[0]][row]), None):
                raise DataError(
                    f"{record.place}: the answer {answers[0][:80]!r} could mean two of the options. "
                    f"Say how to read it, with --choice_answers {fitting[0]} or --choice_answers {other}."
                )
    return [[ascii_uppercase[index] for index in each if index is not None] for each in found[fitting[0]]]
