"""Multiple choice: a record's options, in any of the usual layouts."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any, Literal

from .record import DataError, Record
from .references import clean_text, parse_cell

CHOICE_FIELDS = ("choices", "options", "endings", "answer_choices", "question_choices", "multiple_choice_targets")
SCORED_FIELDS = ("mc1_targets", "target_scores", "mc2_targets", "mc0_targets")
BLANK = re.compile(r"(?<![\w\\}])_+(?![\w{])")
ChoiceAnswers = Literal["label", "text", "index0", "index1"]
_COLUMN_PREFIXES = ("", "option_", "option", "choice_", "choice", "answer_", "op", "ending", "sol", "mc_answer")
_COLUMN_LABELS = (ascii_lowercase, "0123456789", "123456789")
_WRONG_OPTION = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)(?:s|_?\d)")
TRUE_MARKS = {"1", "true"}
_MARKS = {*TRUE_MARKS, "0", "false"}
_MARK_KEYS = ("correct", "is_correct", "isCorrect", "score", "label")
_NAMES_OTHERS = re.compile(r"(?i:\b(?:all|none|both|neither) of the above)|\b[A-D] and [B-E]\b")
_LABELLED = re.compile(r"\(?(\w) ?[.):] ?(.+)", re.DOTALL)


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...]  # As the file has them, in upper case. A prompt always has letters.
    fields: tuple[str, ...]
    right: str = ""  # The right options' letters, if the layout marks them.


def lettered(question: str, options: Sequence[str]) -> str:
    """Return the question with a lettered line for each option, unless the question already lists them."""
    listed = list(zip(ascii_uppercase, options, strict=False))
    if all(text in question and re.search(rf"\b{key}[.):] *{re.escape(text)}", question) for key, text in listed):
        return question
    return "\n".join([question, *(f"{letter}. {text}" for letter, text in listed)])


def find_options(record: Record, names: Sequence[str], answer: str) -> Options | None:
    """Return the options in the first field of `names`, or in columns such as A to D or `option1` and `option2`."""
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
                is_meant = prefix not in ("", "answer_") or len(texts) > 2 or label_of(answer) in ("A", "B")
                if len(texts) > 1 and is_meant:
                    return Options(tuple(texts), tuple(labels[: len(texts)].upper()), tuple(fields))
    return _options_from_distractors(record, answer)


def _options_from_distractors(record: Record, answer: str) -> Options | None:
    """Return the options of a record that lists wrong options beside the answer, as GPQA and SciQ do."""
    fields = tuple(filter(_WRONG_OPTION.fullmatch, record.fields))
    values = [parse_cell(record.first([name])) for name in fields]
    wrong = [each for value in values for each in (value if isinstance(value, list) else [value]) if each is not None]
    texts = list(dict.fromkeys([answer, *map(clean_text, wrong)]))
    if not 1 < len(texts) <= 26 or (fields[0].endswith("s") and not isinstance(values[0], list)):
        return None
    return _shuffled(record, {text: text == answer for text in texts}, fields)


def scored_options(record: Record, names: Sequence[str]) -> Options | None:
    """Return the options of the first field of `names` if it marks each as right or wrong, as TruthfulQA does."""
    name = record.name_of(names) or ""
    fields: tuple[str, ...] = (name,)
    match parse_cell(record.first([name])):
        case {"choices": list(texts), "labels": list(marks)}:
            pass
        case dict(scores):  # Parquet gives each row the keys of all rows, with None for those of others.
            texts = [text for text, mark in scores.items() if mark is not None]
            marks = [scores[text] for text in texts]
        case list(entries) if all(isinstance(each, dict) for each in entries):
            texts = [each.get("text") for each in entries]
            marks = [next((each[key] for key in _MARK_KEYS if key in each), None) for each in entries]
        case list(texts) if isinstance(marks := parse_cell(record.first(["labels"])), list):
            fields = (name, "labels")
        case _:
            return None
    marks = [clean_text(mark).lower() for mark in marks]
    if not set(marks) <= _MARKS and name not in SCORED_FIELDS:
        return None
    is_text = all(isinstance(text, str | int | float) for text in texts)
    pairs = zip(map(clean_text, texts), marks, strict=False)
    is_right = {text: mark in TRUE_MARKS for text, mark in pairs if text}  # TruthfulQA has a few empty options.
    if not (is_text and is_mask(marks, len(texts)) and 1 < len(is_right) <= 26 and any(is_right.values())):
        raise DataError(
            f"{record.place}: {name!r} must hold 2 to 26 options, each marked 0 or 1, and at least one of them 1. "
            "Correct or remove the row."
        )
    return _shuffled(record, is_right, fields, keep_order=any(map(_NAMES_OTHERS.search, is_right)))


def _shuffled(record: Record, is_right: dict[str, bool], fields: tuple[str, ...], keep_order: bool = False) -> Options:
    """Return the options shuffled by a hash, the same in every run. Files often list the right option first."""
    texts = list(is_right)
    row = ascii([clean_text(record.first(["question"])), *texts])
    if not keep_order:
        texts.sort(key=lambda text: hashlib.sha256(f"{row}{text}".encode()).digest())
    letters = ascii_uppercase[: len(texts)]
    right = "".join(letter for letter, text in zip(letters, texts, strict=True) if is_right[text])
    return Options(tuple(texts), tuple(letters), fields, right)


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


def label_of(answer: str) -> str:
    found = re.fullmatch(r"(?i:option )?\(?(\w)(?:[.):](?: .*)?)?", answer, re.DOTALL)
    return found[1].upper() if found else answer.upper()


def is_mask(marks: list[str], count: int) -> bool:
    """Return whether `marks` calls each of `count` options right or wrong, as `[0, 0, 1, 0]` does."""
    return len(marks) == count and bool(set(marks) & TRUE_MARKS) and set(marks) <= _MARKS
