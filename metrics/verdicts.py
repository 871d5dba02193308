"""Scoring a reply with a built-in scorer, including multiple choice and answers that are lists."""

import re
from collections.abc import Sequence

from .chosen_option import chosen_letters
from .extraction import final_box, joined_boxes, stated_answer, tagged_answer, without_text_commands
from .item import Item
from .scorers import SCORERS, Score, Scorer, score_choice, score_math
from .spelling import fold

_BULLET = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])[ \t]+(.+)$", re.MULTILINE)
_LEAD_IN = re.compile(r"^.*(?:\b(?:are|is|gives?|get)\b:?|:)\s")
_ENCLOSED = re.compile(r"(?:\\left)?\\?[\[({](.*?)(?:\\right)?\\?[\])}]", re.DOTALL)
_BRACKET_OR_SEPARATOR = re.compile(r"[(\[{]|[)\]}]|(?P<separator>[,;，、\n&]|\band\b)")
_LATEX_SPACE = re.compile(r"\\[,;: ]|\\q?quad\b")


def score_reply(scorer: str, reply: str, item: Item) -> Score:
    if item.options and scorer in ("auto", "choice"):
        if item.needs == "any":
            return score_choice(reply, item.references, item.options)
        letters = chosen_letters(reply, item.options, several=True)
        arrange = list if item.needs == "ordered" else sorted
        is_right = arrange(letters) == arrange(dict.fromkeys(item.references))
        return Score(float(is_right), ", ".join(arrange(letters)) or None)
    compare = score_math if scorer == "auto" and item.zero_padded else SCORERS[scorer]
    if item.needs == "any":
        # `exact` compares texts, and a reference's number has been respelled.
        as_typed = [item.typed_answer] if scorer == "exact" and item.typed_answer else []
        return compare(reply, [*item.references, *as_typed])
    return _score_list(reply, item.references, compare, item.needs == "ordered")


def _score_list(reply: str, references: Sequence[str], compare: Scorer, is_ordered: bool) -> Score:
    """Score 1 if the reply lists every reference and nothing else. `compare` scores each entry."""
    wanted = [entry for text in references for entry in _split(text)]  # So `Trinidad and Tobago` is two on both sides.
    readings = _listed_entries(reply)
    for entries in readings:
        if len(entries) == len(wanted) and _pair_up(entries, wanted, compare, is_ordered):
            return Score(1.0, _shown(references, is_ordered))
    return Score(0.0, _shown(readings[0], is_ordered) if readings[0] else None)


def _pair_up(entries: Sequence[str], wanted: Sequence[str], compare: Scorer, is_ordered: bool) -> bool:
    def agree(entry: str, reference: str) -> bool:
        return (not re.search(r"\bor\b", entry) and compare(entry, [reference]).correct) or entry == reference

    if is_ordered:
        return all(map(agree, entries, wanted))
    left = sorted(wanted, key=fold)
    for entry in sorted(entries, key=fold):
        partner = next((reference for reference in left if agree(entry, reference)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True


def _shown(entries: Sequence[str], is_ordered: bool) -> str:
    """Return the entries as one text. The quotes keep a vote from taking two orders for one set."""
    return '"{}"'.format(", ".join(entries)) if is_ordered else ", ".join(sorted(entries, key=fold))


def _listed_entries(reply: str) -> list[list[str]]:
    """Return the ways to read the reply's final answer as a list, the likeliest first."""
    if marked := final_box(joined_boxes(reply)) or tagged_answer(reply):
        texts = [marked]
    else:
        answer = (stated_answer(reply) or reply).strip()
        line = answer.partition("\n")[0] if stated_answer(reply) else answer.rpartition("\n")[2]
        bullets = "\n".join(_BULLET.findall(answer))
        texts = [bullets] if "\n" in bullets and _BULLET.match(line) else []
        texts = texts or [_LEAD_IN.sub("", line), line.partition(". ")[0], answer]
    readings = []
    for text in texts:
        text = _LATEX_SPACE.sub(" ", without_text_commands(text)).strip(" \n.$*`")
        entries = _split(text)
        if len(entries) == 1 and (inner := _ENCLOSED.fullmatch(text)):
            readings.append(_split(inner[1]))
        readings.append(text.split() if re.fullmatch(r"[-\d. ]+", text) else entries)
    return readings


def _split(text: str) -> list[str]:
    """Split a list at its separators outside brackets. Beside `, ` a bare comma in a number marks thousands."""
    if ", " in text or " and " in text:
        text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    entries, start, depth = [], 0, 0
    for token in _BRACKET_OR_SEPARATOR.finditer(text):
        if not token["separator"]:
            depth = depth + 1 if token[0] in "([{" else max(depth - 1, 0)
        elif not depth:
            entries.append(text[start : token.start()])
            start = token.end()
    stripped = (entry.strip(" \t'\"$*`") for entry in (*entries, text[start:]))
    return list(filter(None, stripped))
