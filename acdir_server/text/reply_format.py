"""What a chat's reply may hold: thoughts, then text or tool calls."""

from dataclasses import dataclass

from acdir_server.settings.constraints import StructuredOutputs
from acdir_server.settings.tools import Function
from acdir_server.text.reasoning import ThoughtFormat
from acdir_server.text.tool_parsers.base import CallFormat


@dataclass(frozen=True)
class ReplyFormat:
    """The reader and the grammar both follow this. The default is a reply of text alone."""

    thoughts: ThoughtFormat | None = None
    starts_in_thought: bool = False  # The prompt holds the opener.
    calls: CallFormat | None = None
    functions: tuple[Function, ...] = ()  # Those that may be called.
    must_call: bool = False
    is_parallel: bool = True
    answer: StructuredOutputs | None = None  # The form of a reply without calls.

    @property
    def markers(self) -> tuple[str, ...]:
        """The markers that the reader looks for. The reply's text keeps them, even if they are special tokens."""
        thoughts = (self.thoughts.opener, self.thoughts.closer) if self.thoughts else ()
        return (*thoughts, *(self.calls.markers if self.calls else ()))

    @property
    def allows_several_calls(self) -> bool:
        return bool(self.is_parallel and self.calls and self.calls.is_parallel)

    @property
    def needs_grammar(self) -> bool:
        return bool(self.answer or self.must_call or any(function.strict for function in self.functions))

    @property
    def calls_come_first(self) -> bool:
        """Whether a call counts only before any text. In an answer of a given form, a marker is part of the answer."""
        return bool(self.answer or (self.calls and self.calls.is_whole_reply))
