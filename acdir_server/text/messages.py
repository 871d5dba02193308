"""Checking a chat's messages, and giving them the shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from acdir_server.errors import RequestError
from acdir_server.settings.tools import check_name, plain_object
from acdir_server.text.tokenizer import well_formed

Message = dict[str, Any]


def as_turns(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Return the messages with text as `content`, objects as `arguments`, and on each result its function's name."""
    turns, names = [], dict[str, str]()
    for index, message in enumerate(messages):
        turn = _turn(message)
        try:
            if calls := message.get("tool_calls"):
                turn["tool_calls"] = _calls(calls, turn["role"])
                names |= {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
        except ValueError as error:
            raise RequestError(f"messages.{index}.tool_calls: {error}.", "messages") from error
        if turn["role"] == "tool":
            turn["tool_call_id"] = call_id = str(message.get("tool_call_id") or "")
            turn |= {"name": names[call_id]} if call_id in names else {}
        turns.append(turn)
    return turns


def uses_tools(turns: Sequence[Message]) -> bool:
    return any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)


def check_results_follow_calls(turns: Sequence[Message]) -> None:
    for index, turn in enumerate(turns):
        if turn["role"] == "tool" and not uses_tools(turns[max(index - 1, 0) : index]):
            raise RequestError(
                f"messages.{index} is a tool's result, and this model's template drops it unless it follows its call. "
                "Put the assistant message with the tool_calls right before its results.",
                "messages",
            )


def _turn(message: Mapping[str, Any]) -> Message:
    role, content = (message.get("role"), message.get("content")) if isinstance(message, Mapping) else (None, None)
    if not isinstance(role, str) or not isinstance(content, str | None):
        raise RequestError("Give each message as a mapping with the strings `role` and `content`.", "messages")
    turn = {"role": "system" if role == "developer" else well_formed(role), "content": well_formed(content or "")}
    for name in ("reasoning", "reasoning_content"):
        if isinstance(reasoning := message.get(name), str):
            turn["reasoning_content"] = well_formed(reasoning)
    return turn


def _calls(calls: Any, role: str) -> list[Message]:
    if role != "assistant" or not isinstance(calls, list | tuple):
        raise ValueError("give them as a list, in a message with the role assistant")
    return [_call(call) for call in calls]


def _call(call: Any) -> Message:
    if not (isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping)):
        raise ValueError('give each call as {"id": ..., "function": {"name": ..., "arguments": ...}}')
    arguments = function.get("arguments")
    if arguments is None or isinstance(arguments, str):
        try:
            arguments = json.loads((arguments or "").strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError("give arguments as a JSON object, or as its JSON text") from error
    named = {"name": check_name(function.get("name")), "arguments": plain_object(arguments, "arguments")}
    return {"id": str(call.get("id") or ""), "type": "function", "function": named}
