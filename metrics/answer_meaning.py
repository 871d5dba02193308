"""Interpreting a data file's answers that are lists, or numbers with leading zeros."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from .item import Item, Needs
from .math_equality import plain_value
from .record import DataError, Record, brief
from .references import LIST_FIELDS, parse_cell
from .spelling import fold

ListAnswers = Literal["any", "all", "ordered", "text"]
# These scorers compare one answer with one reference. The other scorers define their own meaning of a list.
COMPARING_SCORERS = ("auto", "math", "number", "exact", "choice")
# TruthfulQA and BIG-bench mark several options, and give credit for any one.
_ANY_OPTION_FIELDS = {"mc2_targets", "target_scores", "multiple_choice_targets"}
_SHARE_WITH_VARIANTS = 0.2
_VARIANTS_COMPARED = 20
_ASKS_FOR_AN_AMOUNT = re.compile(r"\$.+\$|\\[(\[]|\b(?:[Ff]ind|[Cc]ompute|[Hh]ow many|remainder)\b|\d ?[+*] ?\d")


def meaning_of_lists(records: Sequence[Record], answer_fields: Sequence[str]) -> ListAnswers | None:
    """Return `any` if the file shows that its lists hold alternatives, or None if it has no list to decide on.

    Raise a `DataError` if a list could also be a single answer, such as the factors of a number.
    """
    lists = [(record, found) for record in records if (found := _unclear_list(record, answer_fields))]
    if not lists:
        return None
    if sum(_has_two_spellings(entries) for _, entries in lists) >= _SHARE_WITH_VARIANTS * len(lists):
        return "any"
    record, entries = lists[0]
    raise DataError(
        f"{record.place}: the answer {brief(str(entries))} is a list. Say what a right reply gives, with "
        "--list_answers any (one entry), all (every entry), ordered (every entry, in order) or text (the list as it "
        "is written)."
    )


def _unclear_list(record: Record, answer_fields: Sequence[str]) -> list[object] | None:
    value, is_plural = record.first(answer_fields), record.name_of(answer_fields) in LIST_FIELDS
    entries = parse_cell(value) if record.delimiter else value
    if not isinstance(entries, list) or not all(isinstance(each, str | int | float) for each in entries):
        return None
    has_text = any(isinstance(each, str) for each in entries)
    if is_plural:  # A plural name implies alternatives, but different numbers are seldom alternatives.
        return entries if len(set(entries)) > 1 and not has_text else None
    if isinstance(value, str):  # In a CSV cell, `[2, 5]` is one answer, such as an interval.
        return entries if has_text else None
    return entries if len(entries) > 1 else None


def _has_two_spellings(entries: Sequence[object]) -> bool:
    """Return whether two entries spell one answer, as `3` and `three` do, or `May 1972` and `4 May 1972`."""
    texts = list(dict.fromkeys(map(str, entries)))[:_VARIANTS_COMPARED]
    spelled = [" ".join(["", *(word.strip(".,") for word in fold(plain_value(text)).split()), ""]) for text in texts]
    return any(short in long for short, long in itertools.permutations(spelled, 2))


def needs_of_options(rows: Sequence[tuple[Record, Sequence[str], Item]], given: ListAnswers | None) -> Needs:
    """Return which right options a reply must name. Each row has its record, its options' fields and its item."""
    several = [(record, fields, item) for record, fields, item in rows if len(set(item.references)) > 1]
    if given == "text" and several:
        raise DataError(f"{several[0][0].place}: the answer names options. Give --list_answers any, all or ordered.")
    if not several or given == "text":
        return "any"
    if given:
        return given
    for record, _, item in several:
        if len(item.references) == len(item.options) and item.references != sorted(item.references):
            raise DataError(
                f"{record.place}: the answer lists every option, and may be an order to put them in. "
                "Say which it is, with --list_answers ordered, all or any."
            )
    return "any" if all(_ANY_OPTION_FIELDS.intersection(fields) for _, fields, _ in several) else "all"


def are_zero_padded(path: Path | str, records: Sequence[Record], items: Sequence[Item]) -> bool:
    """Return whether the answers are AIME's: integers below 1000, some padded to three digits, and not codes."""
    answers = [text for item in items for text in item.references]
    if not all(re.fullmatch(r"\d{3}|[1-9]?\d", text) for text in answers):
        return False
    if not any(re.fullmatch(r"0\d\d", text) for text in answers):
        return False
    if re.search(r"(?<![a-z])aime(?![a-z])", f"{Path(path).name} {records[0].fields}".lower()):
        return True
    are_bits = all(re.fullmatch("[01]+", text) for text in answers)
    asking = sum(bool(_ASKS_FOR_AN_AMOUNT.search(item.question)) for item in items)
    return not are_bits and ("problem" in records[0].fields or asking >= len(items) / 2)
