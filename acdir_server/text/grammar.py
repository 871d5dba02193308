"""Grammars for structured output, through llguidance."""

import functools
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from acdir_server.constraints import StructuredOutputs
from acdir_server.errors import RequestError
from acdir_server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_MOST_SECONDS = 0.25  # Of processor time for one token. The engine spends it, so every other request waits.
# At most one space after a comma or a colon, so that whitespace cannot use up the canvas. A schema cannot loosen these.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": False,
    "lenient": False,
}


class Grammar:
    """A request's constraint. It is pickled without its compiled form, so another process compiles it again."""

    def __init__(self, constraint: StructuredOutputs) -> None:
        self.constraint = constraint
        self.compiled: LLMatcher | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, (self.constraint,)


class GrammarCompiler:
    """Any thread may use it. Compiling frees the GIL, and llguidance's limits bound its time."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, list(end_ids)

    def prepare(self) -> None:
        """Index the vocabulary, which holds the GIL for up to a second. An unfit one is refused when it is needed."""
        with suppress(RequestError):
            _ = self._vocabulary

    def compile(self, grammar: Grammar) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        if grammar.compiled is None:
            try:
                source = _source(grammar.constraint)
            except ValueError as error:
                raise _refusal(str(error)) from error
            matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
            with _checked(matcher):  # Some faults show only at the first token.
                matcher.compute_bitmask()
            grammar.compiled = matcher
        return grammar

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        try:
            if not self._end_ids:
                raise ValueError("it has no end token")
            return LLTokenizer(self._tokenizer.as_json(), self._vocab_size, self._end_ids)
        except ValueError as error:
            raise RequestError(
                f"Structured output does not work with this model's tokenizer ({error!s:.200}). Leave it out.",
                "structured_outputs",
            ) from error


class GrammarCursor:
    """Follows one reply through its grammar. Each call first goes back to the `length` tokens that still stand."""

    def __init__(self, grammar: Grammar, end_ids: Sequence[int]) -> None:
        if grammar.compiled is None:
            raise ValueError("The grammar has not been compiled.")
        self._matcher = grammar.compiled.deep_copy()
        self._end_ids = end_ids
        self._length = 0

    def take(self, length: int, tokens: Sequence[int]) -> int:
        """Add the tokens for as long as they fit, and count those. An end token that fits makes all after it fit."""
        self._go_back(length)
        text = next((tokens[:index] for index, token in enumerate(tokens) if token in self._end_ids), tokens)
        with _checked(self._matcher):
            taken = 0 if self._matcher.is_stopped() else self._matcher.try_consume_tokens(list(text))
        self._length += taken
        return len(tokens) if taken == len(text) and self._matcher.is_accepting() else taken

    def allowed(self, length: int) -> np.ndarray:
        """The tokens that may come next, as the bits of an array of int32."""
        self._go_back(length)
        with _checked(self._matcher):
            return np.frombuffer(self._matcher.compute_bitmask(), np.int32)

    def forced(self, length: int) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        with _checked(self._matcher):
            return list(self._end_ids[:1]) if self.is_complete(length) else self._matcher.compute_ff_tokens()

    def is_complete(self, length: int) -> bool:
        self._go_back(length)
        return self._matcher.is_stopped()

    def _go_back(self, length: int) -> None:
        if length < self._length:
            with _checked(self._matcher):
                self._matcher.rollback(self._length - length)
            self._length = length


@contextmanager
def _checked(matcher: "LLMatcher") -> Iterator[None]:
    """A matcher never raises: it keeps its error."""
    began = time.thread_time()
    yield
    if matcher.is_error():
        raise _refusal(matcher.get_error())
    if time.thread_time() - began > _MOST_SECONDS:
        raise _refusal(f"finding its next token took over {_MOST_SECONDS} s")


def _source(constraint: StructuredOutputs) -> str:
    from llguidance import LLMatcher, grammar_from

    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    if constraint.choice is not None:
        return grammar_from("choice", json.dumps(constraint.choice))
    schema = {"type": "object"} if constraint.json_schema is None else constraint.json_schema
    return LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_OPTIONS)


def _refusal(cause: str) -> RequestError:
    cause = " ".join(cause.replace("<non-verbose/>", "").split())
    return RequestError(
        f"The reply cannot be held to this form: {cause:.400}. Correct or simplify it.", "structured_outputs"
    )
