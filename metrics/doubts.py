"""Warnings of what a data file may mean otherwise than it was read."""

import logging
from collections.abc import Sequence
from typing import Any

from .item import Item
from .record import Record
from .references import LIST_FIELDS, parse_cell

log = logging.getLogger(__name__)

# A field whose name ends in one of these words belongs to the answer or, if it is short, only describes the problem.
_OF_THE_ANSWER = ("answer", "answers", "label", "solution", "rationale", "explanation", "reasoning", "cot", "info")
_DESCRIPTIVE = (
    *("id", "ids", "idx", "ind", "index", "subject", "level", "type", "category", "topic", "domain", "difficulty"),
    *("source", "file", "split", "tags", "url", "ability", "meta", "metadata", "dataset", "language"),
)
_LONGEST_DESCRIPTION = 15  # Words.


def warn_of_unused_fields(records: list[Record], used: set[str]) -> None:
    def may_be_question(name: str, value: Any) -> bool:
        ending = name.rpartition("_")[2]
        if value is None or ending in _OF_THE_ANSWER or name == "unnamed_0":  # That is pandas' index.
            return False
        is_to_translate = name == "source" and "target" in used
        return is_to_translate or ending not in _DESCRIPTIVE or len(str(value).split()) > _LONGEST_DESCRIPTION

    unused = ((name, record.first([name])) for record in records for name in record.fields.keys() - used)
    if names := sorted({name for name, value in unused if may_be_question(name, value)}):
        log.warning(
            "%s: the model is not shown the fields %s. If one is part of the question, list the question's fields "
            "after --question_field.",
            records[0].place,
            ", ".join(names),
        )


def warn_of_lists(records: list[Record], items: list[Item], answer_fields: Sequence[str]) -> None:
    """A list may hold several right answers, or be the one answer, as a sorted list or a set of options is."""
    for record, item in zip(records, items, strict=True):
        value = record.first(answer_fields)
        is_plural = record.name_of(answer_fields) in LIST_FIELDS
        if len(item.references) > 1 and item.kind == "choice":
            told = "several options are right, and a reply is right if it names one of them alone."
        elif not is_plural and len(item.references) > 1 and all(isinstance(each, int | float) for each in value or ""):
            told = 'the answer is a list, and any one of its numbers is right. If all are needed, write it as "[1, 2]".'
        elif not is_plural and record.delimiter and isinstance(value, str) and _lists_texts(parse_cell(value)):
            told = "the answer is taken as one text. If it lists several right answers, name the column `answers`."
        else:
            continue
        log.warning("%s: %s", record.place, told)
        return


def _lists_texts(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, str) for each in value)
