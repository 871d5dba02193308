"""Splitting a reply's text into reasoning, content and tool calls. Every route and the library read replies here.

However the text is cut into deltas, the parts that come out are the same once they are joined.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

from acdir_server.text.detokenizer import first_overlap
from acdir_server.text.later_thoughts import LaterThoughts
from acdir_server.text.reasoning import ThoughtFormat
from acdir_server.text.reply_format import ReplyFormat
from acdir_server.text.tool_parsers.base import CallFormat, ParsedCall


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """A whole call. A stream never holds a part of one."""

    index: int  # Among the reply's calls.
    id: str
    name: str
    arguments: str  # A JSON object.

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Part = Reasoning | Content | ToolCall


@dataclass(frozen=True)
class AssistantMessage:
    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]

    @classmethod
    def join(cls, parts: list[Part]) -> "AssistantMessage":
        return cls(
            "".join(part.text for part in parts if isinstance(part, Content)),
            "".join(part.text for part in parts if isinstance(part, Reasoning)),
            tuple(part for part in parts if isinstance(part, ToolCall)),
        )

    def as_json(self) -> dict[str, Any]:
        """Return the message as OpenAI's chat API has it, which is also how a later prompt takes it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:  # Clients read one name or the other.
            message |= {"reasoning_content": self.reasoning, "reasoning": self.reasoning}
        if self.tool_calls:
            message |= {"content": self.content or None, "tool_calls": [call.as_json() for call in self.tool_calls]}
        return message


class ReplyReader:
    """Reads one reply. Text that may yet become a marker or a call is held back until that is known."""

    def __init__(self, form: ReplyFormat, reply_id: str = "") -> None:
        """`reply_id` is unique to the reply, and the ids of its calls derive from it."""
        self.call_count = 0
        self._form = form
        self._reply_id = reply_id
        self._schemas = {function.name: function.parameters or {} for function in form.functions}
        self._held = ""
        self._thoughts = form.thoughts  # None once the answer has begun.
        self._in_thought = form.starts_in_thought
        self._later = LaterThoughts(form.thoughts) if form.thoughts and form.thoughts.can_recur else None
        self._has_reasoning = self._has_content = False
        self._follows_marker = False  # No content has come since the last call, or since the thoughts.

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        """Take the next delta's text, and return the parts that are now certain. None of them is empty."""
        self._held += text
        parts = self._read_thoughts(self._thoughts, is_last) if self._thoughts else []
        return parts if self._thoughts else parts + self._without_thoughts(self._read_answer(is_last), is_last)

    def close(self) -> list[Part]:
        """Return what was held back. An unfinished call is content."""
        return self.feed("", is_last=True)

    def _read_thoughts(self, thoughts: ThoughtFormat, is_last: bool) -> list[Part]:
        if not self._in_thought:
            begun = self._held.lstrip()
            if not begun.startswith(thoughts.opening):
                if is_last or not thoughts.opening.startswith(begun):
                    self._thoughts = None
                return []
            self._held, self._in_thought = begun.removeprefix(thoughts.opening), True
        if not self._has_reasoning:
            self._held = self._held.lstrip()
        text, closer, answer = self._held.partition(thoughts.closer)
        text = (text if closer or is_last else text[: first_overlap(text, thoughts.closer)]).rstrip()
        self._held = answer if closer else self._held[len(text) :]
        if closer:
            self._thoughts, self._follows_marker = None, True
        self._has_reasoning |= bool(text)
        return [Reasoning(text)] if text else []

    def _without_thoughts(self, answer: list[Part], is_last: bool) -> list[Part]:
        """Move later thoughts out of the content. A call ends them, and an answer of a given form has none."""
        if not self._later or self._form.answer:
            return answer
        parts: list[Part] = []
        for part in (*answer, *[None] * is_last):
            text = part.text if isinstance(part, Content) else ""
            for is_thought, found in self._later.feed(text, is_last=not text):
                if piece := found.lstrip() if is_thought and not self._has_reasoning else found:
                    parts.append(Reasoning(piece) if is_thought else Content(piece))
                    self._has_reasoning |= is_thought
            parts += [part] if isinstance(part, ToolCall) else []
        return parts

    def _read_answer(self, is_last: bool) -> list[Part]:
        parts: list[Part] = []
        while True:
            if self._follows_marker and not self._has_content:
                self._held = self._held.lstrip("\n")
            calls = self._form.calls
            if not calls or (self._has_content and self._form.calls_come_first):
                return parts + self._release(len(self._held))
            start = self._held.find(calls.opener)
            if start < 0 and is_last:
                is_padding = self._follows_marker and self._held.isspace()
                return parts + self._release(0 if is_padding else len(self._held))
            # Whitespace before a call belongs to the call.
            before = self._held[: first_overlap(self._held, calls.opener) if start < 0 else start].rstrip()
            if before:
                parts += self._release(len(before))
            elif start < 0:
                return parts
            elif call := self._parse(calls, self._held[start:], is_last):
                parts += self._accept(call)
                self._held, self._follows_marker = self._held[start + call.length :], True
            elif is_last or not _may_become_call(calls, self._held[start:]):
                parts += self._release(start + len(calls.opener))
            else:
                return parts

    def _parse(self, calls: CallFormat, text: str, is_last: bool) -> ParsedCall | None:
        """Return the call that begins `text`, with its closer. A reply may end before the closer of its last call."""
        call = calls.read(text, self._schemas) if is_last or calls.closer in text else None
        if not call or call.name not in self._schemas:
            return None
        rest = text[call.length :].lstrip()
        if rest.startswith(calls.closer) or (is_last and calls.closer.startswith(rest)):
            return call._replace(length=len(text) - len(rest) + len(calls.closer)) if calls.closer else call
        return None

    def _accept(self, call: ParsedCall) -> list[Part]:
        if self.call_count and not self._form.allows_several_calls:
            return []
        index, self.call_count = self.call_count, self.call_count + 1
        digest = hashlib.sha256(f"{self._reply_id}/{index}".encode()).hexdigest()
        return [ToolCall(index, f"call_{digest[:24]}", call.name, call.arguments)]

    def _release(self, length: int) -> list[Part]:
        text, self._held = self._held[:length], self._held[length:]
        if not text:
            return []
        self._has_content, self._follows_marker = True, False
        return [Content(text)]


def read_reply(text: str, form: ReplyFormat) -> AssistantMessage:
    return AssistantMessage.join(ReplyReader(form).feed(text, is_last=True))


def _may_become_call(calls: CallFormat, text: str) -> bool:
    body = text.removeprefix(calls.opener).lstrip()
    return calls.body_start.startswith(body[: len(calls.body_start)])
