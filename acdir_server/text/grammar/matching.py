"""The llguidance calls, which run only in `host`'s processes. A `ValueError` holds the reason for a refusal."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from acdir_server.text.grammar.json_schema import adapt_schema
from acdir_server.text.grammar.numbers import exact_choices
from acdir_server.text.grammar.reply_rules import ReplyRules, reply_violation
from acdir_server.text.grammar.validation import violation
from acdir_server.text.reply_format import ReplyFormat

# At most one space after a comma or a colon, so that whitespace cannot use up the canvas. A schema cannot loosen these.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
# Patterns of llguidance's internal error messages, each with a message for users.
_REWORDED = {
    r"^NoExtension.*": "no text has this form",
    r"^Unsatisfiable schema: (.*)": r"no text has this form (\1)",
    r".*coerce_one_of.*": "a value might match several branches of a oneOf. Use anyOf, or give each branch a property "
    "with a const of its own",
    r"^Unimplemented keys: \[(.*?)\].*": r"it has keywords that cannot be enforced: \1",
    r".*Unknown format: (\S*).*": r"the format \1 cannot be enforced. Give a pattern in its place",
    r"^Resource ('.*') is not present in a registry.*": r"\1 is not part of the schema, and nothing is fetched",
    r".*(\bfuel\b|TooComplex|[Tt]oo many (items|states|expressions)|row has \d+ items)": "it is too complex",
}


class Vocabulary:
    """The tokenizer for `TokenizerWrapper`. It encodes forced text exactly, and without special tokens."""

    def __init__(self, tokenizer_json: str, size: int, end_ids: list[int], special_ids: Sequence[int]) -> None:
        self.end_ids = end_ids
        self.problem: str | None = None
        try:
            if not end_ids:
                raise ValueError("it has no end token")
            self._own = LLTokenizer(tokenizer_json, size, slices=[])
        except ValueError as error:
            self.problem = f"structured output does not work with this model's tokenizer ({error!s:.200})"
            return
        special = {*special_ids, *filter(self._own.is_special_token, range(size))}
        added = json.loads(tokenizer_json).get("added_tokens") or ()
        self.special_by_text = {each["content"]: each["id"] for each in added if each["id"] in special}
        # llguidance takes every added token in angle brackets for special, though `<think>` is text in a reply.
        tag_ids = special.difference(special_ids)
        self.tags = {text: token for text, token in self.special_by_text.items() if token in tag_ids}
        # A first byte of 0xFF marks a token as special, so that no text can contain it.
        self.tokens = [b"\xff<[%d]>" % n if n in special else self._own.decode_bytes([n]) for n in range(size)]
        self.eos_token_id, self.bos_token_id = end_ids[0], None
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=end_ids)

    def __call__(self, text: str) -> list[int]:
        """Tokenise as the model does, or greedily if the model would normalise the text or find an added token."""
        exact, tokens = text.encode(), self._own.tokenize_str(text)
        return tokens if self.text(tokens) == exact else self.tokenizer.greedy_tokenize(text)

    def text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.tokens[each] for each in tokens)

    def text_with_markers(self, tokens: Sequence[int], markers: Sequence[str]) -> str:
        named = {self.special_by_text.get(marker): marker.encode() for marker in (*markers, *self.tags)}
        return b"".join(named.get(each) or self.tokens[each] for each in tokens).decode(errors="replace")


@dataclass
class _Reply:
    matcher: LLMatcher
    length: int = 0


class Matcher:
    """A compiled grammar, and the state of each of its replies. Each call first rolls back to `length` tokens."""

    def __init__(self, vocabulary: Vocabulary, form: dict[str, Any] | ReplyFormat) -> None:
        if vocabulary.problem:
            raise ValueError(vocabulary.problem)
        self._vocabulary = vocabulary
        self._form = form
        if isinstance(form, ReplyFormat):
            source = ReplyRules(vocabulary.special_by_text, vocabulary.tags, _checked_source).source(form)
        else:
            source = _source(form)
        limits = LLParserLimits(verbose_errors=False)
        self._start = LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=limits)
        self._start.compute_bitmask()  # Some faults show only at the first token.
        _check(self._start)
        self._replies: dict[int, _Reply] = {}

    def take(self, number: int, length: int, tokens: list[int]) -> tuple[int, list[int], bool]:
        """Consume tokens while allowed. Return their count, the next forced tokens, and whether the text may end."""
        reply = self._reply(number, length)
        matcher = reply.matcher
        taken = 0 if matcher.is_stopped() or not tokens else matcher.try_consume_tokens(tokens)
        reply.length += taken
        forced = self._vocabulary.end_ids[:1] if matcher.is_stopped() else matcher.compute_ff_tokens()
        may_end = matcher.is_accepting()
        _check(matcher)
        return taken, forced, may_end

    def allowed(self, number: int, length: int) -> bytes:
        matcher = self._reply(number, length).matcher
        bits = matcher.compute_bitmask()
        _check(matcher)
        return bits

    def finish(self, number: int, reply: list[int], is_cut: bool) -> str | None:
        """Free a reply's state, and return its schema violation, or None."""
        self._replies.pop(number, None)
        form, vocabulary = self._form, self._vocabulary
        if isinstance(form, ReplyFormat):
            return reply_violation(vocabulary.text_with_markers(reply, form.markers), form, is_cut)
        return violation(vocabulary.text(reply), form["json"]) if "json" in form and not is_cut else None

    def _reply(self, number: int, length: int) -> _Reply:
        if number not in self._replies:
            self._replies[number] = _Reply(self._start.deep_copy())
        reply = self._replies[number]
        if length < reply.length:
            reply.matcher.rollback(reply.length - length)
            reply.length = length
        return reply


def _check(matcher: LLMatcher) -> None:
    """Raise a `ValueError` if the matcher has stored an error."""
    if matcher.is_error():
        raise _refusal(matcher.get_error())


def _refusal(error: str) -> ValueError:
    cause = " ".join(error.replace("<non-verbose/>", "").split())
    cause = re.sub(r"^at \d+\(\d+\): ", "", cause)
    cause = cause if len(cause) < 400 else f"{cause[:150]} ... {cause[-200:]}"  # The error begins with the grammar.
    for pattern, meaning in _REWORDED.items():
        if found := re.match(pattern, cause):
            return ValueError(found.expand(meaning))
    return ValueError(cause)


def _checked_source(form: dict[str, Any], is_lenient: bool) -> str:
    """Return the source of one part of a larger grammar, whose own error would not say which part is at fault."""
    source = _source(form, is_lenient)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LLParserLimits(verbose_errors=False))
    if is_error:
        raise _refusal(messages[0])
    return source


def _source(form: dict[str, Any], is_lenient: bool = False) -> str:
    """With `is_lenient`, keywords that llguidance cannot enforce are left to the check of the finished reply."""
    if "regex" in form:
        return LLMatcher.grammar_from_regex(form["regex"])
    schema = form.get("json", {"type": "object"})
    if choices := form.get("choice") or exact_choices(schema):
        # Use one terminal, since the parser takes at most 2,000 alternatives.
        return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices)))
    try:
        adapted = adapt_schema(schema)
    except TypeError:  # A keyword has a value of the wrong type, and llguidance says which.
        adapted = schema
    options = _JSON_OPTIONS | {"coerce_one_of": is_lenient, "lenient": is_lenient}
    return LLMatcher.grammar_from_json_schema(json.dumps(adapted), overrides=options)
