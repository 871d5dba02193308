"""Scorers of text: each takes a reply and the references. All but `contains_all` accept any one reference."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import regex

from .chosen_option import chosen_letter
from .extraction import closing_boxes, final_box, marked_answer, stated_answer, tagged_answer, without_text_commands
from .math_equality import clock_time, equals_parsed, find_answer, plain_value, same_answer
from .rouge import rouge
from .spelling import bare_forms, fold, plain_characters, plain_numbers

# Raise VERSION when a change alters any score. A resumed run then scores its stored replies again.
VERSION = 6

_AMOUNT = re.compile(r"-?\d+(?:\.\d+)?(?:(?: \d+)?/\d+)?%?")
# Sequences, dates, ranges, times, versions and names such as H2O, whose parts a formula would compute or drop.
_NO_FORMULA = re.compile(
    r"\n|\d \d+(?![\d/])|\d([-/])\d+\1\d|^\d+-\d+$|\d:\d\d|\d\.\d+\.\d|^0x[\dA-Fa-f]"
    r"|[A-Z]\d|[^\W\d]{3}|[a-z] [a-z]{2}\b"
)
_ZERO_FIRST = re.compile(r"0[0-9]+")
_DIGIT_RUN = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,:/-]\d+)*")
_BASE = re.compile(r"\b0[bo](?=\d)|_\{?\d+\}?|\bbase[ -]\d+|\b\d+[ -](?:bit|digit)s?\b")
_VERDICT_WORD = re.compile(r"\W*(yes|no|true|false)\**[,.!:\n]", re.IGNORECASE)
_SYNONYMS = {"yes": "true", "no": "false"}
# A sign, and a number, a fraction or a time. A unit's exponent, as in cm^2, is passed over.
_NUMBER = re.compile(
    r"[a-z]\^\{?-?\d|(?:(?<![\w)])(?P<sign>-)\\?\$?)?"
    r"(?P<digits>\d+:\d\d\b|\d+/\d+(?!\.?\d)|\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)"
)
# A letter of a script that puts spaces between its words.
_IN_WORD = r"(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}])[\p{L}\p{M}]"
_CONCLUSION = re.compile(r"(?:\b(?:is|are|equals)|=) (\$?-?\d[^=\n]*)$")


@dataclass(frozen=True)
class Score:
    score: float  # From 0 to 1. Only 1 counts as correct.
    extracted: str | None = None  # The answer that was extracted from the reply.
    metrics: Mapping[str, float] = field(default_factory=dict)  # Further figures from 0 to 1, averaged in the summary.

    @property
    def correct(self) -> bool:
        return self.score == 1


Scorer = Callable[[str, Sequence[str]], Score]


def score_math(reply: str, references: Sequence[str]) -> Score:
    """Score by mathematical equality. The answer is the marked one, else the one that math-verify finds."""
    if _repeats(reply, references):
        return Score(1.0, reply.strip())
    marked = final_box(reply) or marked_answer(reply)
    if marked is None:
        reply = tagged_answer(reply) or reply
        stated = (stated_answer(reply) or reply).strip().removesuffix("!")
        if _is_bare_answer(stated):  # math-verify would take the last number of `pi/3`, or of `1, 2`.
            marked = stated
        elif (exact := score_exact(reply, references)).correct:  # For example, a name.
            return exact
    if marked is not None:
        boxes = closing_boxes(reply)
        answers = [marked, ", ".join(boxes)] if len(set(boxes)) > 1 else [marked]
        right = next((answer for answer in answers for text in references if same_answer(answer, text)), None)
        return Score(float(right is not None), right or marked)
    parsed, found = find_answer(reply)
    return Score(float(any(equals_parsed(parsed, text) for text in references)), found)


def _is_bare_answer(text: str) -> bool:
    if not 0 < len(text) <= 100 or "\n" in text or "=" in text:
        return False
    return not re.search(r"[^\W\d]{2}|\. |\b[AI] |:\D|[≈#]", re.sub(r"\\[a-zA-Z]+|sqrt|pi\b", "", plain_value(text)))


def score_number(reply: str, references: Sequence[str]) -> Score:
    """Score the last number in the reply."""
    found = _last_number(reply)
    wanted = [_value(number) for text in references if (number := _last_number(plain_value(text)))]
    return Score(float((found is not None and _value(found) in wanted) or _repeats(reply, references)), found)


def _last_number(text: str) -> str | None:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", plain_numbers(text))
    numbers = [sign + digits for sign, digits in _NUMBER.findall(text) if digits]
    return numbers[-1].replace(",", "") if numbers else None


def _value(number: str) -> Fraction | str:
    try:
        return Fraction(number)
    except (ValueError, ZeroDivisionError):  # For example, a time.
        return number


def score_exact(reply: str, references: Sequence[str]) -> Score:
    """Match the reply, its box or the text after "answer is", ignoring case, spacing and enclosing punctuation."""
    found = final_box(reply) or tagged_answer(reply)
    candidates = [found or reply, reply]
    if found is None and (stated := stated_answer(reply)):
        found = stated.partition("\n")[0]
        candidates += [stated, found, re.split(r"(?<=\w\w)[.!]\s+(?=[A-Z])", found)[0]]
    if opening := _VERDICT_WORD.match(found or reply):  # "Yes, it is."
        candidates.append(found := opening[1])
    return Score(float(bool(_forms(candidates) & _forms(references))), (found or reply).strip() or None)


def _forms(texts: Sequence[str]) -> set[str]:
    forms = {form for text in texts for form in bare_forms(without_text_commands(text).replace("\\ ", " "))}
    return {_SYNONYMS.get(form, form.removeprefix("the ")) for form in forms}


def score_choice(reply: str, references: Sequence[str], options: Sequence[str] = ()) -> Score:
    """Score the option that the reply names by its letter or, given `options`, by its text."""
    letter = chosen_letter(reply, options)
    is_right = letter.lower() in _forms(references) if letter else _repeats(reply, references)
    return Score(float(is_right), letter)


def score_contains(reply: str, references: Sequence[str]) -> Score:
    """Score 1 if any reference occurs in the reply."""
    found = _occurring(reply, references)
    return Score(float(bool(found)), ", ".join(found) or None)


def score_contains_all(reply: str, references: Sequence[str]) -> Score:
    """Score the share of the references that occur in the reply, as RULER scores its needles."""
    found = _occurring(reply, references)
    return Score(len(found) / len(references), ", ".join(found) or None)


def score_rouge(reply: str, references: Sequence[str]) -> Score:
    """Score ROUGE-L's F1 against the closest reference, with the other usual kinds as `metrics`."""
    metrics = rouge(reply, references)
    return Score(metrics["rougeL"], None, metrics)


