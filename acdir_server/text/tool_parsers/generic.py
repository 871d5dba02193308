"""Tools for a template that has none: they are written into ordinary turns, and called in the Hermes format."""

import functools
import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from acdir_server.errors import RequestError
from acdir_server.text.messages import Message
from acdir_server.text.template import ChatTemplate
from acdir_server.text.tool_parsers.hermes import Hermes

GENERIC_FORMAT = Hermes()
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

Write each call like this, and then wait for its result:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If you need no function, just answer."""

_as_json = functools.partial(json.dumps, ensure_ascii=False)


def as_ordinary_turns(turns: Sequence[Message], tools: Sequence[Any], template: ChatTemplate | None) -> list[Message]:
    """Return the chat with the tools in its first turn, calls as the assistant's text, and results as the user's."""
    ordinary: list[Message] = []
    for is_result, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in group)
            ordinary.append({"role": "user", "content": "\n".join(results)})
        else:
            ordinary += map(_with_calls_as_text, group)
    if not tools:
        return ordinary
    instructions = _INSTRUCTIONS.format(tools="\n".join(_as_json(tool["function"]) for tool in tools))
    first, *later = ordinary
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *later]
    if template and not _has_system_turn(template):
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *later]
    return [{"role": "system", "content": instructions}, *ordinary]


def _with_calls_as_text(turn: Message) -> Message:
    calls = [f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", ())]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, (turn["content"], *calls)))}


@functools.lru_cache(maxsize=16)
def _has_system_turn(template: ChatTemplate) -> bool:
    with suppress(RequestError):
        chat = [{"role": "system", "content": "INSTRUCTIONS"}, {"role": "user", "content": "QUESTION"}]
        return "INSTRUCTIONS" in template.render(chat, True, {})
    return False
