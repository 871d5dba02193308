"""Which option of a multiple-choice question a reply names."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from .extraction import final_box, tagged_answer, without_text_commands
from .math_equality import same_answer
from .spelling import bare_forms, plain_characters

_STATED = re.compile(
    r"(?:(?<!incorrect )(?<!wrong )answer|(?<!in)(?:correct|right|best) (?:option|choice))"
    r"(?: is\b:?| would be\b|[*\"]*:)(?: (?:clearly|therefore|probably|(?:most )?likely)\b)?"
    r"|\bI(?: would|'d)? (?:choose|pick)\b|答案[是为]?:?|故选:?",
    re.IGNORECASE,
)
_PRAISED = re.compile(r"(?<!\w)\(?([A-Z])[)*]* is (?:the )?(?:correct|right|best)\b")
_REJECTION = re.compile(r"[)*]* is(?:n't| not\b| wrong| incorrect)")
_LEADING = re.compile(
    r"(?:[\s*_`\"'$(\[]|\\[(\[])*(?:(?i:option|choice|letter)[\s*(]+)?([A-Za-z])(?![^\W_]|[+#'’-])(.*)", re.DOTALL
)
_ANOTHER = re.compile(r"[\s*)]*(?:,|/|&|or\b|and\b)[\s*(]*[A-H](?!\w)(?! (?:is|are)\b)")
_LISTED = re.compile(r"^[ \t*(]*(?:Option )?([A-Z])[.):]", re.MULTILINE)
_MENTIONED = re.compile(r"(?:\(|\*\*|(?<!\w)(?:[Oo]ption|[Cc]hoice|is|be) )([A-Z])(?=[.)*:]|$)", re.MULTILINE)
# In any language, a reply may end in its letter. That of `25 °C`, `B or C` and `not C` is no choice.
_CLOSING = re.compile(r"(?<![A-Za-z\d°])(?<![\d°] )(?<![A-Z], )(?<!\bor )(?<!\band )(?<!\bnot )([A-Z])[\s.。)*]*\Z")


def chosen_letter(reply: str, options: Sequence[str] = ()) -> str | None:
    """The one option that a reply names, by its letter or its text. None if it names none, or several."""
    letters = ascii_uppercase[: len(options) or 10]
    reply = plain_characters(reply)
    stated = [reply[found.end() :] for found in _STATED.finditer(reply)]
    for part in filter(None, (final_box(reply), tagged_answer(reply), *reversed(stated[-20:]))):
        if named := _named(without_text_commands(part), options, letters):
            return _only(named)
    reply = without_text_commands(reply).strip()
    listed, last_line = _LISTED.findall(reply), reply.rpartition("\n")[2]
    goes_through_options = len(set(listed)) > 1 and listed[0] == "A"
    candidates = (
        set() if goes_through_options else _named(reply, options, letters),
        set(_PRAISED.findall(reply)),
        {form.upper() for form in bare_forms(last_line) if len(form) == 1},
        set(_MENTIONED.findall(last_line if goes_through_options else reply)),
        set(_CLOSING.findall(last_line[-100:])),
    )
    return next((_only(named & set(letters)) for named in candidates if named & set(letters)), None)


def _named(text: str, options: Sequence[str], letters: str) -> set[str]:
    """What the text begins with: an option in full, such as `B cells`, else a letter, else an option's value."""
    line = text.strip().partition("\n")[0]
    by_letter = {letter: plain_characters(option) for letter, option in zip(letters, options, strict=False)}
    forms = bare_forms(line) | bare_forms(re.split(r",? (?:because|since)\b", line)[0])
    spelled = {
        letter
        for letter, option in by_letter.items()
        if forms & (bare_forms(without_text_commands(option)) | bare_forms(f"{letter} {option}"))
    }
    if spelled and not forms & set(letters.lower()):
        return spelled
    if leading := _leading_letters(text, letters):
        return leading
    if len(line) > 60 or not re.search(r"\d", line):
        return set()
    return {letter for letter, option in by_letter.items() if re.search(r"\d", option) and same_answer(line, option)}


def _leading_letters(text: str, letters: str) -> set[str]:
    found = _LEADING.match(text)
    if not found or found[1].upper() not in letters or _REJECTION.match(found[2]):
        return set()
    letter, rest = found.groups()
    if _ANOTHER.match(rest):
        return set(letters)
    may_be_word = letter in "AI" or letter.islower()
    is_word = re.match(r" +(?!(?:because|since|as|is)\b)\w|\.\w" if may_be_word else r"\.\w\.", rest)
    return set() if is_word else {letter.upper()}


def _only(letters: set[str]) -> str | None:
    return next(iter(letters)) if len(letters) == 1 else None
