"""Mathematical equality of two answers. Both are normalised, and then math-verify decides."""

import functools
import re
import threading
from decimal import Decimal
from typing import Any

from .extraction import without_text_commands
from .spelling import plain_numbers
from .units import contradict, split_unit

_TIMEOUT_SECONDS = 5
_MAX_DECIMALS = 5000
_PLAIN_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
# Qualifiers that math-verify drops although they change the meaning: a numeral's base, and a.m. or p.m.
_QUALIFIER = re.compile(r"^\d+_\{?(\d+)\}?$|\b([ap])\.?m\b")
# As in `Total: 18`, `about 18` and `(C) 18`.
_LABEL = re.compile(r"^(?:[A-Za-z][a-z ]{2,}(?::| is)|about|approximately|\\approx|≈|\([A-E]\)) ?(?=\W{0,3}\d)")
_CLOCK = re.compile(r"(\d\d?):(\d\d) ?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_WORD = re.compile(r"(?![a-e]+$|[w-z]+$)[a-z]{4,}", re.IGNORECASE)  # Unlike a product, such as abcd.
_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_PERCENT = re.compile(r" ?\\?%$")
_REPEATING = re.compile(r"(\d{0,50})\.(\d{0,50})\\(?:overline|bar)\{(\d{1,50})\}")
_PROSE_SPELLINGS = (
    (r"(?<!\w)(?:-\\?\$|negative )(?=\d)", "-"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)(?![\d/])", r"$\1\\frac{\2}{\3}$"),
    (r"[\u3000-\u9fff\uac00-\ud7af]+", " and "),  # math-verify finds no number that touches a letter.
)
_DOTS = re.compile(r"[\s,+]*(?:\\[lc]?dots|\.\.\.|…)[\s,+]*")
_LATEX_SPELLINGS = (
    (r"(?<=\d)\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}*$", ""),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"(?<![\\a-z])pi\b|π", r"\\pi "),
    (r"(?:(?<![\\a-z])sqrt|√) ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+))", r"\\sqrt{\1\2\3}"),
    (r"(?<![\\a-z])inf(?:inity)?\b|∞", r"\\infty "),
    (r"(?<![\\a-z{])(sin|cos|tan|ln|log|exp)(?=\()", r"\\\1"),
    (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
    (r"\^(?:\(([^()]*)\)|(-\d+))", r"^{\1\2}"),
)


def same_answer(found: str, wanted: str) -> bool:
    """Return whether two answers are equal. A unit or a percent sign may be left out, but `5 km` is not `5 m`."""
    found, wanted = _trim(found), _trim(wanted)
    if (first := clock_time(found)) and (second := clock_time(wanted)):  # math-verify would read them as ratios.
        return all(one == other or None in (one, other) for one, other in zip(first, second, strict=True))
    if contradict(_amount(found)[1], _amount(wanted)[1]):
        return False
    values = plain_value(found), plain_value(wanted)
    if all(map(_PLAIN_NUMBER.fullmatch, values)):
        return _same_number(*map(Decimal, values))
    if any(map(_PERCENT.search, values)) and same_answer(*(_PERCENT.sub("", value) for value in values)):
        return True
    return _same_formula(*values) or (values != (found, wanted) and _same_formula(found, wanted))


def clock_time(text: str) -> tuple[int, int, str | None] | None:
    """Return the hour, the minute, and `a` or `p` if the text says which half of the day."""
    found = _CLOCK.fullmatch(_words(text))
    return found and (int(found[1]), int(found[2]), found[3] and found[3].lower())


def find_answer(reply: str) -> tuple[list[Any], str | None]:
    """Return the answer that math-verify finds in prose: parsed for `equals_parsed`, and as text."""
    from math_verify import parse  # It loads SymPy, which takes a second.

    reply = plain_numbers(reply)
    for pattern, spelling in _PROSE_SPELLINGS:
        reply = re.sub(pattern, spelling, reply)
    parsed = parse(reply, parsing_timeout=_timeout())
    return parsed, next((text for text in parsed if isinstance(text, str)), None)


def equals_parsed(found: list[Any], wanted: str) -> bool:
    wanted = _trim(wanted)
    spellings = {wanted, plain_value(wanted), _PERCENT.sub("", wanted)}
    return any(_verify(found, _parse(text)) for text in spellings if not _DOTS.search(text))


def plain_value(text: str) -> str:
    """Return an amount without its unit and currency sign."""
    text = _trim(text)
    value = _amount(text)[0]
    if re.fullmatch(r"-?[1-9]\d{0,2}(?:(?:,\d{3})+|(?:'\d{3})+|(?:,\d\d)+,\d{3})(?:\.\d+)?", value):
        value = re.sub("[,']", "", value)
    if value.lower() in _NUMBER_WORDS:
        value = str(_NUMBER_WORDS.index(value.lower()))
    return value if value != _words(text) or _PLAIN_NUMBER.fullmatch(value) else text


def _amount(text: str) -> tuple[str, str]:
    return split_unit(_LABEL.sub("", _words(text)))


def _words(text: str) -> str:
    return plain_numbers(" ".join(re.sub(r"\\[,;: ]|~", " ", without_text_commands(text)).split()))


def _trim(text: str) -> str:
    """Strip a formula's delimiters, a sentence's full stop, and the dots that end `0.333...`."""
    text = re.sub(r"(?:^(?:US|[ACR])(?=\$ ?\d))?(?<!\\)\$|^\\[(\[]|\\[)\]]\.?$|^\*\*|\*\*$", "", " ".join(text.split()))
    text = re.sub(r"(\.\d+) ?(?:\\[lc]?dots|\.\.\.|…)$", r"\1", text)
    return plain_numbers(re.sub(r"(?<![.\\])(?<!\\right)[.,。]$", "", text).strip())


def _same_number(found: Decimal, wanted: Decimal) -> bool:
    """Compare to six decimals, as math-verify does, and to five digits, which tells 0.0000672 from 0.0000673."""
    return abs(found - wanted) <= min(Decimal("5e-7"), abs(wanted) * Decimal("1e-5"))


def _same_formula(found: str, wanted: str) -> bool:
    if found == wanted:
        return True
    if _DOTS.search(found) or _DOTS.search(wanted):  # math-verify drops the dots, or all before them.
        pieces = _DOTS.split(found), _DOTS.split(wanted)
        return len(pieces[0]) == len(pieces[1]) and all(map(_same_formula, *pieces))
    if _WORD.fullmatch(found) and _WORD.fullmatch(wanted):  # As products of letters, anagrams would be equal.
        return found.lower() == wanted.lower()
    first, second = _QUALIFIER.search(found.lower()), _QUALIFIER.search(wanted.lower())
    if first and second and first.groups() != second.groups():
        return False
    return _verify(_parse(found), _parse(wanted))


@functools.lru_cache(maxsize=1024)
def _parse(formula: str) -> list[Any]:
    """Parse the whole formula, falling back to its text. By default math-verify would extract any number from it."""
    from math_verify import LatexExtractionConfig, parse

    for pattern, latex in _LATEX_SPELLINGS:
        formula = re.sub(pattern, latex, formula)
    formula = _REPEATING.sub(_as_fraction, formula)
    boxed = f"$\\boxed{{{formula}}}$"
    return parse(boxed, [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=_timeout())


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, period = repeating.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _verify(found: list[Any], wanted: list[Any]) -> bool:
    """Compare with math-verify, tightening its absolute tolerances to suit the smallest number on either side."""
    from math_verify import verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    if not verify(wanted, found, timeout_seconds=_timeout()):
        return False
    try:
        zeros = timeout(_timeout())(_most_leading_zeros)([*found, *wanted])
    except TimeoutException:
        return False
    return zeros < 3 or verify(
        wanted, found, float_rounding=zeros + 4, numeric_precision=zeros + 15, timeout_seconds=_timeout()
    )


def _most_leading_zeros(parsed: list[Any]) -> int:
    import sympy

    zeros = 0
    for expression in (each for each in parsed if not isinstance(each, str)):
        for part in sympy.preorder_traversal(expression):
            try:
                size = abs(part.evalf(strict=True)) if getattr(part, "is_number", False) else None
            except (ArithmeticError, AttributeError, TypeError, ValueError):  # An unsimplified zero, or not real.
                continue
            if isinstance(size, sympy.Float) and 0 < size < 1:
                zeros = max(zeros, int(sympy.ceiling(-sympy.log(size, 10).evalf())))
    return min(zeros, _MAX_DECIMALS)


def _timeout() -> Any:
    # math-verify times out by a signal, which only the main thread may set.
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
