"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Dream, SDAR, LLaDA2 and Qwen write it."""

from collections.abc import Mapping

from acdir_server.text.tool_parsers.base import CallFormat, ParsedCall, Schema, Terms
from acdir_server.text.tool_parsers.json_calls import read_json_call


class Hermes(CallFormat):
    parser_names = ("hermes",)
    opener, closer, body_start = "<tool_call>", "</tool_call>", "{"
    markers = (opener, closer, "<tool_response>", "</tool_response>", "<tools>", "</tools>")

    def read(self, text: str, schemas: Mapping[str, Schema]) -> ParsedCall | None:
        return read_json_call(text, len(self.opener))

    def rule(self, name: str, parameters: Schema, terms: Terms) -> str:
        head = f'\n{{"name": "{name}", "arguments": '
        return " ".join((terms.text(head), terms.json(parameters), terms.text("}\n")))
