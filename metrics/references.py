"""A record's answer as references: clean text, with numbers in one spelling."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Literal

from .extraction import marked_answer
from .record import DataError, Record, field_name, is_blank
from .spelling import canonical

LIST_FIELDS = ("answers", "outputs", "targets", "golden_answers", "correct_answers")
_OTHER_ANSWERS = re.compile(
    r"(?:other_)?(?:correct|right|accepted|acceptable|valid|equivalent)_answers|also_(?:correct|accepted)"
    r"|(?:alternative|alternate|alt|other)_answers?|(?:answer_)?aliases"
)
_INNER_FIELDS = ("answer", "final_answer", "ground_truth", "target", "value", "text", "content", "spans", "aliases")
_SOLE_FIELDS = (*_INNER_FIELDS, "answers", "result", "output", "solution", "label", "number")
# Keys beside the answer that only describe it: in SQuAD, DROP, a chat's turn, verl and TriviaQA.
_ANNOTATIONS = {
    "text": r"(?:answer_)?(?:start|end)|answer_(?:id|category)",
    "spans": "types",
    "content": "role",
    "ground_truth": "style",
    "answer": "id|explanation|rationale|reasoning|solution",
    "final_answer": "id|explanation|rationale|reasoning|solution",
    "aliases": "type|human_answers|normalized_.*|matched_wiki_entity_name",
}
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy's lists, as pandas and datasets write them into CSV cells: `['a' 'b']`, `array(['a'], dtype=object)`.
_NUMPY_SYNTAX = re.compile(rf"(?P<string>{_STRING})(?P<gap>\s+(?=['\"]))?|\barray(?=\()|,\s*dtype=\w+")
_HASH_MARKED = re.compile(r"\n####[ \t]*(\S.{0,80})\Z")
_CALCULATOR_NOTE = re.compile(r"<<[^<>=\n]*\d[^<>=\n]*=[-\d.,/ ]+>>")
_KEPT_ZEROS = re.compile(r"""="(0\d+)"|'(0\d+)""")  # A spreadsheet's ways to keep leading zeros.
_SPREADSHEET_DAMAGE = re.compile(
    r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|#+)|\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
)

DecimalMark = Literal["point", "comma"]
_MARKS: dict[DecimalMark, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}  # Decimals, thousands.


def answer_texts(record: Record, names: Sequence[str]) -> list[str]:
    value = record.require(names, "answer")
    name = record.name_of(names) or ""
    if record.delimiter and isinstance(parsed := parse_cell(value), dict) and parsed.keys() & set(_INNER_FIELDS):
        value = parsed if _answer_keys(parsed) else value
    if name in LIST_FIELDS:
        value = parse_cell(value)
        if isinstance(value, str) and value.startswith(("[", "{'")):
            raise DataError(f'{record.place}: the answers are no list. Write them as ["a", "b"].')
    if name == "correct_answers":
        value = _separate(value)
    values = _leaves(value, record, name)
    if not values or not all(isinstance(each, str | int | float) and clean_text(each) for each in values):
        raise DataError(f"{record.place}: the answer must be text, a number, or a list of those.")
    texts = [clean_text(each) for each in values]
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


def is_structure(record: Record, names: Sequence[str]) -> bool:
    """Return whether the answer is absent, or is an object or a list that `answer_texts` cannot read whole."""
    try:
        answer_texts(record, names)
    except DataError:
        return not isinstance(parse_cell(record.first(names)), str)
    return False


def _leaves(value: Any, record: Record, path: str) -> list[Any]:
    """Return the answers inside lists and objects, such as SQuAD's `{"text": [...]}` or TriviaQA's aliases."""
    if isinstance(value, list):
        return [leaf for each in value for leaf in (_leaves(each, record, path) if isinstance(each, dict) else [each])]
    if not isinstance(value, dict):
        return [value]
    if _is_empty(value):
        raise DataError(f"{record.place}: the answer is empty (field {path!r}). Fill it in or remove the row.")
    if not (keys := _answer_keys(value)):
        likeliest = next((key for key in value if field_name(key) in _INNER_FIELDS), next(iter(value)))
        raise DataError(
            f"{record.place}: the answer is an object with the fields {', '.join(value)[:80]}, and a scorer takes "
            f"text. Name the field to score, as in --answer_field {path}.{likeliest}, write the object as JSON text, "
            "or give a scorer that names `row`."
        )
    return [leaf for key in keys for leaf in _leaves(value[key], record, f"{path}.{key}")]


