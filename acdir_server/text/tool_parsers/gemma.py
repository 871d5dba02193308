"""`<|tool_call>call:name{a:2,b:<|"|>text<|"|>}<tool_call|>`, as DiffusionGemma and Gemma 4 write it.

Keys are bare, and a string stands between two quote tokens, without escapes. JSON's own strings are read too.
"""

import json
import re
from collections.abc import Mapping

from acdir_server.text.tool_parsers.base import CallFormat, ParsedCall, Schema, Terms
from acdir_server.text.tool_parsers.gemma_rules import QUOTE, arguments_rule
from acdir_server.text.tool_parsers.json_calls import read_json_call

_HEAD = re.compile(r"\s*call:([^\s{]+)\s*(?=\{)")
_BARE = r'[^{}\[\],:"<]'
_PIECE = re.compile(
    rf"""\s*+(?:
        {re.escape(QUOTE)}(?P<string>.*?){re.escape(QUOTE)}
        | (?P<key>{_BARE}++(?::[A-Za-z_]{_BARE}*+)*)(?=:)  # A key may have a namespace, as in `xml:lang`.
        | (?P<json>"(?:[^"\\]|\\.)*+" | [{{}}\[\],:] | {_BARE}++)
    )""",
    re.VERBOSE | re.DOTALL,
)
_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}


class Gemma(CallFormat):
    parser_names = ("gemma4",)
    opener, closer, body_start = "<|tool_call>", "<tool_call|>", "call:"
    markers = (opener, closer, QUOTE, "<|tool_response>", "<tool_response|>", "<|tool>", "<tool|>")
    separator = ""
    drops_lone_results = True

    def read(self, text: str, schemas: Mapping[str, Schema]) -> ParsedCall | None:
        if not (head := _HEAD.match(text, len(self.opener))):
            return None
        pieces, end, depth = list[str](), head.end(), 0
        while depth or not pieces:
            if not (piece := _PIECE.match(text, end)):
                return None
            pieces.append(_as_json(piece))
            end, depth = piece.end(), depth + _NESTING.get(pieces[-1], 0)
        call = read_json_call(f'{{"name": {json.dumps(head[1])}, "arguments": {"".join(pieces)}}}', 0)
        return call and call._replace(length=end)

    def rule(self, name: str, parameters: Schema, terms: Terms) -> str:
        return f"{terms.text(self.body_start + name)} {arguments_rule(parameters, terms)}"


def _as_json(piece: re.Match[str]) -> str:
    """Return a piece as JSON text. A number keeps the model's own digits."""
    if piece["json"] is not None:
        return piece["json"].rstrip() + " " * (piece["json"] in (",", ":"))
    return json.dumps(piece["string"] if piece["key"] is None else piece["key"].rstrip(), ensure_ascii=False)