def score_auto(reply: str, references: Sequence[str]) -> Score:
    """Use `math` for numbers and formulas, `choice` for a letter, `exact` for words, and equal digits for `0101`.

    A reference such as `12 apples` matches as words or as a number.
    """
    if any(map(_ZERO_FIRST.fullmatch, references)):
        digits = _score_digits(reply, references)
        others = [text for text in references if not _ZERO_FIRST.fullmatch(text)]
        return digits if digits.correct or not others else score_auto(reply, others)
    if all(map(_is_formula, references)):
        return score_math(reply, references)
    exact = score_exact(reply, references)
    if exact.correct:
        return exact
    if all(re.fullmatch(r"\(?[A-Ja-j][.)]?", text) for text in references):
        chosen = score_choice(reply, [text.strip("().") for text in references])
        return chosen if chosen.extracted else exact
    amounts = [value for value in map(_conclusion, references) if _AMOUNT.fullmatch(plain_value(value))]
    amounts += filter(clock_time, references)
    return score_math(reply, amounts) if amounts else exact


def _score_digits(reply: str, references: Sequence[str]) -> Score:
    """Compare the digits of a code or a bit string, whose leading zeros count."""
    marked = final_box(reply) or tagged_answer(reply) or stated_answer(reply)
    text = plain_characters(without_text_commands(marked or reply))
    runs = _DIGIT_RUN.findall(_BASE.sub("", text))
    if not runs:
        return Score(0.0)
    found = runs[0 if marked else -1]
    return Score(float(found in references), f'"{found}"')  # The quotes keep a vote from comparing values.


def _conclusion(reference: str) -> str:
    """Return the end of a sentence such as "It is 17.", else all of the reference."""
    found = _CONCLUSION.search(reference)
    return stated_answer(reference) or (found[1] if found else reference)


def _is_formula(text: str) -> bool:
    if re.search(r"\\[a-zA-Z]", text):
        return True
    rest = re.sub(r"sqrt|\bpi\b", "", plain_numbers(text))
    return bool(re.search(r"[\d=^]|\w\s*[+*/]\s*\w", text)) and not _NO_FORMULA.search(rest)


def _repeats(reply: str, references: Sequence[str]) -> bool:
    return any(reply.split() == text.split() for text in references if text.strip())


def _occurring(reply: str, references: Sequence[str]) -> list[str]:
    """Return the references that occur in the reply, other than inside a longer number or word."""

    def spelled(text: str) -> str:
        return re.sub(r"\b\d{1,3}(?:,\d{3})+\b", lambda found: found[0].replace(",", ""), fold(text))

    def edge(character: str, of_number: str) -> str:
        return of_number if character.isdigit() else _IN_WORD if regex.match(_IN_WORD, character) else "(?!)"

    def pattern(key: str) -> str:
        before, after = edge(key[0], r"\d\.?|\W-|^-"), edge(key[-1], r"\d|\.0*[1-9]")
        return f"(?<!{before}){regex.escape(key)}(?!{after})"

    text = spelled(reply)
    keys = [(reference, re.sub(r"(?<=\w)\.$", "", spelled(reference))) for reference in references]
    return [reference for reference, key in keys if key and regex.search(pattern(key), text)]


SCORERS: dict[str, Scorer] = {
    "auto": score_auto,
    "math": score_math,
    "number": score_number,
    "exact": score_exact,
    "contains": score_contains,
    "contains_all": score_contains_all,
    "choice": score_choice,
    "rouge": score_rouge,
}
