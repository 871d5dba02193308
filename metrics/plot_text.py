"""Users' names in a plot, in whatever script they are written."""

from collections.abc import Iterable

from anyascii import anyascii
from matplotlib import font_manager, rcParams

from .printable import printable


class Lettering:
    """The installed fonts that can draw some texts. A character that no font has is spelt in Latin letters."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.families: list[str] = list(rcParams["font.family"])
        self._missing = _missing_from(None, set(printable("".join(texts))))
        # Matplotlib's Last Resort font has every character, as a box.
        regular = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
        installed = {font.name for font in regular if not font.name.startswith("Last Resort")}
        for family in sorted(installed):
            if self._missing and (still_missing := _missing_from(family, self._missing)) != self._missing:
                self.families.append(family)
                self._missing = still_missing

    def literal(self, text: str) -> str:
        """Return the text for Matplotlib, with dollar signs escaped and unavailable characters transliterated."""
        spelt = "".join(anyascii(each) if each in self._missing else each for each in printable(text))
        return spelt.replace("$", r"\$")


def _missing_from(family: str | None, characters: set[str]) -> set[str]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=family and [family])))
    return {each for each in characters if not font.get_char_index(ord(each))}
