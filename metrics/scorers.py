"""Scorers: each takes a reply and the references, and gives a verdict. All but `contains_all` accept any reference."""

import functools
import re
import threading
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from .demo_task import final_answer

_TIMEOUT_SECONDS = 5
_PLAIN_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_BASED = re.compile(r"\d+_\{?(\d+)\}?")
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*(?:(?P<box>\{)|(?P<bare>\w[\w.]*)(?=\$))|\\.|[{}]")
# GSM8K's last line. A Markdown heading, such as "#### 1. Add them", is not one.
_MARKED = re.compile(r"####[ \t]*(-?\$?\d[\d,]*(?:\.\d+)?)\.?[ \t]*$", re.MULTILINE)
_AMOUNT = re.compile(r"(-?\d+(?:\.\d+)?) (?!(?:hundred|thousand|[mb]illion|dozen)\b)[a-z]+")
_STATED = re.compile(r"answer(?: is\b:?|\**:)[\s*]*(.+)", re.IGNORECASE)


@dataclass(frozen=True)
class Verdict:
    score: float  # From 0 to 1. Only `contains_all` gives part marks.
    extracted: str | None  # What was taken for the reply's answer.

    @property
    def correct(self) -> bool:
        return self.score == 1


Scorer = Callable[[str, Sequence[str]], Verdict]
ScorerName = Literal["auto", "math", "number", "exact", "contains", "contains_all"]


def last_boxed(text: str) -> str | None:
    """What the last whole `\\boxed{...}` holds."""
    last: tuple[int, int] | None = None
    opened: list[int | None] = []  # For each open brace, where its box's content starts; None if it is no box's.
    for token in _BOX_OR_BRACE.finditer(text):
        if token["bare"]:
            last = token.span("bare")
        elif token["box"] or token[0] == "{":
            opened.append(token.end() if token["box"] else None)
        elif token[0] == "}" and opened and (start := opened.pop()) and (last is None or start > last[0]):
            last = (start, token.start())
    return text[slice(*last)].strip() if last else None


def marked_answer(text: str) -> str | None:
    """The answer that a worked solution marks: in a box, or after `####`."""
    return last_boxed(text) or next((found.replace(",", "") for found in reversed(_MARKED.findall(text))), None)


def score_math(reply: str, references: Sequence[str]) -> Verdict:
    """Mathematical equality, by math-verify. The answer is the marked one, else the one that math-verify finds."""
    reply = reply.replace("−", "-")
    marked = marked_answer(reply)
    if marked is not None and all(_PLAIN_NUMBER.fullmatch(text) for text in (marked, *references)):
        return Verdict(float(any(_same_number(Decimal(marked), Decimal(text)) for text in references)), marked)
    from math_verify import verify  # It loads SymPy, which takes a second.

    found = _parse_formula(marked) if marked else _parse(reply)
    references = [text for text in references if not _bases_differ(marked or "", text)]
    right = any(verify(_parse_formula(text), found, timeout_seconds=_timeout()) for text in references)
    return Verdict(float(right), marked or next((text for text in found if isinstance(text, str)), None))


def _same_number(found: Decimal, wanted: Decimal) -> bool:
    """Equal to six decimals, as in math-verify, but also to five digits, which tells 0.0000672 from 0.0000673."""
    return abs(found - wanted) <= min(Decimal("5e-7"), abs(wanted) * Decimal("1e-5"))


def _bases_differ(found: str, wanted: str) -> bool:
    """math-verify drops a numeral's base, and so takes 52_8 for 52_9."""
    first, second = _BASED.fullmatch(found), _BASED.fullmatch(wanted)
    return bool(first and second and first[1] != second[1])


@functools.lru_cache(maxsize=1024)
def _parse_formula(text: str) -> list[Any]:
    text = re.sub(r"(?<!\\)\$|^\\[(\[]|\\[)\]]$", "", text.strip())
    return _parse(f"$\\boxed{{{' '.join(text.split())}}}$")


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_timeout())


def _timeout() -> Any:
    # math-verify times out by a signal, which only the main thread may set.
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None


def score_number(reply: str, references: Sequence[str]) -> Verdict:
    """The last number in the reply."""
    found = final_answer(reply.replace("−", "-"))
    wanted = [Decimal(number) for number in map(final_answer, references) if number is not None]
    return Verdict(float(found is not None and Decimal(found) in wanted), found)


def score_exact(reply: str, references: Sequence[str]) -> Verdict:
    """The reply, its boxed part or what follows "answer is", whatever the case, spacing and enclosing punctuation."""
    stated = _STATED.findall(reply)
    found = last_boxed(reply) or (stated[-1] if stated else reply)
    wanted = set(map(_plain, references))
    return Verdict(float(_plain(found) in wanted or _plain(reply) in wanted), found.strip() or None)


def score_contains(reply: str, references: Sequence[str]) -> Verdict:
    """A reference occurs in the reply."""
    found = _occurring(reply, references)
    return Verdict(float(bool(found)), ", ".join(found) or None)


def score_contains_all(reply: str, references: Sequence[str]) -> Verdict:
    """The share of the references that occur in the reply, as RULER scores its needles."""
    found = _occurring(reply, references)
    return Verdict(len(found) / len(references), ", ".join(found) or None)


def score_auto(reply: str, references: Sequence[str]) -> Verdict:
    """`math` where the references are numbers or formulas, `exact` where they are words. `12 apples` is either."""
    if all(map(_is_formula, references)):
        return score_math(reply, references)
    verdict = score_exact(reply, references)
    amounts = [found[1] for found in map(_AMOUNT.fullmatch, references) if found]
    return score_math(reply, amounts) if amounts and not verdict.correct else verdict


def _is_formula(text: str) -> bool:
    if re.search(r"\\[a-zA-Z]", text):
        return True
    return bool(re.search(r"[\d=^]|\w\s*[+*/]\s*\w", text)) and not re.search(r"[^\W\d]{3}|\d-\d+-\d|\d:\d\d", text)


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())


def _plain(text: str) -> str:
    text = _fold(re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", text))
    return text.rstrip(" .!。*`\"'”)$").lstrip(" *`\"'“($") or text


def _occurring(reply: str, references: Sequence[str]) -> list[str]:
    """The references in the reply. A number inside a longer number does not count, nor a word inside a longer word."""

    def edge(character: str) -> str:
        return "[0-9]" if character.isdigit() else "[a-z]" if "a" <= character <= "z" else "[^\\s\\S]"

    text = _fold(reply)
    folded = [(reference, _fold(reference)) for reference in references]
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
}
