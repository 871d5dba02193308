"""Resolving a record's answer to its options: by label, by text or by index."""

import logging
import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase

from .choices import TRUE_MARKS, ChoiceAnswers, Options, is_mask, label_of
from .record import DataError, Record
from .references import clean_text, parse_cell, reference_of

log = logging.getLogger(__name__)

Row = tuple[Record, Options, list[str]]
_SEPARATOR = re.compile(r"\s*(?:[,;|&\n]|\band\b)\s*(?:and\b\s*)?")
_LABELS_ONLY = re.compile(r"(?:\(?\w\b[.)]?(?:\s|[,;&]|and\b)*){2,26}")


def _by_label(answer: str, options: Options) -> int | None:
    label = label_of(answer)
    known = options.labels if label in options.labels else tuple(ascii_uppercase[: len(options.texts)])
    if label not in known:
        return None
    index = known.index(label)
    # `A) 4` is a label and its text, and `(A) (C)` is two labels.
    is_list = _LABELS_ONLY.fullmatch(answer) and not answer.endswith(f" {options.texts[index]}")
    return None if is_list else index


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


def right_letters(rows: Sequence[Row], reading: ChoiceAnswers | None, strict: bool = True) -> list[list[str]]:
    """Return the letters of each record's right options. One reading of the answers must fit the whole file."""
    unmarked = [row for row in rows if not row[1].right]
    letters = iter(_read_answers(unmarked, reading, strict) if unmarked else [])
    return [list(options.right) or next(letters) for _, options, _ in rows]


def _read_answers(rows: Sequence[Row], reading: ChoiceAnswers | None, strict: bool) -> list[list[str]]:
    rows = [(record, options, _separate(answers, options)) for record, options, answers in rows]
    if all(is_mask(answers, len(options.texts)) for _, options, answers in rows):
        return [[ascii_uppercase[i] for i, mark in enumerate(answers) if mark in TRUE_MARKS] for *_, answers in rows]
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
            f"{record.place}: the answer {', '.join(answers)[:80]!r} names none of the {len(options.texts)} options in "
            "the way that the other rows do. Give its letter or, if these are no options, --choices_field none."
        )
    if strict and fitting == ["index0", "index1"]:
        _check_counts_from_zero(rows)
    elif strict and (fitting[0] != "label" or "text" in fitting):  # A file's own numeric labels win over indexes.
        for row, (record, _, answers) in enumerate(rows):
            if other := next((name for name in fitting if found[name][row] != found[fitting[0]][row]), None):
                raise DataError(
                    f"{record.place}: the answer {answers[0][:80]!r} could mean two of the options. "
                    f"Say how to read it, with --choice_answers {fitting[0]} or --choice_answers {other}."
                )
    return [[ascii_uppercase[index] for index in each if index is not None] for each in found[fitting[0]]]


def _separate(answers: list[str], options: Options) -> list[str]:
    """Split an answer that names several options, as `AC`, `0, 2` and `iron; zinc` do."""

    def is_option(text: str) -> bool:
        return any(read(text, options) is not None for read in _READINGS.values())

    if len(answers) > 1 or is_option(answer := answers[0]):
        return answers
    if isinstance(listed := parse_cell(answer), list) and listed:
        return list(map(clean_text, listed))
    is_run_of_letters = answer.isalpha() and list(answer) == sorted(set(answer))
    splits = (answer.split(";"), _SEPARATOR.split(answer), answer.split(), list(answer) if is_run_of_letters else [])
    for split in splits:
        parts = [part.strip() for part in split if part.strip()]
        if parts and (all(map(is_option, parts)) or is_mask(parts, len(options.texts))):
            return parts
    return answers


def _check_counts_from_zero(rows: Sequence[Row]) -> None:
    """Raise a `DataError` for ambiguous indexes, unless the layout is known to count from 0."""
    record, options, _ = rows[0]
    is_mmlu = options.fields == ("choices",) and len(options.texts) == 4 and "subject" in record.fields
    if is_mmlu or options.fields == ("endings",):  # `endings` is HellaSwag's field.
        return
    if len(rows) == 1 and options.fields == ("choices",):  # A smoke test: one problem gives no score to report.
        log.warning("%s: the answer counts from 0, as in MMLU. Otherwise give --choice_answers index1.", record.place)
        return
    raise DataError(
        f"{record.place}: no answer is 0 and none is the number of options, so they may count from 0 or from 1. "
        "Give --choice_answers index0 if the first option is 0, or --choice_answers index1 if it is 1."
    )
