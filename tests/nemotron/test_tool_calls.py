"""Nemotron's tool calls, whose arguments are tags with bare text."""

import enum
import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from acdir_server import Engine
from acdir_server.commands.vllm_flags import check_demands
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import UsageError
from acdir_server.options import EngineOptions
from acdir_server.settings.tools import Function
from acdir_server.text.grammar.reply_rules import ReplyRules
from acdir_server.text.reply_format import ReplyFormat
from acdir_server.text.tool_parsers.qwen3_coder import Qwen3Coder

OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '"a"\n\n</parameter> b\n', '"a"\n\n</parameter> b\n'),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "12345678901234567890", 12345678901234567890),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, {"a": null}]', [1, {"a": None}]),
        (OPTIONAL_TEXT, "7", "7"),
        (OPTIONAL_TEXT, "None", None),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"type": "string", "format": "date"}, "2024-05-01", "2024-05-01"),
        ({"type": "string", "pattern": "7"}, "7", "7"),
        (True, "7", 7),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, written, value):
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    schemas = {"f": {"properties": {"x": schema}, "$defs": {"code": {"enum": ["7", "8"]}}}}
    call = Qwen3Coder().read(f"{text}\n</tool_call>", schemas)
    assert (call.name, json.loads(call.arguments), call.length) == ("f", {"x": value}, len(text))
    assert all(Qwen3Coder().read(text[:cut], schemas) is None for cut in range(len(text)))


@pytest.mark.slow
def test_a_forced_call_is_valid_under_every_algorithm(full_data, full_golden):
    (case,) = (case for case in full_golden["cases"] if case["name"] == "spec-tool-call")
    properties = {"unit": {"type": "string", "enum": ["c", "f"]}, "note": {"type": "string", "maxLength": 5}}
    properties |= {"code": {"type": "string", "pattern": "^[A-Z]{2}$"}}
    properties |= {"on": {"type": "boolean"}, "days": {"$ref": "#/$defs/day"}}
    own = {"properties": properties, "required": list(properties), "$defs": {"day": {"enum": [1, 2]}}}
    with Engine(full_data / "tiny-nemotron", device="cpu") as engine:
        for tools in (case["tools"], [{"type": "function", "function": {"name": "set", "parameters": own}}]):
            fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
            results = [
                engine.generate(case["messages"], algorithm=name, **fields) for name in engine.config.card.algorithms
            ]
            assert results[0].text == results[1].text and results[0].stats["cycles"]
            for result in results:
                (call,) = result.message.tool_calls
                assert json.loads(call.arguments).keys() >= set(tools[0]["function"]["parameters"]["required"])


class Unit(enum.StrEnum):
    CELSIUS = "c"


class Reading(BaseModel):
    unit: Unit
    other: Unit | None
    code: str = Field(pattern="^[A-Z]{2}$")
    note: str | None = Field(max_length=4)
    parts: list["Reading"] = Field(max_length=0)


ONES = {"type": "array", "items": {"const": 1}, "maxItems": 1}
ZOD = {"properties": {"a/b": ONES, "c": {"$ref": "#/properties/a~1b"}}, "required": ["a/b", "c"]}


@pytest.mark.parametrize("schema", [Reading.model_json_schema(), ZOD], ids=["pydantic", "zod"])
def test_a_grammar_follows_references_and_keeps_strings_bare(schema):
    """A recursive model has its `$ref` at the top, and Zod refers to other properties."""
    values = {"a/b": "[1]", "c": "[]"}
    if schema is not ZOD:
        values = {"unit": "c", "other": "None", "code": '"NO"', "note": "7", "parts": "[]"}
    rules = ReplyRules({}, {}, lambda form, is_lenient: json.dumps({"grammars": [{"json_schema": form["json"]}]}))
    function = Function(name="f", parameters=schema)
    grammar = rules.source(ReplyFormat(calls=Qwen3Coder(), functions=(function,), must_call=True))

    def call(values):
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"

    def is_allowed(values):
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        return matcher.consume_tokens(list(call(values).encode())) and matcher.is_accepting()

    assert is_allowed(values)
    wrong = {"c": "[2]", "unit": '"c"', "other": "f", "code": '"no"', "note": "too long"}
    assert not any(is_allowed(values | {key: wrong[key]}) for key in values.keys() & wrong.keys())
    arguments = json.loads(Qwen3Coder().read(call(values), {"f": schema}).arguments)
    typed = {"unit": "c", "other": None, "code": "NO", "note": "7", "parts": []}
    assert arguments == ({"a/b": [1], "c": []} if schema is ZOD else typed)


def test_vllms_parser_name_is_taken(full_data):
    config = EngineConfig(EngineOptions(ckpt_path=str(full_data / "tiny-nemotron")))
    check_demands({"tool_call_parser": "qwen3_coder"}, config)
    with pytest.raises(UsageError, match="The chat template decides"):
        check_demands({"tool_call_parser": "hermes"}, config)