def _answer_keys(value: dict[Any, Any]) -> list[Any]:
    """Return the keys that hold an object's answers, or none if taking them would lose a part of the answer."""
    keys = {field_name(str(key)): key for key, inner in value.items() if not _is_empty(inner)}
    main = next((name for name in (_SOLE_FIELDS if len(keys) == 1 else _INNER_FIELDS) if name in keys), None)
    taken = [name for name in dict.fromkeys((main, "aliases")) if name and name in keys]
    annotation = "|".join(_ANNOTATIONS.get(field_name(str(key)), "") for key in value)
    is_whole = all(name in taken or re.fullmatch(annotation, name) for name in keys)
    return [keys[name] for name in taken] if is_whole else []


def _is_empty(value: Any) -> bool:
    return all(map(is_blank, value.values())) if isinstance(value, dict) else is_blank(value)


def other_answer_fields(record: Record) -> list[str]:
    """Return the fields that list further right answers, such as TruthfulQA's `Correct Answers`."""
    return list(filter(_OTHER_ANSWERS.fullmatch, record.fields))


def other_answers(record: Record) -> list[str]:
    values = [(name, _separate(parse_cell(record.first([name])))) for name in other_answer_fields(record)]
    leaves = [leaf for name, value in values for leaf in _leaves(value, record, name)]
    return [clean_text(leaf) for leaf in leaves if not is_blank(leaf)]


def _separate(value: Any) -> Any:
    """Split a cell such as `Paris; City of Light` into its answers."""
    return [part for part in re.split(r"[;|\n]", value) if part.strip()] if isinstance(value, str) else value


def parse_cell(value: Any) -> Any:
    """Parse a list or object that is written as text, as in a CSV cell. Return any other value unchanged."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    as_python = _NUMPY_SYNTAX.sub(lambda found: (found["string"] or "") + "," * bool(found["gap"]), value)
    for parse, text in ((json.loads, value), (ast.literal_eval, as_python)):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(parsed := parse(text), list | dict):
                return parsed
    return value


def clean_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return canonical(Decimal(repr(value)))
    # A lone surrogate, which JSON can spell, can be neither tokenized nor sent.
    text = str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\xa0", " ").strip()


def without_gsm8k_marks(solution: str, conclusion: str) -> str:
    """Return a solution without calculator notes, and with `conclusion` in place of a last line such as `#### 4`.

    `conclusion` has `{}` for the answer. Markdown's headings and code's shifts stay as they are.
    """
    text = _CALCULATOR_NOTE.sub("", solution)
    return re.sub(r"(?m)^####(?!#) *(.+)\Z", lambda found: conclusion.replace("{}", found[1]), text)


def as_typed(text: str) -> str:
    """Return an answer without a spreadsheet's marks around its leading zeros."""
    return kept[1] or kept[2] if (kept := _KEPT_ZEROS.fullmatch(text)) else text


def reference_of(text: str, decimal: DecimalMark) -> str:
    last_line = _HASH_MARKED.search(text)  # In a reference, `####` is never a Markdown heading.
    if _KEPT_ZEROS.fullmatch(text):
        return as_typed(text)
    if marked := marked_answer(text) or (last_line and last_line[1]):
        return _number(marked, "point") or marked
    return _number(text, decimal) or text


def _number(text: str, decimal: DecimalMark) -> str | None:
    """Normalise a number: `70.0`, `+70` and `7.0E+01` become `70`. Return None if the text is not a number."""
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
    return canonical(Decimal(f"{found[1]}{digits}.{found[3] or 0}{found[4] or ''}"))


def decimal_mark(records: list[Record], answers: list[list[str]]) -> DecimalMark:
    """Return the file's decimal mark. JSON has points; a CSV file from a spreadsheet may have decimal commas."""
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
    # Spreadsheets with decimal commas delimit with semicolons. Elsewhere `3,5` could also be a list of two answers.
    if only_comma and not only_point and delimiter == ";":
        return "comma"
    doubtful = only_comma or (either if delimiter != "," and not only_point else None)
    if doubtful:
        raise DataError(
            f"{doubtful[0]}: the answer {doubtful[1]!r} depends on the decimal mark. "
            "Say which the file uses, with --decimal point or --decimal comma."
        )
    return "point"
