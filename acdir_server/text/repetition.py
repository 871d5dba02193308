"""Cutting a summary where it starts to repeat itself."""

import re
import unicodedata

_NOISE = re.compile(r"(?:\{? ?(?:vocalsound|laugh|noise|silence) ?\}? ?){3,}", re.IGNORECASE)
_LABEL_LENGTH = 41  # A capital, and up to 40 letters or spaces.
_LONGEST_LOOP = 12
_LONG_SENTENCE = 6
_SAME_SENTENCE_SHARE = 0.85


def truncate_repetition(text: str, max_sentences: int = 6) -> str:
    """Return `text` on one line, up to its first loop, and with at most `max_sentences` sentences."""
    text = " ".join(text.split())
    text = re.sub(r" (?=[,.;:!?])|(?<=[(\[{]) ", "", text)
    words = _cut_loop(_cut_noise(text).split())
    words = _cut_sentences(" ".join(words), max_sentences).split()
    for width, occurrences in ((4, 3), (6, 3), (8, 2)):
        words = _cut_phrase(words, width, occurrences)
    return " ".join(words)


def _key(text: str) -> str:
    # Marks count as letters: Hindi and Thai write their vowels with them.
    kept = (character if unicodedata.category(character)[0] in "LMN" else " " for character in text.lower())
    return " ".join("".join(kept).split())


def _cut_noise(text: str) -> str:
    """Cut at a run of transcript noises, and drop the label of the speaker who was making them."""
    noise = _NOISE.search(text)
    if noise is None:
        return text
    text = text[: noise.start()].rstrip()
    if text.endswith(":"):
        name = text[:-1]
        for start in range(max(len(name) - _LABEL_LENGTH, 0), len(name)):
            starts_word = not re.match(r"\w", name[start - 1 : start])
            if starts_word and name[start].isupper() and name[start:].replace(" ", "").isalpha():
                return name[:start]
    return text


def _cut_loop(words: list[str]) -> list[str]:
    """Find the shortest run of words that repeats back to back, and cut before its second copy."""
    keyed = [(place, key) for place, key in enumerate(map(_key, words)) if key]
    keys = [key for _, key in keyed]
    for width in range(1, _LONGEST_LOOP + 1):
        copies = 3 if width <= 6 else 2
        for start in range(len(keys) - width * copies + 1):
            if keys[start : start + width] * copies == keys[start : start + width * copies]:
                return words[: keyed[start + width][0]]
    return words


def _cut_sentences(text: str, max_sentences: int) -> str:
    kept: list[str] = []
    seen: set[str] = set()
    previous: set[str] = set()  # The words of the last long sentence.
    for sentence in re.split(r"(?<=[.!?]) ", text)[:max_sentences]:
        key = _key(sentence)
        if len(key.split()) >= _LONG_SENTENCE:
            words = set(key.split())
            share = len(words & previous) / min(len(words), len(previous)) if previous else 0
            if key in seen or share >= _SAME_SENTENCE_SHARE:
                break
            seen.add(key)
            previous = words
        kept.append(sentence)
    return " ".join(kept)


def _cut_phrase(words: list[str], width: int, occurrences: int) -> list[str]:
    """Cut where a phrase of `width` words has occurred `occurrences` times."""
    keys = [_key(word).split() for word in words]
    starts: dict[tuple[str, ...], list[int]] = {}
    for start in range(len(words) - width + 1):
        phrase = tuple(part for key in keys[start : start + width] for part in key)
        if len(phrase) >= width:
            found = starts.setdefault(phrase, [])
            found.append(start)
            if len(found) >= occurrences and start >= found[0] + width:
                return words[:start]
    return words
