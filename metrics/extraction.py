"""Finding the final answer in a reply or a worked solution."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from .spelling import bare_forms

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*(?:(?P<box>\{)|(?P<bare>\w[\w.]*)(?=\$))|\\.|[{}]")
# Diffusion models damage the command too: `\.boxed{`, `boxed{`, `\box{`, `\boxed(`, `\boxed 5`.
_BOX_START = re.compile(r"(?:\\\W?|(?<![a-z]))(?:boxed|fbox)[ \t]*[{(]|\\box[a-z]*[ \t]*\{|\\boxed[ \t]*(?=[-\d])")
_BOX_END = re.compile(r"\n|\. |</|\\[)\]]|(?<=[^\\])\$")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# GSM8K's last line. A Markdown heading, such as "#### 1. Add them", is not one.
_MARKED = re.compile(r"####[ \t]*(-?\$?\d[\d,]*(?:\.\d+)?)\.?[ \t]*$", re.MULTILINE)
_STATED = re.compile(r"answer(?: is\b:?|\**:)(?:\s|\*\*)*(?=\S)", re.IGNORECASE)
_STATED_OPTION = re.compile(
    r"(?:answer|(?:correct|right|best) (?:option|choice))(?: is\b:?| would be\b|\**:)"
    r"|\bI(?: would|'d)? (?:choose|pick)\b",
    re.IGNORECASE,
)
_PRAISED_OPTION = re.compile(r"(?<!\w)\(?([A-Z])[)*]* is (?:the )?(?:correct|right|best)\b")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)(?:bf|rm|it)?\s*\{([^{}]*)\}")
_LEADING_LETTER = re.compile(
    r"[\s*`\"'$(\[]*(?:(?i:option|choice|letter)[\s*(]+)?([A-Za-z])(?![\w+#'’-])(.*)", re.DOTALL
)
_ANOTHER_LETTER = re.compile(r"[\s*)]*(?:,|/|&|or\b|and\b)[\s*(]*[A-H](?!\w)(?! (?:is|are)\b)")
_LISTED_LETTER = re.compile(r"^[ \t*(]*([A-Z])[.):]", re.MULTILINE)
_MENTIONED_LETTER = re.compile(r"(?:\(|\*\*|(?<!\w)(?:[Oo]ption|[Cc]hoice|is|be) )([A-Z])(?=[.)*:]|$)", re.MULTILINE)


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


def final_box(reply: str) -> str | None:
    """What the reply's last box holds, whole or damaged. An empty one, as in an echoed instruction, is skipped."""
    reply = reply.replace("\boxed", r"\boxed")  # With a backspace, which JSON makes of an unescaped `\b`.
    starts = list(_BOX_START.finditer(reply))[-20:]
    ends = [start.start() for start in starts[1:]] + [len(reply)]
    for start, end in reversed(list(zip(starts, ends, strict=False))):
        rest = reply[start.end() : end]
        content = last_boxed(r"\boxed{" + rest)
        if content is None:
            content = _BOX_END.split(rest.strip(), maxsplit=1)[0].strip().rstrip(".>")
            content = content if re.search(r"[(\[]", content) else content.rstrip(")]")
            content += "}" * (content.count("{") - content.count("}"))
        if content.strip("{} "):
            return content
    return None


def tagged_answer(reply: str) -> str | None:
    """What the last `<answer>` element holds."""
    return next((found.strip() for found in reversed(_ANSWER_TAG.findall(reply))), None) or None


def stated_answer(text: str) -> str | None:
    """All that follows the last "answer is" or "Answer:"."""
    found = list(_STATED.finditer(text))
    return text[found[-1].end() :].strip() if found else None


def without_text_commands(text: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", text)


def chosen_letter(reply: str, options: Sequence[str] = ()) -> str | None:
    """The one option that a reply names, by its letter or its text. None if it names none, or several."""
    letters = ascii_uppercase[: len(options) or 10]
    stated = [reply[found.end() :] for found in _STATED_OPTION.finditer(reply)]
    for part in filter(None, (final_box(reply), tagged_answer(reply), *reversed(stated[-20:]))):
        if named := _named_letters(without_text_commands(part), options, letters):
            return _only(named)
    reply = without_text_commands(reply).strip()
    is_list = len(set(_LISTED_LETTER.findall(reply))) > 1  # It repeats the options, or goes through them.
    last_line = reply.rpartition("\n")[2]
    candidates = (
        set() if is_list else _named_letters(reply, options, letters),
        set(_PRAISED_OPTION.findall(reply)),
        {form.upper() for form in bare_forms(last_line) if len(form) == 1},
        set(_MENTIONED_LETTER.findall(last_line if is_list else reply)),
    )
    return next((_only(named & set(letters)) for named in candidates if named & set(letters)), None)


def _named_letters(text: str, options: Sequence[str], letters: str) -> set[str]:
    """The letters with which the text begins, else those of the options that its first line spells out."""
    if (found := _LEADING_LETTER.match(text)) and found[1].upper() in letters:
        letter, rest = found.groups()
        may_be_word = letter in "AI" or letter.islower()
        if _ANOTHER_LETTER.match(rest):
            return set(letters)
        if not re.match(r" +(?!(?:because|since|as|is)\b)\w|\.\w" if may_be_word else r"\.\w\.", rest):
            return {letter.upper()}
    forms = bare_forms(text.strip().partition("\n")[0])
    return {letter for letter, option in zip(letters, options, strict=False) if forms & bare_forms(option)}


def _only(letters: set[str]) -> str | None:
    return next(iter(letters)) if len(letters) == 1 else None
