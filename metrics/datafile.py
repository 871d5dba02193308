"""Questions and answers from a user's file or a public set."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .answer_meaning import COMPARING_SCORERS, ListAnswers, are_zero_padded, meaning_of_lists, needs_of_options
from .chats import are_prefills, final_reply
from .choices import BLANK, ChoiceAnswers, lettered
from .doubts import refuse_unused_fields, unused_fields
from .item import Item, ask, last_user_turn, with_question
from .layout import ANSWER_FIELDS, QUESTION_FIELDS, Layout
from .records import Record, field_name, read_records
from .references import DecimalMark, as_typed, decimal_mark, reference_of
from .right_options import right_letters

__all__ = ["ANSWER_FIELDS", "QUESTION_FIELDS", "DecimalMark", "Item", "ask", "read_items", "read_questions"]

log = logging.getLogger(__name__)


def read_items(
    path: Path | str,
    question_fields: Sequence[str] = (),
    answer_field: str | None = None,
    decimal: DecimalMark | None = None,
    choices_field: str | None = None,
    choice_answers: ChoiceAnswers | None = None,
    *,
    encoding: str | None = None,
    ignore_fields: Sequence[str] = (),
    list_answers: ListAnswers | None = None,
    scorer: str | None = "auto",
    subject_field: str | None = None,
    solution_field: str | None = None,
    scorer_reads_rows: bool = False,
) -> list[Item]:
    """Return the problems of a file. Several `question_fields` are joined; without any, the usual names are tried.

    Where two readings could give different scores, a `DataError` names the flag that settles it. With no `scorer`
    nothing will be scored, and the likelier reading is taken. If the `scorer_reads_rows`, a record needs no answer, and
    fields that the model is not shown are taken to be the scorer's.
    """
    layout = Layout(question_fields, answer_field, choices_field, subject_field, solution_field, not scorer_reads_rows)
    records = _without_fields(read_records(path, layout.known, encoding), ignore_fields)
    layout.pass_over_empty_columns(records)
    if scorer_reads_rows and answer_field not in (None, "none") and not any(r.name_of(layout.answers) for r in records):
        records[0].require(layout.answers, "answer")
    read = [layout.read(record, index) for index, record in enumerate(records)]
    items = [item for item, _ in read]
    choices = {row: options for row, (_, options) in enumerate(read) if options}
    if scorer_reads_rows and not layout.named:
        if hidden := unused_fields(records, items, {*layout.used, *layout.answers}):
            log.info("%s: only the scorer sees %s. --question_field shows the model more.", path, ", ".join(hidden))
    elif scorer and not layout.named:
        refuse_unused_fields(records, items, layout.used, layout.shown)
    not_plain = {*choices, *layout.as_written}
    if plain := [row for row, item in enumerate(items) if item.kind == "answer" and row not in not_plain]:
        own_records, own = [records[row] for row in plain], [items[row] for row in plain]
        is_open = list_answers is None and scorer in COMPARING_SCORERS
        meaning = meaning_of_lists(own_records, layout.answers) if is_open else list_answers
        own = [layout.with_all_answers(item, record, meaning) for item, record in zip(own, own_records, strict=True)]
        for row, item in zip(plain, _with_references(path, own_records, own, decimal), strict=True):
            items[row] = item
    _drop_gold_replies(items, records)
    if choices:
        rows = [(records[row], options, items[row].references) for row, options in choices.items()]
        letters = right_letters(rows, choice_answers, strict=scorer is not None)
        for (row, options), right in zip(choices.items(), letters, strict=True):
            items[row] = _with_options(items[row], options.texts, right)
        listed = [(records[row], options.fields, items[row]) for row, options in choices.items()]
        needs = needs_of_options(listed, list_answers) if scorer else "any"
        blanks = {row for row in choices if len(BLANK.findall(items[row].stem)) == 1}
        blanks = blanks if len(blanks) >= len(choices) / 2 else set()  # ARC's few blanks are asked as questions.
        for row in choices:
            items[row] = replace(items[row], needs=needs, has_blank=row in blanks)
    return items


def read_questions(
    path: Path | str,
    question_fields: Sequence[str],
    choices_field: str | None,
    ignores_answers: bool,
    *,
    encoding: str | None = None,
    ignore_fields: Sequence[str] = (),
) -> list[Item]:
    """Return the questions of a file without answers. Unless it `ignores_answers`, any further field gives none."""
    layout = Layout(question_fields, None, choices_field)
    records = _without_fields(read_records(path, layout.known, encoding), ignore_fields)
    if not ignores_answers and any(record.first(ANSWER_FIELDS) is not None for record in records):
        return []
    items = [layout.read_question(record, index) for index, record in enumerate(records)]
    if not ignores_answers and not all(map(layout.holds_only_question, records, items)):
        return []
    if not layout.named:
        refuse_unused_fields(records, items, {*layout.used, *ANSWER_FIELDS}, layout.shown)
    return [replace(item, messages=item.messages[:-1]) if final_reply(item.messages) else item for item in items]


def _without_fields(records: list[Record], ignored: Sequence[str]) -> list[Record]:
    names = set(map(field_name, ignored))
    if absent := sorted(name for name in names if not any(name in record.fields for record in records)):
        log.warning("%s: --ignore_fields names %s, which no record has.", records[0].place, ", ".join(absent))
    return [record.without(names) for record in records] if names else records


def _with_references(
    path: Path | str, records: list[Record], items: list[Item], decimal: DecimalMark | None
) -> list[Item]:
    """Return the items with their answers' numbers in one spelling."""
    decimal = decimal or decimal_mark(records, [item.references for item in items])
    if decimal == "point":  # Scorers would not take a reply with a decimal comma.
        items = [replace(item, typed_answer=as_typed(item.answer)) for item in items]
    items = [replace(item, references=[reference_of(text, decimal) for text in item.references]) for item in items]
    return [replace(item, zero_padded=True) for item in items] if are_zero_padded(path, records, items) else items


def _drop_gold_replies(items: list[Item], records: list[Record]) -> None:
    replies = {row: reply for row, item in enumerate(items) if (reply := final_reply(item.messages))}
    if replies and not are_prefills(list(replies.values()), [items[row].references for row in replies]):
        log.warning(
            "%s: the chat ends with the assistant's reply. Such replies are not sent.", records[min(replies)].place
        )
        for row, reply in replies.items():
            items[row] = replace(items[row], messages=items[row].messages[:-1], solution=items[row].solution or reply)


def _with_options(item: Item, options: tuple[str, ...], letters: list[str]) -> Item:
    stem = item.messages[last_user_turn(item.messages)]["content"]
    messages = with_question(item.messages, lettered(stem, options))
    return replace(item, messages=messages, references=letters, kind="choice", stem=stem, options=options)
