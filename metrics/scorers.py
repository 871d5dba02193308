"""Scorers of text: each takes a reply and the references. All but `contains_all` accept any one reference."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from .demo_task import final_answer
from .extraction import chosen_letter, final_box, marked_answer, stated_answer, tagged_answer, without_text_commands
from .math_equality import equals_parsed, find_answer, plain_value, same_answer
from .spelling import bare_forms, fold, plain_numbers

# Raise it when a change alters any score. A resumed run then scores its stored replies again.
VERSION = 2

_AMOUNT = re.compile(r"-?\d+(?:\.\d+)?(?:(?: \d+)?/\d+)?%?")
# Sequences, dates, times, versions and names such as H2O. As formulas, their parts would be multiplied or dropped.
_NO_FORMULA = re.compile(r"\n|\d \d+(?![\d/])|\d-\d+-\d|\d:\d\d|\d\.\d+\.\d|[A-Z]\d|[^\W\d]{3}|[a-z] [a-z]{2}\b")
_VERDICT_WORD = re.compile(r"\W*(yes|no|true|false)\**[,.!:]", re.IGNORECASE)
_CONCLUSION = re.compile(r"(?:\b(?:is|are|equals)|=) (\$?-?\d[^=\n]*)$")
_ROUGE_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")


@dataclass(frozen=True)
class Score:
    score: float  # From 0 to 1. Only 1 counts as correct.
    extracted: str | None = None  # What was taken for the reply's answer.
    metrics: Mapping[str, float] = field(default_factory=dict)  # Further figures from 0 to 1, averaged in the summary.

    @property
    def correct(self) -> bool:
        return self.score == 1


Scorer = Callable[[str, Sequence[str]], Score]
ScorerName = Literal["auto", "math", "number", "exact", "contains", "contains_all", "choice", "rouge"]


def score_math(reply: str, references: Sequence[str]) -> Score:
    """Mathematical equality. The answer is the marked one, else the one that math-verify finds."""
    if _repeats(reply, references):
        return Score(1.0, reply.strip())
    marked = final_box(reply) or marked_answer(reply)
    if marked is None:
        reply = tagged_answer(reply) or reply
        stated = (stated_answer(reply) or reply).strip()
        if _is_bare_answer(stated):  # math-verify would take the last number of `pi/3`, or of `1, 2`.
            marked = stated
    if marked is not None:
        return Score(float(any(same_answer(marked, text) for text in references)), marked)
    parsed, found = find_answer(reply)
    return Score(float(any(equals_parsed(parsed, text) for text in references)), found)


def _is_bare_answer(text: str) -> bool:
    if not 0 < len(text) <= 100 or "\n" in text or "=" in text:
        return False
    return not re.search(r"[^\W\d]{2}|\. |\b[AI] |:\D|[≈#]", re.sub(r"\\[a-zA-Z]+|sqrt|pi\b", "", plain_value(text)))


def score_number(reply: str, references: Sequence[str]) -> Score:
    """The last number in the reply."""
    found = final_answer(plain_numbers(reply))
    wanted = [Decimal(number) for text in references if (number := final_answer(plain_value(text))) is not None]
    return Score(float((found is not None and Decimal(found) in wanted) or _repeats(reply, references)), found)


def score_exact(reply: str, references: Sequence[str]) -> Score:
    """The reply, its boxed part or what follows "answer is", whatever the case, spacing and enclosing punctuation."""
    found = final_box(reply) or tagged_answer(reply)
    candidates = [found or reply, reply]
    if found is None and (stated := stated_answer(reply)):
        found = stated.partition("\n")[0]
        candidates += [stated, found, re.split(r"(?<=\w\w)[.!]\s+(?=[A-Z])", found)[0]]
    if opening := _VERDICT_WORD.match(found or reply):  # "Yes, it is."
        candidates.append(found := opening[1])
    return Score(float(bool(_forms(candidates) & _forms(references))), (found or reply).strip() or None)


def _forms(texts: Sequence[str]) -> set[str]:
    return {form for text in texts for form in bare_forms(without_text_commands(text))}


def score_choice(reply: str, references: Sequence[str], options: Sequence[str] = ()) -> Score:
    """The letter of the option that the reply names. With `options`, it may name one by its text."""
    letter = chosen_letter(reply, options)
    is_right = letter.lower() in _forms(references) if letter else _repeats(reply, references)
    return Score(float(is_right), letter)


def score_contains(reply: str, references: Sequence[str]) -> Score:
    """A reference occurs in the reply."""
    found = _occurring(reply, references)
    return Score(float(bool(found)), ", ".join(found) or None)


def score_contains_all(reply: str, references: Sequence[str]) -> Score:
    """The share of the references that occur in the reply, as RULER scores its needles."""
    found = _occurring(reply, references)
    return Score(len(found) / len(references), ", ".join(found) or None)


def score_rouge(reply: str, references: Sequence[str]) -> Score:
    """ROUGE-L's F1 against the closest reference, with the other usual kinds as `metrics`."""
    found = _rouge().score_multi(list(references), reply)
    metrics = {kind: float(found[kind].fmeasure) for kind in _ROUGE_KINDS}
    return Score(metrics["rougeL"], None, metrics)


