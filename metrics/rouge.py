"""ROUGE from the rouge-score library, for any script."""

import functools
from collections.abc import Sequence
from typing import Any

import regex

_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_TOKEN = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}]|(?:(?![\p{Han}\p{Hiragana}\p{Katakana}])[\p{L}\p{M}\p{Nd}])+"
)


def rouge(reply: str, references: Sequence[str]) -> dict[str, float]:
    """Return the F1 of each usual kind, against the closest reference."""
    found = _scorer().score_multi(list(references), reply)
    return {kind: float(found[kind].fmeasure) for kind in _KINDS}


@functools.cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # It loads NLTK, which takes a second.
    from rouge_score.tokenizers import DefaultTokenizer

    class AnyScript(DefaultTokenizer):
        """The library's tokenizer drops all but ASCII letters and digits, so it gets only the ASCII words."""

        def tokenize(self, text: str) -> list[str]:
            stemmed = super().tokenize
            words = _TOKEN.findall(text.lower())
            return [token for word in words for token in (stemmed(word) if word.isascii() else [word])]

    return RougeScorer(list(_KINDS), tokenizer=AnyScript(use_stemmer=True))
