"""The grammar of a reply with thoughts or tool calls. It runs only in `host`'s processes."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from acdir_server.settings.tools import Function
from acdir_server.text.grammar.validation import violation
from acdir_server.text.reasoning import ThoughtFormat
from acdir_server.text.reply_format import ReplyFormat
from acdir_server.text.reply_reader import read_reply
from acdir_server.text.tool_parsers.base import CallFormat, Schema

_ANY = "/(?s:.*)/"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "propertyNames", "minProperties"}


class ReplyRules:
    """Writes a `ReplyFormat` as a Lark grammar. Each schema is a grammar of its own, so its `$ref`s stay its own."""

    def __init__(
        self, special: Mapping[str, int], tags: Mapping[str, int], checked_source: Callable[[Any, bool], str]
    ) -> None:
        """`special` has the tokens that a grammar can name only by id, and `tags` those that are text in a reply.

        `checked_source` returns the grammar of a `structured_outputs`, leniently if asked, or raises `ValueError`.
        """
        self._special, self._tags = special, tags
        self._checked_source = checked_source
        self._rules: list[str] = []
        self._grammars: list[dict[str, Any]] = []

    def source(self, form: ReplyFormat) -> str:
        replies = self._calling_replies(form, form.calls) if form.calls else []
        if form.answer and not form.must_call:
            replies.append(self._grammar(form.answer.model_dump(exclude_none=True)))
        thoughts = self._thoughts(form.thoughts, form.starts_in_thought) if form.thoughts else ""
        lark = "\n".join([f"start: {thoughts} ({' | '.join(replies)})", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._grammars]})

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def marker(self, marker: str) -> str:
        token = self._special.get(marker)
        return self.text(marker) if token is None else f"<[{token}]>"

    def json(self, schema: Schema) -> str:
        """Frameworks write tools' schemas, with keywords such as `uniqueItems`. `reply_violation` checks those."""
        return self._grammar({"json": schema}, is_lenient=True)

    def _grammar(self, form: dict[str, Any], is_lenient: bool = False) -> str:
        source, name = self._checked_source(form, is_lenient), f"form{len(self._grammars)}"
        grammar = json.loads(source)["grammars"][0] if source.startswith("{") else {"lark_grammar": source}
        self._grammars.append(grammar | {"name": name})
        return f"@{name}"

    def _rule(self, body: str, kind: str = "rule", attribute: str = "") -> str:
        """Add a rule, and return its name. An upper-case `kind` makes it a terminal."""
        name = f"{kind}{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _text_without(self, marker: str) -> str:
        return self._rule(f"{_ANY} & ~({_ANY} {self.text(marker)} {_ANY})", "TEXT")

    def _text_through(self, marker: str) -> str:
        """Return a term for any text up to and including the first marker."""
        if marker not in self._special:
            return self._rule(f"{_ANY} {self.text(marker)}", attribute="[lazy]")
        return f"{self._text_without(marker)} {self.marker(marker)}"

    def _thoughts(self, thoughts: ThoughtFormat, is_open: bool) -> str:
        rest = f"{self._text_through(thoughts.closer)} /\\n{{0,2}}/"
        return rest if is_open else f"({self.marker(thoughts.opener)} {self.text(thoughts.label)} {rest})?"

    def _calling_replies(self, form: ReplyFormat, calls: CallFormat) -> list[str]:
        bodies = [self._body(calls, function, form.must_call) for function in form.functions]
        call = self._rule(f"({' | '.join(bodies)}) {self.marker(calls.closer)}")
        opener = self.marker(calls.opener)
        separator, more = self.text(calls.separator), ""
        if form.allows_several_calls:
            # The reply may end after a separator. Otherwise a mere line break would force another call.
            more = f"({separator} {opener} {call})* {separator and f'{separator}?'}"
        if form.must_call or form.answer:
            return [f"{opener} {call} {more}"]
        # Free text may hold tags such as `<think>`, as it could without a grammar.
        taken = (calls.opener, *((form.thoughts.opener,) if form.thoughts else ()))
        tags = ",".join(str(token) for text, token in self._tags.items() if text not in taken)
        if calls.is_whole_reply:
            text = self._rule(f"{_ANY} & ~(/\\s*/ {self.text(calls.opener)} {_ANY})", "TEXT")
            return [f"{opener} {call} {more}", f"{text} (<[{tags}]> {_ANY})*" if tags else text]
        text = self._text_without(calls.opener)
        tagged = f"({text} <[{tags}]>)*" if tags else ""
        return [f"{tagged} ({self._text_through(calls.opener)} {call} {more} | {text})"]

    def _body(self, calls: CallFormat, function: Function, must_call: bool) -> str:
        try:
            return calls.rule(function.name, _narrowed(function.parameters), self)
        except ValueError as error:
            if must_call or function.strict:
                raise ValueError(f"in the parameters of {function.name}, {error}") from error
            return calls.rule(function.name, {"type": "object"}, self)  # Nothing promises this call's arguments.


def _narrowed(parameters: Schema | None) -> Schema:
    """Return a schema that admits only objects, and only the arguments that the function names, if it names any."""
    schema = parameters or {"properties": {}}
    if "$ref" not in schema:  # llguidance refuses a recursive `$ref` beside other keywords.
        schema = schema | {"type": "object"}
    named, required = schema.get("properties"), schema.get("required", [])
    if isinstance(named, dict) and isinstance(required, list) and not schema.keys() & _COMBINING:
        return {"additionalProperties": not all(str(name) in named for name in required)} | schema
    return schema


def reply_violation(text: str, form: ReplyFormat, is_cut: bool) -> str | None:
    """Return the keyword that a reply's answer or promised calls break, and the place, or None."""
    message = read_reply(text, form)
    promised = {each.name: each.parameters or {} for each in form.functions if form.must_call or each.strict}
    for call in message.tool_calls:
        if call.name in promised and (broken := violation(call.arguments, promised[call.name])):
            return f"{broken} in the arguments of {call.name}"
    if message.tool_calls or is_cut:
        return None
    if form.must_call:
        return "type or depth in the arguments of a call"
    schema = form.answer.json_schema if form.answer else None
    return None if schema is None else violation(message.content, schema)
