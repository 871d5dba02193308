"""The formats in which models write tool calls. A new format is one file here, and an entry in `FORMATS`."""

import functools
from contextlib import suppress

from acdir_server.errors import RequestError
from acdir_server.text.template import ChatTemplate
from acdir_server.text.tool_parsers.base import CallFormat
from acdir_server.text.tool_parsers.gemma import Gemma
from acdir_server.text.tool_parsers.hermes import Hermes
from acdir_server.text.tool_parsers.llama_json import LlamaJson
from acdir_server.text.tool_parsers.qwen3_coder import Qwen3Coder

FORMATS: tuple[CallFormat, ...] = (Hermes(), LlamaJson(), Gemma(), Qwen3Coder())

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "DESCRIPTION", "parameters": _SCHEMA}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"city": "Oslo"}}}
_QUESTION = {"role": "user", "content": "QUESTION"}
_CALL_AND_RESULT = (
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "RESULT", "tool_call_id": "call00001", "name": "probe"},
)


@functools.lru_cache(maxsize=16)
def template_format(template: ChatTemplate) -> CallFormat | None:
    """Return the format that reads a call back as the template writes it.

    It is None if there is no such format, or if the template drops tools or their results.
    """
    with suppress(RequestError):
        rendered = template.render([_QUESTION, *_CALL_AND_RESULT], True, {}, [_TOOL])
        reply, has_result, _ = rendered.partition("QUESTION")[2].partition("RESULT")
        if has_result and "DESCRIPTION" in rendered:
            header = template.render([_QUESTION], True, {}, [_TOOL]).partition("QUESTION")[2]
            return next((each for each in FORMATS if _reads_probe(each, reply, header)), None)
    return None


def _reads_probe(form: CallFormat, reply: str, header: str) -> bool:
    """`reply` and `header` both begin where the question ends. `header` ends where the model would begin to write."""
    before, opener, rest = reply.partition(form.opener)
    if not opener or (form.is_whole_reply and before.strip() != header.strip()):
        return False
    call = form.read(opener + rest, {"probe": _SCHEMA})
    return call is not None and call.name == "probe" and '"Oslo"' in call.arguments
