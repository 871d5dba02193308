"""Nemotron's tool calls, whose arguments are tags with bare text."""

import json

import pytest

from acdir_server import Engine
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
