"""One problem of a task."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .chats import Messages
from .code_problems import CodeProblem

Kind = Literal["answer", "choice", "code", "summary"]


@dataclass(frozen=True)
class Item:
    """One problem. `info` holds what results are grouped by, such as a needle's length and depth."""

    id: str
    messages: list[dict[str, str]]
    references: list[str]  # For multiple choice, the letters of the right options. For code, the tests.
    solution: str | None = None
    info: dict[str, Any] = field(default_factory=dict)
    # A critic's training state holds a hash of its items' `repr`, which these must not change.
    kind: Kind = field(default="answer", repr=False)
    subject: str | None = field(default=None, repr=False)
    stem: str = field(default="", repr=False)  # The question without its options.
    options: tuple[str, ...] = field(default=(), repr=False)
    code: CodeProblem | None = field(default=None, repr=False)
    continuations: tuple[str, ...] = field(default=(), repr=False)  # Scored by likelihood, one for each option.
    reply_end: str | None = field(default=None, repr=False)  # Where a base model goes on to a problem of its own.

    @property
    def question(self) -> str:
        return self.messages[-1]["content"]


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def last_user_turn(messages: Messages) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)


def with_question(messages: Messages, question: str) -> Messages:
    """The messages with another text in the last user turn."""
    changed, turn = list(messages), last_user_turn(messages)
    changed[turn] = {**changed[turn], "content": question}
    return changed
