"""The many spellings of one answer: of a text, a number and an amount with its unit."""

import re
import unicodedata
from decimal import Decimal

_PAIRS = ("()", "**", "``", '""', "''", "“”", "$$", "__")
_GROUPED = re.compile(r"(?<![\d.])\d{1,3}(?:(?:\\[,;: ]|\{,\}|,\\! ?|[~\u00a0\u2009\u202f])\d{3})+(?!\d)")
_SPACED = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?(?: [^\W\d].*)?")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_SCIENTIFIC = re.compile(
    r"(?<![\w.^])(\d{1,50}(?:\.\d{1,50})?)"
    r"(?:[eE]([-+]?\d{1,3})|\s*(?:\\times|\\cdot|[x×*·])\s*10(?:\^|\*\*)(?:[{(]\s*([-+]?\d{1,3})\s*[})]|([-+]?\d{1,3})))"
    r"(?![\w^]|\.\d)"
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"(?<![\w.,])(\d{{1,50}}(?:\.\d{{1,50}})?) +({'|'.join(_SCALES)})\b")
_UNIT_SYMBOL = r"(?:mm|cm|km|mg|kg|ml|mL|oz|lbs?|ft|yd|mi|hrs?|min|ms|sq|cu|kW|Hz|[kMG]B|°[CF]?|[€£¥]|[\u4e00-\u9fff]+)"
# A word of one or two letters could be algebra, so only the listed ones begin a unit.
_UNIT_WORD = r"(?:[^\W\d_]{3,}|[A-Z]-[a-z]{2,}|TV|in|of|[mglLshJNW])"
_UNIT_REST = r"(?![^\W\d])(?:\^?\{?[23]\}?|[ /.'-]+[^\W\d_]+){0,6}\.?"
_AMOUNT = re.compile(
    r"(?P<value>.*?[\d}%])"
    rf"(?: *\((?P<bracketed>[%$]|(?:{_UNIT_SYMBOL}|{_UNIT_WORD}){_UNIT_REST})\)"
    rf"|(?P<unit>(?: *{_UNIT_SYMBOL}| +{_UNIT_WORD}){_UNIT_REST}))"
)
# Words that change the value, and so are no part of a unit.
_NOT_UNITS = re.compile(
    r"^ (?:and|hal(?:f|ves)|(?:third|fourth|fifth|tenth|hundredth|thousandth)s?)\b|[十百千万亿]"
    r"|\b(?:or|not|plus|minus|divided|squared|cubed|factorial|mod|sqrt|root|log|exp|sin|cos|tan|pi|theta|alpha|beta"
    rf"|[ap]\.?m|[a-e]{{3}}|[w-z]{{1,3}}|{'|'.join(_SCALES)})\b",
    re.IGNORECASE,
)


def fold(text: str) -> str:
    """The text without differences of case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())


def bare_forms(text: str) -> set[str]:
    """The folded text, and what is left as its full stop and each enclosing pair of quotes or brackets come off.

    Brackets come off only around letters or digits: elsewhere they are the answer.
    """
    text = fold(text)
    forms, has_words = {text}, any(map(str.isalnum, text))
    for _ in range(10):
        if text[-1:] in (".", "。") or (has_words and text[-1] == "!"):
            text = text[:-1]
        elif len(text) > 2 and text[0] + text[-1] in _PAIRS and (has_words or text[0] != "("):
            text = text[1:-1]
        elif has_words and text.endswith("**") and text.count("**") == 1:  # "**The answer is Paris**"
            text = text[:-2]
        forms.add(text := text.strip())
    return forms - {""}


def plain_numbers(text: str) -> str:
    """The text with `70\\,000`, `7e4`, `7 x 10^4` and `70 thousand` each written as 70000."""
    text = text.replace("−", "-")
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{unicodedata.normalize('NFKC', found[0]).replace('−', '-')}}}", text)
    text = re.sub(
        "[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]).replace("⁄", "/"), text
    ).strip()
    text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    if _SPACED.fullmatch(text):
        text = re.sub(r"(?<=\d) (?=\d)", "", text)
    text = _SCIENTIFIC.sub(lambda found: canonical(Decimal(f"{found[1]}e{found[2] or found[3] or found[4]}")), text)
    return _SCALED.sub(lambda found: canonical(Decimal(found[1]) * _SCALES[found[2]]), text)


def canonical(number: Decimal) -> str:
    text = format(number, "f") if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def without_unit(text: str) -> str:
    """`14 crates`, `350ml` and `6 (pears)` are 14, 350 and 6. `2x`, `3 or more` and `7 pm` stay as they are."""
    found = _AMOUNT.fullmatch(text) if len(text) < 200 else None
    return found["value"] if found and not _NOT_UNITS.search(found["bracketed"] or found["unit"]) else text
