"""The formats in which models write tool calls. A new format is one file here, and an entry in `FORMATS`."""

import functools
from contextlib import suppress

from acdir_server.errors import RequestError
from acdir_server.text.template import ChatTemplate
from acdir_server.text.tool_parsers.base import CallFormat
from acdir_server.text.tool_parsers.hermes import Hermes
from acdir_server.text.tool_parsers.llama_json import LlamaJson

FORMATS: tuple[CallFormat, ...] = (Hermes(), LlamaJson())

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "DESCRIPTION", "parameters": _SCHEMA}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"city": "Oslo"}}}
_CHAT = (
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "RESULT", "tool_call_id": "call00001", "name": "probe"},
)


@functools.lru_cache(maxsize=16)
def template_format(template: ChatTemplate) -> CallFormat | None:
    """Return the format that reads a call back as the template writes it.

    It is None if there is no such format, or if the template drops tools or their results.
    """
    with suppress(RequestError):
        rendered = template.render(list(_CHAT), True, {}, [_TOOL])
        reply, has_result, _ = rendered.partition("QUESTION")[2].partition("RESULT")
        if has_result and "DESCRIPTION" in rendered:
            return next((each for each in FORMATS if _reads_probe(each, reply)), None)
    return None


def _reads_probe(form: CallFormat, reply: str) -> bool:
    before, opener, rest = reply.partition(form.opener)
    call = form.read(opener + rest, {"probe": _SCHEMA}) if opener else None
    return call is not None and call.name == "probe" and '"Oslo"' in call.arguments and "probe" not in before
