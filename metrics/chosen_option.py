"""Extracting the options that a reply to a multiple-choice question names."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from .extraction import boxes_from_last, joined_boxes, tagged_answer, without_text_commands
from .math_equality import same_answer
from .spelling import bare_forms, plain_characters

_STATED = re.compile(
    r"(?:(?<!incorrect )(?<!wrong )answer|(?<!in)(?:correct|right|best) (?:option|choice))"
    r"(?: is\b:?| would be\b|[*\"]*:)(?: (?:clearly|therefore|probably|(?:most )?likely)\b)?"
    r"|(?:(?<!incorrect )(?<!wrong )(?<!other )answers|(?<!in)(?:correct|right|best) (?:options|choices))"
    r"(?: are\b:?|[*\"]*:)"
    r"|\bI(?: would|'d)? (?:choose|pick)\b|答案[是为]?:?|故选:?",
    re.IGNORECASE,
)
_CALLED_CORRECT = re.compile(r"(?<!\w)\(?([A-Z])[)*]* (?:is|are) (?:the |both |all |also )?(?:correct|right|best)\b")
_REJECTION = re.compile(r"[)*]* (?:is|are)(?:n't| not\b| (?:both |all )?(?:wrong|incorrect))")
_VERB_FOLLOWS = re.compile(
    r"[)*]* (?!because|since|as\b|depending)(?!(?:is|are) (?:the |also |all )?(?:correct|right|best|answer))[a-z]"
)
_LETTER = r"([A-Za-z])(?![^\W_]|[+#'’-])"
_LEADING = re.compile(
    rf"(?:[\s*_`\"'$(\[{{]|\\[(\[{{])*(?:(?i:both|either) [*(]*)?(?:(?i:options?|choices?|letters?)[\s*(]+)?{_LETTER}"
)
# A letter is a variable if an operator, an index or an argument follows it.
_FORMULA = re.compile(
    r"\s*(?::?=(?!>)|]\s*[=^]|<(?![/|a-z]\w)|[\^>≈∝×·]|/\s*\d|(?:[+*]\s*\w|- [A-Za-z])\s*(?:$|[-+*/=^)]))"
    r"|_[\w{]|\(\w+\)|\s*\\(?!q?quad|text|math|[Rr]ight|implies|[lc]?dots|checkmark)[a-zA-Z]"
)
_ONLY_LETTERS = re.compile(r"(?:[A-Za-z]\b|\b(?:and|or|[Oo]ption)\b|[\s,;&.*$()\[\]{}\\])*")
_FILLER = r"(?:maybe|perhaps|possibly|probably|also|else|even|rather|it could be|options?|choices?)"
_NEXT = re.compile(
    rf"(?P<gap>(?:[ \t,;/&、和或*_`\"'$()\[\]]|\b(?i:and|or|then|as well as|{_FILLER})\b){{1,30}}){_LETTER}"
)
_HEDGE = re.compile(r"(?i:\b(?:or|maybe|perhaps|possibly)\b)|或")
_WORD_FOLLOWS = re.compile(r" +(?!(?:because|since|as|is|are|and|or|depending)\b|[B-Z]\b)\w|\.\w")
_LISTED = re.compile(r"^[ \t*(-]*(?:Option )?([A-Z])(?:[.):]|$)(.*)", re.MULTILINE)
_MENTIONED = re.compile(r"(?:\(|\*\*|(?<!\w)(?:[Oo]ption|[Cc]hoice|is|be) )([A-Z])(?=[.)*:]|$)", re.MULTILINE)
# In any language, a reply may end in its letter. The letters in `25 °C` and `not C` are not choices.
_CLOSING = re.compile(r"(?<![A-Za-z\d°])(?<![\d°] )(?<!\bnot )([A-Z])[\s.。)*]*\Z")
_ENDS_A_LIST = re.compile(r"(?:[A-Z],|\bor|\band) [A-Z]\W*\Z")
_CAPITAL = re.compile(r"(?<![A-Za-z\d°])[A-Z](?![A-Za-z\d])")
_QUOTED_ANSWER = re.compile(r"['‘](answer:[^'’\n]*)['’]", re.IGNORECASE)  # GPQA's prompt shows the line in quotes.
_OR = "or"  # A marker in a list of letters, which means that the reply hedges between them.
_LONGEST_RUN = 2000  # Characters.


def chosen_letter(reply: str, options: Sequence[str] = ()) -> str | None:
    """Return the one option that a reply names, by its letter or its text. None if it names none, or several."""
    letters = chosen_letters(reply, options)
    return letters[0] if len(letters) == 1 else None


def chosen_letters(reply: str, options: Sequence[str] = (), several: bool = False) -> list[str]:
    """Return the options that a reply names, in its order. A reply that hedges, as `B or C` does, names none.

    Where `several` may be right, `AC` and a line for each option are lists too.
    """
    named = _Reader(options, several).read(joined_boxes(plain_characters(_QUOTED_ANSWER.sub(r"\1", reply))))
    return [] if _OR in named else list(dict.fromkeys(named))


class _Reader:
    def __init__(self, options: Sequence[str], several: bool) -> None:
        self._letters, self._several = ascii_uppercase[: len(options) or 10], several
        self._texts = {letter: plain_characters(text) for letter, text in zip(self._letters, options, strict=False)}

    def read(self, reply: str) -> list[str]:
        for part in self._marked_parts(reply):
            if named := self._named(_plain(part)):
                return named
        reply = _plain(reply).strip()
        listed, last_line = [letter for letter, _ in _LISTED.findall(reply)], reply.rpartition("\n")[2]
        goes_through_options = len(set(listed)) > 1 and listed[0] == "A"
        praised, closing = self._found(_CALLED_CORRECT, reply), self._found(_CLOSING, last_line[-100:])
        candidates = (
            self._line_for_each(reply) or (praised if self._several else []),
            [] if goes_through_options else self._named(reply),
            praised,
            [form.upper() for form in bare_forms(last_line) if len(form) == 1 and form.upper() in self._letters],
            self._found(_MENTIONED, last_line if goes_through_options else reply),
            closing if len(closing) > 1 or not _ENDS_A_LIST.search(last_line[-100:]) else [],
        )
        return next(filter(None, candidates), [])

    def _marked_parts(self, reply: str) -> Iterator[str]:
        """Yield the parts of the reply that may hold the answer, highest priority first."""
        last, *earlier = list(boxes_from_last(reply)) or [""]
        statements = list(_STATED.finditer(reply))[-20:][::-1]
        if last and not self._is_choice(_plain(last)):
            # The box holds a formula or a value, which may be a step, so a letter stated after the box wins.
            later = (reply[found.end() :] for found in statements if found.start() > reply.rfind(last))
            yield from (text for text in later if self._leading_letters(_plain(text)))
        yield from filter(None, (last, tagged_answer(reply)))
        yield from (reply[found.end() :] for found in statements)
        yield from (box for box in earlier if bare_forms(_plain(box)) & set(self._letters.lower()))

    def _is_choice(self, box: str) -> bool:
        """Return whether a box holds only options' letters, or a letter with its option's text."""
        found = _LEADING.match(box)
        if not (found and self._leading_letters(box)):
            return False
        return bool(_ONLY_LETTERS.fullmatch(box)) or self._after_option(box, found.start(1)) > found.end()

    def _named(self, text: str) -> list[str]:
        """Return what the text begins with: options in full, such as `B cells`, else letters, else a value."""
        line = text.strip().partition("\n")[0]
        claim = re.split(r",? (?:because|since)\b", line)[0]
        if spelled := self._spelled(bare_forms(line) | bare_forms(claim)):
            return spelled if len(spelled) == 1 else [*spelled, _OR]
        named = self._line_for_each(text) or self._leading_letters(text)
        if named := named or self._letter_with_value(line) or self._listed_in_full(claim):
            return named
        valued = [letter for letter, option in self._texts.items() if _same_value(line, option)]
        return valued if len(valued) < 2 else [*valued, _OR]

    def _spelled(self, forms: set[str]) -> list[str]:
        if forms & set(self._letters.lower()):
            return []
        return [
            letter
            for letter, option in self._texts.items()
            if forms & (bare_forms(_plain(option)) | bare_forms(f"{letter} {option}"))
        ]

    def _listed_in_full(self, line: str) -> list[str]:
        """Return the options of `iron and zinc`, or of `AC`."""
        if not self._several:
            return []
        run = line.strip(" .*`$\"'()[]").replace("+", "")
        if run and set(run) <= set(self._letters):
            return list(run)
        parts = [part for part in re.split(r"[,;&]|\band\b", line.rpartition(" are ")[2]) if part.strip()]
        spelled = [self._spelled(bare_forms(part)) for part in parts[:27]]
        return [each[0] for each in spelled] if all(len(each) == 1 for each in spelled) else []

    def _line_for_each(self, text: str) -> list[str]:
        """Return the options of the lines `A. iron` and `C. zinc`. Lines that comment on an option are no such list."""
        if not self._several:
            return []
        listed = [(letter, rest.strip(" *)")) for letter, rest in _LISTED.findall(text)]
        are_bare = all(not rest or letter in self._spelled(bare_forms(rest)) for letter, rest in listed[:27])
        return [letter for letter, _ in listed] if are_bare and 1 < len(listed) < len(self._letters) else []

    def _leading_letters(self, text: str) -> list[str]:
        found = _LEADING.match(text)
        if not found or found[1].upper() not in self._letters or _REJECTION.match(text, found.end()):
            return []
        run = list(self._run(text, found.start(1)).values())
        return [] if len(run) == 1 and self._is_word(text, found.start(1)) else run

    def _letter_with_value(self, line: str) -> list[str]:
        """Return the letter of `B = 12` if that option is 12."""
        if not (found := _LEADING.match(line)) or found[1] not in self._texts:
            return []
        value, option = line[found.end() :].strip(" =-"), self._texts[found[1]]
        is_same = bare_forms(value) & bare_forms(option) or _same_value(value, option)
        return [found[1]] if is_same else []

    def _run(self, text: str, start: int) -> dict[int, str]:
        """Return the letters of a list such as `A (iron), B or C` by their positions. -1 holds `_OR` in a hedge."""
        run, gaps, position = {start: text[start].upper()}, [], self._after_option(text, start)
        while position < start + _LONGEST_RUN and (found := _NEXT.match(text, position)):
            letter, at = found[2], found.start(2)
            is_option = letter.upper() in f"{self._letters}ABCDEFGH" and letter.islower() == text[start].islower()
            if not is_option or self._is_word(text, at):
                break
            run[at], position = letter.upper(), self._after_option(text, at)
            opens_remark = re.fullmatch(r"[^a-z]*\(", found["gap"]) and not text.startswith(")", at + 1)
            gaps.append(";" if opens_remark else found["gap"])
        kept = _count_chosen(list(run.values()), gaps, text[position : position + 40])
        run, gaps = dict(list(run.items())[:kept]), gaps[: max(kept - 1, 0)]
        return run | ({-1: _OR} if any(map(_HEDGE.search, gaps)) else {})

    def _after_option(self, text: str, at: int) -> int:
        """Return the position after the letter at `at`, and after its option's text if that follows."""
        option = self._texts.get(text[at].upper(), "").rstrip(".").lower()
        gap = text[at + 1 : at + 9]
        start = at + 1 + len(gap) - len(gap.lstrip(" .:)(*-"))
        return start + len(option) if option and text[start : start + len(option)].lower() == option else at + 1

    def _is_word(self, text: str, at: int) -> bool:
        """Return whether the letter is a variable, the article, the pronoun or part of an abbreviation."""
        if _FORMULA.match(text, at + 1):
            return True
        if self._after_option(text, at) > at + 1 and _NEXT.match(text, self._after_option(text, at)):
            return False
        if text[at] in "AI" or text[at].islower():
            return bool(_WORD_FOLLOWS.match(text, at + 1))
        return bool(re.match(r"\.\w\.", text[at + 1 : at + 4]))

    def _found(self, pattern: re.Pattern[str], text: str) -> list[str]:
        """Return the letters that the pattern finds, each with the others of a list that it stands in."""
        found = [each for each in pattern.finditer(text) if each[1] in self._letters]
        runs: dict[int, tuple[str, ...]] = {}
        for capital in _CAPITAL.finditer(text) if found else ():
            if capital.start() not in runs and capital[0] in self._letters:
                run = self._run(text, capital.start())
                runs |= dict.fromkeys(run, tuple(run.values()))
        return [letter for each in found for letter in runs.get(each.start(1), ())]


def _count_chosen(letters: list[str], gaps: list[str], rest: str) -> int:
    """Return how many letters of a list are chosen. In `C, B is wrong`, those after the comma begin a new clause."""
    is_rejected = _REJECTION.match(rest)
    if not (is_rejected or _VERB_FOLLOWS.match(rest)):
        return len(letters)
    subjects = 1 if rest.lstrip(")*").startswith(" is") else 2  # The fewest letters of the new clause.
    inner = list(enumerate(gaps[: len(letters) - subjects], 1))
    commas = [count for count, gap in inner if re.search("[,;]", gap)]
    clauses = [count for count, gap in inner if re.search(";|, and", gap)]
    if subjects == 1 and gaps and re.search(r"[,;]|\band\b", gaps[-1]) and not _HEDGE.search(gaps[-1]):
        return len(gaps)
    if clauses or (commas and letters != sorted(letters)):
        return (clauses or commas)[0]
    return 0 if is_rejected else len(letters)


def _same_value(text: str, option: str) -> bool:
    return len(text) <= 60 and all(re.search(r"\d", each) for each in (text, option)) and same_answer(text, option)


def _plain(text: str) -> str:
    return re.sub(r"\\[,;: ]", " ", without_text_commands(text))
