"""Reading reasoning, content and tool calls out of a reply, whole or in deltas."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.settings.constraints import StructuredOutputs
from acdir_server.settings.tools import Function
from acdir_server.text.reasoning import THOUGHT_FORMATS, ThoughtFormat
from acdir_server.text.reply_format import ReplyFormat
from acdir_server.text.reply_reader import AssistantMessage, Content, Reasoning, ReplyReader
from acdir_server.text.tool_parsers.hermes import Hermes
from acdir_server.text.tool_parsers.llama_json import LlamaJson

TAGGED = ReplyFormat(thoughts=THOUGHT_FORMATS["qwen3"], calls=Hermes(), functions=(Function(name="f"),))
BARE = ReplyFormat(calls=LlamaJson(), functions=TAGGED.functions)
OPEN = replace(TAGGED, starts_in_thought=True)
SHAPED = replace(TAGGED, answer=StructuredOutputs(json_object=True))
LABELLED = ReplyFormat(thoughts=ThoughtFormat("<|channel>", "<channel|>", "thought\n"))


def tagged(arguments='{"a": 1}', name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def read(form, *deltas):
    reader = ReplyReader(form)
    return AssistantMessage.join([part for delta in deltas for part in reader.feed(delta)] + reader.close())


@pytest.mark.parametrize(
    ("form", "text", "reasoning", "content", "arguments"),
    [
        (TAGGED, " plain <b> text\n", "", " plain <b> text\n", []),
        (TAGGED, f"<think>\nhm\n</think>\n\nSo:\n{tagged()}\n{tagged('{}')}\n", "hm", "So:", ['{"a": 1}', "{}"]),
        (TAGGED, f"Before\n{tagged()}\nafter", "", "Before\nafter", ['{"a": 1}']),
        (TAGGED, f"<think>{tagged()}</think>No.", tagged(), "No.", []),
        (TAGGED, "<think>cut </thi", "cut </thi", "", []),
        (TAGGED, "Use <think>tags</think>.", "", "Use <think>tags</think>.", []),
        (TAGGED, tagged('{"a": "</tool_call>"}'), "", "", ['{"a": "</tool_call>"}']),
        (
            TAGGED,
            tagged('{"a": 1e999, "b": 0.10000000000000000001}'),
            "",
            "",
            ['{"a": 1e999, "b": 0.10000000000000000001}'],
        ),
        (TAGGED, tagged(json.dumps('{"a": 1}')), "", "", ['{"a": 1}']),
        (TAGGED, '<tool_call>{"arguments": {"a":1}, "name": "f"}</tool_', "", "", ['{"a":1}']),
        (TAGGED, '<tool_call>{"name": "f"}</tool_call>', "", "", ["{}"]),
        (TAGGED, f"{tagged('{')}\n{tagged()}", "", tagged("{"), ['{"a": 1}']),
        (replace(TAGGED, is_parallel=False), tagged() + tagged("{}"), "", "", ['{"a": 1}']),
        (OPEN, "hm\n</think>\nYes", "hm", "Yes", []),
        (SHAPED, f"<think>hm</think>\n{tagged()}\n{tagged()}", "hm", "", ['{"a": 1}'] * 2),
        (SHAPED, f"Answer {tagged()}", "", f"Answer {tagged()}", []),
        (BARE, '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", "", ['{"a": 1}']),
        (BARE, '{"name": "f"}', "", '{"name": "f"}', []),
        (BARE, 'Write {"name": "f", "parameters": {}}', "", 'Write {"name": "f", "parameters": {}}', []),
        (LABELLED, "<|channel>thought\n<channel|>Yes", "", "Yes", []),
    ],
)
def test_a_reply_is_split(form, text, reasoning, content, arguments):
    message = read(form, text)
    assert (message.reasoning, message.content) == (reasoning, content)
    assert [(each.index, each.name, each.arguments) for each in message.tool_calls] == [
        (index, "f", each) for index, each in enumerate(arguments)
    ]
    assert len({each.id for each in message.tool_calls}) == len(arguments)
    assert read(form, *text) == message


@pytest.mark.parametrize(
    "text",
    [
        tagged(name="unknown"),
        tagged("[1]"),
        tagged('{"a": NaN}'),
        tagged("{'a': 1}"),
        tagged('{"a": ' + "[" * 100 + "]" * 100 + "}"),
        tagged('{"a": ' + "[" * 10**4),
        tagged()[:-16],
        '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>',
        '<tool_call>{"name": ["f"]}</tool_call>',
        '<tool_call>{"name": "f"} and so on',
    ],
    ids=lambda text: text[12:60],
)
def test_a_call_that_does_not_parse_stays_text(text):
    assert read(TAGGED, f"So \n{text} ") == AssistantMessage(f"So \n{text} ", "", ())


def test_text_is_held_back_only_while_it_may_become_a_marker_or_a_call():
    reader = ReplyReader(TAGGED)
    assert reader.feed("<think>one </") == [Reasoning("one")]
    assert reader.feed("think>A <tool") == [Content("A")]
    assert AssistantMessage.join(reader.feed("_call> tag")).content == " <tool_call> tag"
    assert reader.feed(tagged()[:-1]) == []
    assert [part.name for part in reader.feed(">")] == ["f"]
    assert ReplyReader(ReplyFormat()).feed(" <think> ") == [Content(" <think> ")]


PIECES = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<", "\n", " ", "x", "{", "}", '"'),
    *(tagged(), '{"name": "f", "parameters": {}}', "<|channel>thought\n", "<channel|>"),
)


@settings(max_examples=300)
@given(st.sampled_from([TAGGED, BARE, OPEN, SHAPED, LABELLED]), st.lists(st.sampled_from(PIECES)), st.integers(1, 12))
def test_deltas_give_what_the_whole_text_gives(form, pieces, size):
    text = "".join(pieces)
    whole = AssistantMessage.join(ReplyReader(form).feed(text, is_last=True))
    assert read(form, *(text[start : start + size] for start in range(0, len(text), size))) == whole
    assert (whole.reasoning + whole.content).count("x") == text.count("x")
    if not whole.tool_calls and "think>" not in text and "channel" not in text and form is not OPEN:
        assert whole.content == text