@functools.cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # It loads NLTK, which takes a second.
    from rouge_score.tokenizers import DefaultTokenizer

    class AnyScript(DefaultTokenizer):
        """The library's tokenizer drops all but ASCII letters and digits, so other scripts would score 0."""

        def tokenize(self, text: str) -> list[str]:
            pieces = re.split(r"([\u3040-\u9fff]|(?:[^\W\0-\u024f\u3040-\u9fff]|[\u0900-\u0e7f])+)", text.lower())
            latin = super().tokenize
            return [token for index, piece in enumerate(pieces) for token in ([piece] if index % 2 else latin(piece))]

    return RougeScorer(list(_ROUGE_KINDS), tokenizer=AnyScript(use_stemmer=True))


def score_auto(reply: str, references: Sequence[str]) -> Score:
    """`math` for numbers and formulas, `choice` for a letter, `exact` for words. `12 apples` is words or a number."""
    if all(map(_is_formula, references)):
        return score_math(reply, references)
    exact = score_exact(reply, references)
    if exact.correct:
        return exact
    if all(re.fullmatch(r"\(?[A-Ja-j][.)]?", text) for text in references):
        chosen = score_choice(reply, [text.strip("().") for text in references])
        return chosen if chosen.extracted else exact
    amounts = [value for value in map(_concluded_value, references) if _AMOUNT.fullmatch(value)]
    return score_math(reply, amounts) if amounts else exact


def _concluded_value(reference: str) -> str:
    """The number of `6 (pears)`, or of a sentence such as "It is 17."."""
    found = _CONCLUSION.search(reference)
    return plain_value(stated_answer(reference) or (found[1] if found else reference))


def _is_formula(text: str) -> bool:
    if re.search(r"\\[a-zA-Z]", text):
        return True
    rest = re.sub(r"sqrt|\bpi\b", "", plain_numbers(text))
    return bool(re.search(r"[\d=^]|\w\s*[+*/]\s*\w", text)) and not _NO_FORMULA.search(rest)


def _repeats(reply: str, references: Sequence[str]) -> bool:
    return any(reply.split() == text.split() for text in references if text.strip())


def _occurring(reply: str, references: Sequence[str]) -> list[str]:
    """The references in the reply. A number inside a longer number does not count, nor a word inside a longer word."""

    def edge(character: str) -> str:
        return "[0-9]" if character.isdigit() else "[a-z]" if "a" <= character <= "z" else "[^\\s\\S]"

    text = fold(reply)
    folded = [(reference, re.sub(r"(?<=\w)\.$", "", fold(reference))) for reference in references]
    return [
        reference
        for reference, key in folded
        if key and re.search(f"(?<!{edge(key[0])}){re.escape(key)}(?!{edge(key[-1])})", text)
    ]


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
