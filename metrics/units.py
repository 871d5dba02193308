"""Amounts with a unit or a currency sign, and whether two amounts' units contradict each other."""

import regex

from .spelling import SCALES

# Lower-case letters and A to F alone could be algebra or a digit, so few of them count as a unit.
_SI = r"(?:[nμµmckMG](?:m|g|s|l|L|J|W|V|A|N|B|Pa|Hz|Ω|mol|Wh)|[kMG]?eV|Pa|Hz|Wh|dB|Ω)"
_SYMBOL = rf"(?:{_SI}|oz|lbs?|ft|yd|mi|hrs?|min|sq|cu|°[CF]?|\p{{Sc}}|[\p{{Han}}\p{{Hangul}}\p{{Hiragana}}]+)"
_WORD = r"(?:\p{L}[\p{L}\p{M}]{2,}|[A-Z]-[a-z]{2,}|TV|in|of|[mglLshJKNVW])"
_REST = r"(?!\p{L})(?:\^?\{?[23]\}?|[ /.'-]+[\p{L}\p{M}]+){0,6}\.?"
_AMOUNT = regex.compile(
    r"(?P<value>.*?[\d}%])"
    rf"(?: *\((?P<unit>%|(?:{_SYMBOL}|{_WORD}){_REST})\)|(?P<unit>(?: *{_SYMBOL}| +{_WORD}){_REST}))"
)
_CURRENCY = regex.compile(r"^(-?)(?:[A-Z]{0,2}\\?\p{Sc}|USD|EUR|GBP|CHF|INR|RMB|Rs\.?) ?")
_LATEX_SYMBOLS = {r"\^\{?\\circ\}? ?": "°", r"\\Omega": "Ω", r"\\mu ?": "μ", r"\\pounds": "£", r"\\euro": "€"}
# Words that change the value, and so are no part of a unit.
_NOT_UNITS = regex.compile(
    r"^ (?:and|hal(?:f|ves)|(?:third|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th)s?)\b|[十百千万亿만억]"
    r"|\b(?:or|not|plus|minus|divided|squared|cubed|factorial|mod|sqrt|root|log|exp|sin|cos|tan|pi|theta|alpha|beta"
    rf"|[ap]\.?m|[a-e]{{3}}|[w-z]{{1,3}}|{'|'.join(SCALES)})\b"
    r"|^ (?:January|February|March|April|May|June|July|August|September|October|November|December)\b",
    regex.IGNORECASE,
)
# Measures and directions, each with its spellings. Other words only tell what is counted.
_MEASURES = [
    regex.compile(rf"(?<!\p{{L}})(?:{spellings})s?(?!\p{{L}})", regex.IGNORECASE)
    for spellings in (
        *("ms|millisecond", "s|sec|second", "min|minute", "h|hr|hour", "day", "week", "month", "yr|year"),
        *("mm|millimet(?:er|re)", "cm|centimet(?:er|re)", "m(?!s)|met(?:er|re)", "km|kilomet(?:er|re)"),
        *("inch|inche", "ft|foot|feet", "yd|yard", "mi|mile", "mg|milligram", "g|gram", "kg|kilogram", "oz|ounce"),
        *("lb|pound", "ml|millilit(?:er|re)", "l|lit(?:er|re)", "dollar", "cent|¢", "°C|Celsius", "°F|Fahrenheit"),
        *("north", "south", "east", "west", "increase|gain|profit|more", "decrease|loss|less|fewer"),
    )
]


def split_unit(text: str) -> tuple[str, str]:
    """Split `14 crates`, `€14` or `14 (pears)` into value and unit. `2x`, `3 or more` and `7 pm` have no unit."""
    for latex, symbol in _LATEX_SYMBOLS.items():
        text = regex.sub(latex, symbol, text)
    text = _CURRENCY.sub(r"\1", text)
    found = _AMOUNT.fullmatch(text) if len(text) < 200 else None
    return (found["value"], found["unit"]) if found and not _NOT_UNITS.search(found["unit"]) else (text, "")


def contradict(first: str, second: str) -> bool:
    """Return whether each unit has a measure that the other lacks, like `km` and `metres`. `km` fits `km a day`."""
    one, other = ({each for each in _MEASURES if each.search(unit)} for unit in (first, second))
    return bool(one - other and other - one)
