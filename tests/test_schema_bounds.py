"""The grammar of a range of numbers admits no number that the final validation would refuse."""

import itertools
import json

from llguidance import LLMatcher, LLTokenizer

from acdir_server.text.grammar.json_schema import adapt_schema
from acdir_server.text.grammar.validation import violation

BOUNDS = (-1.5, -1, -0.5, 0, 0.01, 0.5, 1, 1.5)
TEXTS = {f"{number / 4:.{decimals}f}".encode() for number in range(-8, 9) for decimals in (0, 1, 2)}


def test_a_range_admits_its_middle_and_no_excluded_bound():
    tokenizer = LLTokenizer("byte", slices=[])
    keywords = itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    for names, bounds in itertools.product(keywords, itertools.combinations(BOUNDS, 2)):
        schema = {"type": "number", **dict(zip(names, bounds, strict=True))}
        start = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(json.dumps(adapt_schema(schema))))
        middle, admitted = str(round(sum(bounds) / 2, 3) + 0.0).encode(), []
        for text in (*TEXTS, middle):
            matcher = start.deep_copy()
            admitted += [text] * (matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting())
        assert middle in admitted and not any(violation(text, schema) for text in admitted), schema
