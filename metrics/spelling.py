"""Normalising the spelling of texts and numbers."""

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
SCALES = {"hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
SCALES |= {"billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(
    rf"(?<![\w.,])(\d{{1,50}}(?:,\d{{3}}){{0,9}}(?:\.\d{{1,50}})?) +({'|'.join(SCALES)})s?\b", re.IGNORECASE
)
_SIGNS = str.maketrans({"−": "-", "–": "-", "٫": ".", "٬": ",", "٪": "%", "℃": "°C", "℉": "°F"})


def fold(text: str) -> str:
    """Return the text without differences of case, spacing and Unicode form."""
    return " ".join(plain_characters(unicodedata.normalize("NFKC", text)).casefold().replace("’", "'").split())


def bare_forms(text: str) -> set[str]:
    """Return the folded text, and each form left by stripping its full stop and enclosing quotes or brackets.

    Brackets are stripped only around letters or digits. Otherwise the brackets are the answer.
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


def plain_characters(text: str) -> str:
    """Return the text with the digits of any script, dashes and full-width forms as ASCII."""
    text = re.sub("[！-～]+", lambda found: unicodedata.normalize("NFKC", found[0]), text.translate(_SIGNS))
    return re.sub(r"(?![0-9])\d", lambda found: str(int(found[0])), text)


def plain_numbers(text: str) -> str:
    """Return the text with `70\\,000`, `7e4`, `7 x 10^4` and `70 thousand` each written as 70000."""
    text = plain_characters(text)
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{unicodedata.normalize('NFKC', found[0]).replace('−', '-')}}}", text)
    text = re.sub(
        "[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]).replace("⁄", "/"), text
    ).strip()
    text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    text = re.sub(r"(?<=\d)\{,\}(?=\d)", ".", text)  # The remaining ones are decimal commas.
    if _SPACED.fullmatch(text):
        text = re.sub(r"(?<=\d) (?=\d)", "", text)
    text = _SCIENTIFIC.sub(lambda found: canonical(Decimal(f"{found[1]}e{found[2] or found[3] or found[4]}")), text)
    return _SCALED.sub(lambda found: canonical(Decimal(found[1].replace(",", "")) * SCALES[found[2].lower()]), text)


def canonical(number: Decimal) -> str:
    text = format(number, "f") if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text
