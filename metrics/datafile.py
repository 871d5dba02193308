"""Questions and answers from a user's file or a public set."""

import ast
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from .records import DataError, Record, field_name, read_records
from .scorers import marked_answer

QUESTION_FIELDS = ("question", "problem", "prompt", "input", "query", "messages")
ANSWER_FIELDS = (
    *("answer", "answers", "final_answer", "ground_truth", "gold", "target", "reference", "expected"),
    *("outputs", "output", "label", "solution"),
)
_ID_FIELDS = ("id", "unique_id", "index")
_LIST_FIELDS = ("answers", "outputs")
_SPREADSHEET_DAMAGE = re.compile(
    r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|#+)|\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
)

DecimalMark = Literal["point", "comma"]
_MARKS: dict[DecimalMark, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}  # Decimals, thousands.


@dataclass(frozen=True)
class Item:
    """One problem. `info` holds what results are grouped by, such as a needle's length and depth."""

    id: str
    messages: list[dict[str, str]]
    references: list[str]
    solution: str | None = None
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def question(self) -> str:
        return self.messages[-1]["content"]


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def read_items(
    path: Path | str,
    question_fields: Sequence[str] = (),
    answer_field: str | None = None,
    decimal: DecimalMark | None = None,
) -> list[Item]:
    """The problems of a file. Several `question_fields` are joined; without any, the usual names are tried."""
    parts = [[field_name(name)] for name in question_fields] or [list(QUESTION_FIELDS)]
    answer_names = [field_name(answer_field)] if answer_field else list(ANSWER_FIELDS)
    records = read_records(path, [name for names in (*parts, answer_names) for name in names])
    questions = [_messages(record, parts) for record in records]
    answers = [answer_texts(record, answer_names) for record in records]
    decimal = decimal or _decimal_mark(records, answers)
    items = []
    for index, (record, messages, texts) in enumerate(zip(records, questions, answers, strict=True)):
        references = [_reference(text, decimal) for text in texts]
        solution = record.first(["solution"]) or (texts[0] if marked_answer(texts[0]) else None)
        name = record.first(_ID_FIELDS)
        items.append(Item(_text(index if name is None else name), messages, references, solution and _text(solution)))
    return items


def answer_texts(record: Record, names: Sequence[str]) -> list[str]:
    value = record.require(names, "answer")
    is_list = next(name for name in names if name in record.fields) in _LIST_FIELDS
    if is_list and isinstance(value, str) and value.startswith("["):  # A list, written into a CSV cell.
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError) as error:
            raise DataError(f'{record.place}: the answers are no list. Write them as ["a", "b"].') from error
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(each, str | int | float) and _text(each) for each in values):
        raise DataError(f"{record.place}: the answer must be text, a number, or a list of those.")
    texts = [_text(each) for each in values]
    if record.delimiter and _SPREADSHEET_DAMAGE.fullmatch(texts[0]):
        raise DataError(
            f"{record.place}: the answer {texts[0]!r} is a spreadsheet's error, or a fraction that it took for a date. "
            "Format the column as text and enter the answer again."
        )
    if record.delimiter and re.fullmatch(r"\(\d+(?:\.\d+)?\)|\(\d{1,3}(?:,\d{3})+\.\d\d\)", texts[0]):
        raise DataError(
            f"{record.place}: the answer {texts[0]!r} may be an accountant's negative number. "
            "Write it with a minus sign, or without the brackets."
        )
    return texts


def _messages(record: Record, parts: list[list[str]]) -> list[dict[str, str]]:
    # Of several joined fields some may be blank, as Alpaca's `input` often is, but none may be missing.
    present = [names for names in parts if record.first(names) is not None or names[0] not in record.fields]
    values = [record.require(names, "question") for names in present or parts]
    if all(isinstance(value, str | int | float) for value in values):
        return ask("\n\n".join(map(_text, values)))
    turns: list[Any] = values[0] if len(values) == 1 and isinstance(values[0], list) else [None]
    for turn in turns:
        if not (isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)):
            raise DataError(f"{record.place}: the question must be text, or messages with a `role` and a `content`.")
    return [{"role": turn["role"], "content": _text(turn["content"])} for turn in turns]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return _canonical(Decimal(repr(value)))
    # A lone surrogate, which JSON can spell, can be neither tokenized nor sent.
    text = str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\xa0", " ").strip()


def _reference(text: str, decimal: DecimalMark) -> str:
    if marked := marked_answer(text):
        return _number(marked, "point") or marked
    return _number(text, decimal) or text


def _number(text: str, decimal: DecimalMark) -> str | None:
    """The plain spelling of a number: `70.0`, `+70` and `7.0E+01` are `70`. None if the text is no number."""
    point, thousands = _MARKS[decimal]
    text = unicodedata.normalize("NFKC", text) if text.isascii() or not re.search(r"[²³¹⁰-₉]", text) else text
    text = re.sub(r'^="(.*)"$|^\'(.*)$', r"\1\2", text).replace("−", "-")  # A spreadsheet's ways to keep text.
    text = re.sub(r"^(-?)[$€£¥] ?| ?[€£]$", r"\1", text)
    text = f"-{text[:-1]}" if text.endswith("-") else text
    whole = rf"0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+"
    found = re.fullmatch(rf"([-+]?)({whole})?(?:[{point}]([0-9]+))?([eE][-+]?[0-9]{{1,2}})?", text)
    if not found or not (found[2] or found[3]):
        return None
    digits = re.sub(r"\D", "", found[2] or "0")
    return _canonical(Decimal(f"{found[1]}{digits}.{found[3] or 0}{found[4] or ''}"))


def _canonical(number: Decimal) -> str:
    text = format(number, "f") if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _decimal_mark(records: list[Record], answers: list[list[str]]) -> DecimalMark:
    """JSON has decimal points. A CSV file may come from a spreadsheet that writes decimal commas."""
    delimiter = records[0].delimiter
    if delimiter is None:
        return "point"
    examples: dict[tuple[bool, bool], tuple[str, str]] = {}
    for record, texts in zip(records, answers, strict=True):
        for text in texts:
            with_point, with_comma = _number(text, "point"), _number(text, "comma")
            if with_point != with_comma:
                examples.setdefault((with_point is not None, with_comma is not None), (record.place, text))
    only_point, only_comma, either = (examples.get(key) for key in ((True, False), (False, True), (True, True)))
    # Semicolons are what a decimal comma brings with it. Elsewhere `3,5` may as well be a list of two answers.
    if only_comma and not only_point and delimiter == ";":
        return "comma"
    doubtful = only_comma or (either if delimiter != "," and not only_point else None)
    if doubtful:
        raise DataError(
            f"{doubtful[0]}: the answer {doubtful[1]!r} depends on the decimal mark. "
            "Say which the file uses, with --decimal point or --decimal comma."
        )
    return "point"
