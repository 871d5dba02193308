"""Mapping a record's fields to its question, options and answer."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .answer_meaning import ListAnswers
from .chats import Messages, final_reply, read_chat
from .choices import CHOICE_FIELDS, SCORED_FIELDS, Options, find_options, lettered, scored_options
from .code_problems import SETUP_FIELDS, TEST_FIELDS, find_code_problem
from .extraction import marked_answer
from .item import Item, Kind, ask, last_user_turn, with_question
from .record import DataError, Record, field_name
from .references import answer_texts, clean_text, is_structure, other_answer_fields, other_answers, parse_cell

QUESTION_FIELDS = (
    *("question", "problem", "prompt", "input", "query", "messages", "conversations", "conversation"),
    *("instruction", "goal", "sentence", "ctx", "article", "document", "dialogue", "text", "question_stem"),
    "inputs",
)
_SUMMARY_FIELDS = ("summary", "highlights", "abstract")
ANSWER_FIELDS = (
    *("answer", "answers", "final_answer", "ground_truth", "gold", "target", "reference", "expected"),
    *("outputs", "output", "label", "solution", "answer_key", "correct_answer", "correct", "answer_index"),
    *("reward_model_ground_truth", "response", "completion", *_SUMMARY_FIELDS),
    *("targets", "golden_answers", "answers_spans", "answer_number", "final_ans", "best_answer", "ideal"),
    *("correct_option", "correct_answer_num", "cop", "correct_answers"),
)
# These fields go before the question, in this order.
_PASSAGE_FIELDS = (
    *("instruction", "context", "passage", "body", "story", "article", "document", "paragraph"),
    *("narrative", "premise", "flores_passage"),
)
_SYSTEM_FIELDS = ("system", "system_prompt")
_SOLUTION_FIELDS = ("solution", "canonical_solution", "code")
_ID_FIELDS = ("id", "unique_id", "index", "task_id")


class Layout:
    """Builds problems from records, and tracks the fields that were used."""

    def __init__(
        self,
        question_fields: Sequence[str],
        answer_field: str | None,
        choices_field: str | None,
        subject_field: str | None = None,
        solution_field: str | None = None,
        needs_answers: bool = True,
    ) -> None:
        self._subject_fields = [field_name(subject_field), "subject"] if subject_field else ["subject"]
        self._solution_fields = [field_name(solution_field)] if solution_field else []
        self._needs_answers = needs_answers
        self.as_written: set[int] = set()  # The rows whose answer is absent, or kept whole as JSON.
        self.named = list(map(field_name, question_fields))
        self._names_answer, self._choices_field = bool(answer_field), choices_field and field_name(choices_field)
        self.answers = [field_name(answer_field)] if answer_field else list(ANSWER_FIELDS)
        self.known = [*(self.named or QUESTION_FIELDS), *self.answers, *TEST_FIELDS]
        self.used = {*_SYSTEM_FIELDS, *((*CHOICE_FIELDS, *SCORED_FIELDS) if choices_field else ())}
        self.used.update(self._subject_fields[:-1], self._solution_fields)
        self.shown: list[str] = []  # The fields of the longest question, as --question_field would list them.

    def pass_over_empty_columns(self, records: list[Record]) -> None:
        """Ignore answer fields that are empty in every record, as `answer` is in MGSM and AGIEval."""
        filled = [name for name in self.answers if any(record.first([name]) is not None for record in records)]
        self.answers = filled or self.answers

    def read(self, record: Record, index: int) -> tuple[Item, Options | None]:
        """Return the record's item, with its answer as the file spells it, and its options."""
        item = self._item(record, index)
        written = record.first(self.named[:1] or QUESTION_FIELDS)
        if not self._names_answer and (code := find_code_problem(record, written if isinstance(written, str) else "")):
            self.used.update(TEST_FIELDS, SETUP_FIELDS, _SOLUTION_FIELDS, ["entry_point", "challenge_test_list"])
            solution = record.first(_SOLUTION_FIELDS)
            solution = solution.replace("\r\n", "\n") if isinstance(solution, str) else None
            return replace(item, references=[code.tests], solution=solution, kind="code", code=code), None
        if record.name_of(self.answers) is None and not self._names_answer and (reply := final_reply(item.messages)):
            return replace(item, messages=item.messages[:-1], references=[reply], solution=reply), None
        if scored := self._scored_options(record):
            self.used.update(scored.fields)
            return item, scored
        # ReClor's `answers` are its options.
        lists_options = isinstance(parse_cell(record.first(["answers"])), list) and _is_index(record.first(["label"]))
        lists_options = lists_options and not self._names_answer and record.name_of(CHOICE_FIELDS) is None
        names = ["label"] if lists_options else self.answers
        if not self._needs_answers and is_structure(record, names):
            self.as_written.add(index)
            whole = [] if (value := record.first(names)) is None else [_as_text(value)]
            return replace(self.read_question(record, index), references=whole), None
        texts, answer = answer_texts(record, names), record.name_of(names) or ""
        self.used.update(name for name in record.fields if f"{answer}_".startswith(f"{name}_"))
        solution = record.first(["solution"]) or (texts[0] if marked_answer(texts[0]) else None)
        kind: Kind = "summary" if answer in _SUMMARY_FIELDS else "answer"
        item = replace(item, references=texts, solution=solution and clean_text(solution), kind=kind)
        self.used.update(other_answer_fields(record))
        return item, self._options(record, texts[0], ["answers"] if lists_options else CHOICE_FIELDS)

    def read_question(self, record: Record, index: int) -> Item:
        """Return the record's item without references. Any options are part of its question."""
        item = self._item(record, index)
        if options := self._options(record, "", CHOICE_FIELDS):
            stem = item.messages[last_user_turn(item.messages)]["content"]
            messages = with_question(item.messages, lettered(stem, options.texts))
            return replace(item, messages=messages, kind="choice", stem=stem, options=options.texts)
        return item

    def holds_only_question(self, record: Record, item: Item) -> bool:
        """Return whether nothing in the record could be an answer. Call it after `read_question`."""
        others = record.fields.keys() - {*self.used, *self.named, *_ID_FIELDS}
        return not final_reply(item.messages) and all(record.first([name]) is None for name in others)

    def _item(self, record: Record, index: int) -> Item:
        name, subject = record.first(_ID_FIELDS), record.first(self._subject_fields)
        item = Item(clean_text(index if name is None else name), self._messages(record), [], record=record.written)
        worked = record.first(self._solution_fields)
        if len(self._subject_fields) > 1 and subject is not None:  # The field was named, so any value is meant.
            subject = _as_text(subject)
        subject = subject if isinstance(subject, str) else None
        return replace(item, subject=subject, worked_reply=None if worked is None else _as_passage(worked))

    def with_all_answers(self, item: Item, record: Record, lists: ListAnswers | None) -> Item:
        """Return the item with its answer's list read as `lists` says, and with any further right answers."""
        value, texts = record.first(self.answers), item.references
        if lists == "text":
            texts = [clean_text(_as_text(value))] if isinstance(value, list) or _is_list_cell(value) else texts
        elif lists and _is_list_cell(value):
            texts = answer_texts(Record(record.place, {"answers": value}), ["answers"])
        if lists in ("all", "ordered") and isinstance(parse_cell(value), list):
            return replace(item, references=texts, needs="all" if lists == "all" else "ordered")
        others = [] if self._names_answer else other_answers(record)
        return replace(item, references=texts + [text for text in dict.fromkeys(others) if text not in texts])

    def _scored_options(self, record: Record) -> Options | None:
        """Return options that carry their own marks, unless the record gives its answer in another way."""
        if self._choices_field == "none" or (self._names_answer and not self._choices_field):
            return None
        names = [self._choices_field] if self._choices_field else [*SCORED_FIELDS, *CHOICE_FIELDS, "answers"]
        name = record.name_of(names)
        is_answered = record.name_of(self.answers) not in (None, name)
        return None if is_answered and name not in SCORED_FIELDS else scored_options(record, names)

    def _messages(self, record: Record) -> Messages:
        if self.named:
            # Of several joined fields some may be blank, as Alpaca's `input` often is, but none may be missing.
            names = [name for name in self.named if record.first([name]) is not None or name not in record.flat]
            names = [name for name in names if name not in CHOICE_FIELDS or isinstance(record.first([name]), str)]
            values = [record.require([name], "question") for name in names or self.named]
            if len(values) > 1:
                values = [value if _is_chat(value) else _as_passage(value) for value in values]
        else:
            main = record.name_of(["question_stem", *QUESTION_FIELDS]) or ""
            names = [name for name in _PASSAGE_FIELDS if name != main and _is_text(record.first([name]))]
            values = [_as_passage(record.flat[name]) for name in names]
            if record.first([main]) is not None or names[:1] != ["instruction"]:
                values.append(record.require([main] if main else QUESTION_FIELDS, "question"))
                if main.startswith(("messages", "conversation")) or _is_chat_in_a_cell(values[-1], record):
                    values[-1] = parse_cell(values[-1])
            if not isinstance(values[-1], str | int | float):  # A chat is complete in itself.
                names, values = [], values[-1:]
            self.used.update(names, [main, main.removesuffix("_stem")])
            shown = [name for name in (*_SYSTEM_FIELDS, *names, main) if name in record.flat]
            self.shown = max(self.shown, shown, key=len)
        if not all(isinstance(value, str | int | float) for value in values):
            messages = read_chat(values[0] if len(values) == 1 else None, record)
        else:
            messages = ask("\n\n".join(map(clean_text, values)))
        system = None if self.named or messages[0]["role"] == "system" else record.first(_SYSTEM_FIELDS)
        return [{"role": "system", "content": clean_text(system)}, *messages] if system else messages

    def _options(self, record: Record, answer: str, usual: Sequence[str]) -> Options | None:
        if self._choices_field == "none":
            return None
        if self._choices_field:
            record.require([self._choices_field], "options")
        names = [self._choices_field] if self._choices_field else usual
        options = find_options(record, names, answer)
        if options is None and (name := record.name_of(names)) and record.first([name]) and name not in self.named:
            raise DataError(
                f'{record.place}: {name!r} is no list of options. Write it as ["a", "b"], or join it to the question '
                f"with --question_field question {name}, or leave it out with --choices_field none."
            )
        if options is None or all(name in self.named and isinstance(record.flat[name], str) for name in options.fields):
            return None  # Options that --question_field has joined to the question are not listed again.
        self.used.update(options.fields)
        return options


def _is_index(value: Any) -> bool:
    return str(value).isdecimal()


def _is_chat_in_a_cell(value: Any, record: Record) -> bool:
    match record.delimiter and parse_cell(value):
        case [{"role": _, "content": _}, *_]:
            return True
    return False


def _is_chat(value: Any) -> bool:
    match value:
        case [{"role": _, "content": _} | {"from": _, "value": _}, *_]:
            return True
    return False


def _is_list_cell(value: Any) -> bool:
    return isinstance(value, str) and isinstance(listed := parse_cell(value), list) and bool(listed)


def _as_passage(value: Any) -> str:
    """Return a list of texts as paragraphs, and a table or any other structure as JSON."""
    return "\n\n".join(map(clean_text, _as_list(value))) if _is_text(value) else _as_text(value)


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else clean_text(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_text(value: Any) -> bool:
    return all(isinstance(each, str) for each in _as_list(value))
