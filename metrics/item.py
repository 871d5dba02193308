"""One problem of a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .chats import Messages
from .code_problems import CodeProblem

Kind = Literal["answer", "choice", "code", "summary"]
Needs = Literal["any", "all", "ordered"]


@dataclass(frozen=True)
class Item:
    """One problem. `info` holds what results are grouped by, such as a needle's length and depth."""

    id: str
    messages: list[dict[str, str]]
    references: list[str]  # For multiple choice, the letters of the right options. For code, the tests.
    solution: str | None = None
    info: dict[str, Any] = field(default_factory=dict)
    # A critic's training state holds a hash of its items' `repr`, so the fields below are left out of `repr`.
    kind: Kind = field(default="answer", repr=False)
    subject: str | None = field(default=None, repr=False)
    stem: str = field(default="", repr=False)  # The question without its options.
    options: tuple[str, ...] = field(default=(), repr=False)
    code: CodeProblem | None = field(default=None, repr=False)
    continuations: tuple[str, ...] = field(default=(), repr=False)  # Scored by likelihood, one for each option.
    contexts: tuple[str, ...] = field(default=(), repr=False)  # One for each continuation, where they differ.
    needs: Needs = field(default="any", repr=False)  # Which of the references a right reply gives.
    has_blank: bool = field(default=False, repr=False)  # The options fill a blank in the stem.
    zero_padded: bool = field(default=False, repr=False)  # The file writes the number 70 as 070, as AIME does.
    reply_end: str | None = field(default=None, repr=False)  # Where a base model starts to invent the next problem.
    worked_reply: str | None = field(default=None, repr=False)  # What the problem answers as a few-shot example.
    typed_answer: str | None = field(default=None, repr=False, compare=False)  # `answer` as the file spells it.
    # The file's whole record. A generated problem has none.
    record: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def question(self) -> str:
        return self.messages[-1]["content"]

    @property
    def row(self) -> Mapping[str, Any]:
        """Return the record for a scorer that names `row`."""
        return self.record or {"id": self.id, "question": self.question, "answer": self.answer, **self.info}

    @property
    def scored_pairs(self) -> list[tuple[str, str]]:
        """Return the context and the continuation of each option, for likelihood."""
        return list(zip(self.contexts or [self.question] * len(self.continuations), self.continuations, strict=True))

    @property
    def answer(self) -> str:
        """Return a right reply, without any working."""
        return ", ".join(self.references[:1] if self.needs == "any" else self.references)


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def last_user_turn(messages: Messages) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)


def with_question(messages: Messages, question: str) -> Messages:
    """Return the messages with another text in the last user turn."""
    changed, turn = list(messages), last_user_turn(messages)
    changed[turn] = {**changed[turn], "content": question}
    return changed
