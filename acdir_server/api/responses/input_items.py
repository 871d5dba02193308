"""A request's input items as the turns of a chat."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from acdir_server.api.chat import Message
from acdir_server.errors import RequestError
from acdir_server.text.messages import as_turns

STATELESS = "The server stores no responses. Leave it out, and send the whole conversation in input"


class InputItem(Message):
    """A message, or a `function_call`, `function_call_output` or `reasoning` item, read as a chat message."""

    status: str | None = Field(
        None, exclude=True, description="`in_progress` or `incomplete` continues a final assistant message."
    )

    @model_validator(mode="before")
    @classmethod
    def _as_message(cls, item: Any) -> Any:
        if not isinstance(item, Mapping):
            return item
        match item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and item else "message"):
            case "message":
                return item
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                return {"role": "assistant", "tool_calls": [{"id": _call_id(item), "function": function}]}
            case "function_call_output":
                if not isinstance(item.get("output", 0), str | list | None):
                    raise ValueError("give the function's result as output, which is text or a list of text parts")
                return {"role": "tool", "tool_call_id": _call_id(item), "content": item["output"]}
            case "reasoning":
                return {"role": "assistant", "reasoning_content": _reasoning_text(item)}
            case "item_reference":
                raise ValueError(f"an item reference is not supported. {STATELESS}")
            case other:
                raise ValueError(
                    f"the type {other!r:.40} is not supported. "
                    "Send message, function_call, function_call_output or reasoning"
                )

    @model_validator(mode="after")
    def _check_call(self) -> Self:
        """Check a call's name and arguments here, where the error can name the item."""
        try:
            if self.tool_calls:
                as_turns([self.as_turn()])
        except RequestError as error:
            raise ValueError(str(error.__cause__)) from error
        return self


def _call_id(item: Mapping[str, Any]) -> str:
    if not (isinstance(call_id := item.get("call_id"), str) and call_id):
        raise ValueError("give a call and its output the same call_id")
    return call_id


def _reasoning_text(item: Mapping[str, Any]) -> str:
    """Return the thoughts, or else their summary, which is all that some clients send back."""
    parts = item.get("content") or item.get("summary") or []
    if not (isinstance(parts, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts)):
        raise ValueError('give reasoning as "content": [{"type": "reasoning_text", "text": "..."}]')
    if not parts and item.get("encrypted_content"):
        raise ValueError("another server's encrypted reasoning cannot be read. Leave the item out")
    return "\n".join(part["text"] for part in parts)


def as_chat(instructions: str | None, items: Sequence[InputItem]) -> list[dict[str, Any]]:
    """Return the turns. The items of one earlier response (reasoning, text and calls) become one assistant turn."""
    turns: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        turn = item.as_turn()
        if turns and _continues(turns[-1], turn):
            turns[-1]["content"] = "\n".join(filter(None, (turns[-1]["content"], turn["content"])))
            if "tool_calls" in turn:
                turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])
        else:
            turns.append(turn)
    if "tool_calls" in turns[-1]:
        raise RequestError("input ends with a function call. Add its function_call_output.", "input")
    if turns[-1]["role"] == "assistant":
        turns[-1]["is_closed"] = items[-1].status not in ("in_progress", "incomplete")
    return turns


def _continues(earlier: Mapping[str, Any], turn: Mapping[str, Any]) -> bool:
    if not earlier["role"] == turn["role"] == "assistant" or "reasoning_content" in turn:
        return False
    return "tool_calls" in turn or "tool_calls" in earlier or not earlier["content"]
