"""A reply that is `{"name": ..., "parameters": {...}}` alone, as Llama 3.1 to 3.3 write it."""

from collections.abc import Mapping

from acdir_server.text.tool_parsers.base import CallFormat, ParsedCall, Schema, Terms
from acdir_server.text.tool_parsers.json_calls import read_json_call


class LlamaJson(CallFormat):
    parser_names = ("llama3_json",)
    opener, closer, body_start = "{", "", '"'
    markers = ()  # Each result has a turn of its own. The optional `<|python_tag|>` is special, so it has no text.
    is_parallel = False
    is_whole_reply = True

    def read(self, text: str, schemas: Mapping[str, Schema]) -> ParsedCall | None:
        call = read_json_call(text, 0)
        # Without a marker, only the key for arguments tells a call from an answer such as {"name": "search"}.
        has_arguments = call and any(key in text[: call.length] for key in ('"parameters"', '"arguments"'))
        return call if has_arguments else None

    def rule(self, name: str, parameters: Schema, terms: Terms) -> str:
        return " ".join((terms.text(f'"name": "{name}", "parameters": '), terms.json(parameters), terms.text("}")))
