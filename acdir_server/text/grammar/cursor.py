"""Following one reply through its grammar."""

import itertools
from collections.abc import Sequence

import numpy as np

from acdir_server.errors import RequestError
from acdir_server.text.detokenizer import Detokenizer
from acdir_server.text.grammar.compiler import Grammar

_NUMBERS = itertools.count()


class GrammarCursor:
    """One reply's position in a grammar. Each call first rolls back to `length` tokens; it may raise `RequestError`."""

    def __init__(self, grammar: Grammar, end_ids: Sequence[int]) -> None:
        self._compiled = grammar.use()
        self._number = next(_NUMBERS)
        self._end_ids = end_ids
        self._length = -1  # The length for which `_forced` is valid. `take` returns both, saving a round trip.
        self._forced: list[int] = []

    def take(self, length: int, tokens: Sequence[int]) -> int:
        """Consume tokens while the grammar allows them; return the count. All tokens after a valid end token count."""
        text = list(itertools.takewhile(lambda token: token not in self._end_ids, tokens))
        taken, self._forced, may_end = self._compiled.call("take", self._number, length, text)
        self._length = length + taken
        return len(tokens) if taken == len(text) and may_end else taken

    def allowed(self, length: int) -> np.ndarray:
        """Return the tokens that may come next, as the bits of an array of int32."""
        return np.frombuffer(self._compiled.call("allowed", self._number, length), np.int32)

    def forced(self, length: int) -> list[int]:
        """Return the next tokens, as far as the grammar leaves no choice."""
        if length != self._length:
            self.take(length, [])
        return self._forced

    def is_complete(self, length: int) -> bool:
        return self.forced(length) == [self._end_ids[0]]

    def conclude(self, reply: Detokenizer) -> None:
        """Finish a reply that has ended. A cut call is not completed, or a tool would act on half a value."""
        assert reply.end
        self.finish(reply.tokens[: reply.end.tokens], is_cut=reply.end.reason == "length")

    def finish(self, reply: list[int], is_cut: bool = False) -> None:
        """Free this cursor's state, and check the reply against its schema. Of a cut reply, only whole calls count."""
        if broken := self._compiled.call("finish", self._number, reply, is_cut):
            raise RequestError(
                f"The model wrote a reply that breaks the schema's {broken}, which shows only once the JSON is read, "
                "as with a repeat or a rounded number. Loosen that keyword, or sample with another seed.",
                self._compiled.field,
            )
