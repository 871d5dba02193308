"""Tool calls and thoughts through the library, and the grammar that holds them."""

import datetime
import enum
import json
import pickle
from dataclasses import replace
from typing import Literal

import jsonschema
import pytest
from openai import pydantic_function_tool
from pydantic import BaseModel, Field, TypeAdapter

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Delta
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings
from acdir_server.text.grammar.cursor import GrammarCursor
from acdir_server.text.reply_reader import AssistantMessage
from tests.calling import ADD, BARE_TEMPLATE, DIGIT, PICK, named, tool, write_calling_model, write_tool_tokenizer
from tests.tiny import EOT


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "llada2"])
def test_a_model_with_random_weights_makes_a_valid_call(family_engine, family):
    asked = {"tools": [PICK], "tool_choice": named("pick"), "max_tokens": 96, "tokens_per_step": 8}
    result = family_engine(family).generate("Go", temperature=1.0, seed=1, **asked)
    (call,) = result.message.tool_calls
    assert (result.finish_reason, result.message.content, call.name) == ("stop", "", "pick")
    jsonschema.validate(json.loads(call.arguments), PICK["function"]["parameters"])


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Its markers are special tokens, so it needs no --reasoning_parser."""
    with Engine(write_calling_model(tmp_path_factory.mktemp("caller"), "special"), device="cpu") as engine:
        yield engine


def test_a_loop_of_call_result_and_answer(caller):
    messages = [{"role": "user", "content": "Add them."}]
    message = caller.generate(messages, tools=[ADD]).message
    assert (message.reasoning, message.content) == ("Two sums.", "Let me add.")
    assert [json.loads(call.arguments) for call in message.tool_calls] == [{"a": 12, "b": 30}, {"a": 1, "b": 2}]
    messages += [message.as_json(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "42"}]
    assert caller.generate(messages, tools=[ADD]).message == AssistantMessage("It is forty-two.", "", ())


def test_deltas_give_the_message_of_the_result_which_survives_pickling(caller):
    *deltas, result = caller.stream("Add them.", tools=[ADD])
    reader = result.job.reader()
    parts = [part for each in deltas if isinstance(each, Delta) for part in reader.feed(each.text)]
    assert AssistantMessage.join(parts + reader.close()) == result.message == pickle.loads(pickle.dumps(result)).message


def test_thoughts_come_before_a_form_and_before_a_required_call(caller):
    message = caller.generate(
        "Go", guided_choice=["yes"], logit_bias={caller.config.tokenizer.token_id("y"): 1}
    ).message
    assert message == AssistantMessage("yes", "Two sums.", ())
    (job,) = caller.planner.jobs(["Go"], RequestSettings(tools=[tool("now")], tool_choice=named("now")))
    (result,) = caller.run(
        [replace(job, grammar=caller.config.grammars.compile(pickle.loads(pickle.dumps(job.grammar))))]
    )
    assert result.message.reasoning == "Two sums."
    assert [(call.name, call.arguments) for call in result.message.tool_calls] == [("now", "{}")]


def test_a_call_that_runs_out_of_room_is_no_call(caller):
    asked = {"tools": [ADD], "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}
    result = caller.generate("Go", max_tokens=8, **asked)
    assert result.finish_reason == "length" and not result.message.tool_calls
    assert result.message.content == result.text and result.text.startswith('<tool_call>\n{"na')


def test_stop_ends_the_text_beside_a_strict_tool_and_spares_a_required_call(caller):
    result = caller.generate("Go", tools=[tool("now", strict=True)], stop=[" add"])
    assert (result.finish_reason, result.message.content) == ("stop", "Let me")
    result = caller.generate("Go", tools=[tool("now")], tool_choice=named("now"), stop=["now", "<tool_call>"])
    assert [call.name for call in result.message.tool_calls] == ["now"]
    with pytest.raises(RequestError, match="stop could break the form"):
        caller.generate("Go", tools=[ADD], stop=["}"], **JSON_REPLY)


def test_a_raw_prompt_takes_no_tools_and_its_reply_is_not_split(caller):
    with pytest.raises(RequestError, match="Only a chat has tools"):
        caller.generate(Raw("Go:"), tools=[ADD])
    result = caller.generate(Raw("Go:"))
    assert result.message.content == result.text and "Two sums." in result.text


def planner_of(folder, markers, reasoning_parser="qwen3", **changes):
    write_calling_model(folder)
    write_tool_tokenizer(folder, markers=markers, **changes)
    return Planner(EngineConfig(EngineOptions(ckpt_path=folder, reasoning_parser=reasoning_parser)))


@pytest.fixture(scope="module", params=["added", "text"])
def planner(request, tmp_path_factory):
    return planner_of(tmp_path_factory.mktemp("grammar"), request.param)


def admitted(planner, replies, **fields):
    """Return the replies that the request's grammar lets a model write to their end."""
    (job,) = planner.jobs(["Go"], RequestSettings(**fields))
    cursor, ids = GrammarCursor(job.grammar, [EOT]), [[*planner.config.tokenizer.encode(each), EOT] for each in replies]
    return [reply for reply, tokens in zip(replies, ids, strict=True) if cursor.take(0, tokens) == len(tokens)]


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


ONE, OTHER, WRONG = tagged("pick", {"n": 1}), tagged("now", {}), tagged("pick", {"n": 10})
TWO, THOUGHT = f"{ONE}\n{OTHER}", "<think>\nhm\n</think>\n\n"
REPLIES = [ONE, OTHER, TWO, THOUGHT + ONE, f"So\n{ONE}", "Text", "{}", THOUGHT + "{}", WRONG, tagged("gone", {})]
STRICT_PICK = {"function": PICK["function"] | {"strict": True}}
JSON_REPLY = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": "required"}, [ONE, OTHER, TWO, THOUGHT + ONE]),
        ({"tool_choice": "required", "parallel_tool_calls": False, **JSON_REPLY}, [ONE, OTHER, THOUGHT + ONE]),
        ({"tool_choice": named("pick")}, [ONE, THOUGHT + ONE]),
        ({"tool_choice": named("pick"), "chat_template_kwargs": {"enable_thinking": False}}, [ONE]),
        ({"tool_choice": "none", **JSON_REPLY}, ["{}", THOUGHT + "{}"]),
        (JSON_REPLY, [ONE, OTHER, TWO, THOUGHT + ONE, "{}", THOUGHT + "{}"]),
        ({"tools": [STRICT_PICK, tool("now")]}, REPLIES[:-2]),
    ],
)
def test_the_grammar_admits_what_was_asked_for(planner, fields, expected):
    assert admitted(planner, REPLIES, **{"tools": [PICK, tool("now")], **fields}) == expected


def test_thoughts_that_the_prompt_has_opened_must_be_closed(planner):
    replies, fields = ["a", "hm</think>a", "hm</think>b"], {"chat_template_kwargs": {"enable_thinking": True}}
    assert admitted(planner, replies, guided_regex="a", **fields) == ["hm</think>a"]


def test_a_strict_tool_does_not_stop_a_model_from_thinking_aloud(tmp_path):
    replies = [THOUGHT + "Text", THOUGHT + ONE, THOUGHT + WRONG]
    assert admitted(planner_of(tmp_path, "added", "none"), replies, tools=[STRICT_PICK]) == replies[:2]


def test_the_generic_prompt_forces_one_call_unless_several_are_allowed(tmp_path):
    planner, replies = planner_of(tmp_path, "text", template="{{ messages[-1].content }}"), [ONE, TWO, f"{TWO}\n"]
    asked = {"tools": [PICK, tool("now")], "tool_choice": "required"}
    assert admitted(planner, replies, **asked) == [ONE]
    assert admitted(planner, replies, **asked, parallel_tool_calls=True) == replies


def test_a_bare_call_is_a_whole_reply_and_comes_alone(tmp_path):
    planner, good = planner_of(tmp_path, "added", template=BARE_TEMPLATE), '{"name": "pick", "parameters": {"n": 1}}'
    replies = [good, "Text {}", good.replace("1", "10"), f"{good}\n{good}"]
    assert admitted(planner, replies, tools=[PICK], tool_choice="required") == [good]
    assert admitted(planner, replies, tools=[STRICT_PICK]) == [good, "Text {}"]


class Unit(enum.Enum):
    CELSIUS = "C"


class Place(BaseModel):
    """A place."""

    name: str = Field(max_length=8, description="Its name.")
    within: "Place | None" = None


class Forecast(BaseModel):
    place: Place = Field(description="Where.")
    day: datetime.date
    unit: Unit = Unit.CELSIUS
    detail: Literal["low", "high"] | None = None


def test_the_schemas_that_agent_libraries_send_are_enforced(planner):
    clashing = {"$defs": {"Place": {"const": 1}}, "properties": {"at": {"$ref": "#/$defs/Place"}}}
    schemas = {"loose": Forecast.model_json_schema(), "recursive": Place.model_json_schema(), "clash": clashing}
    tools = [{"function": {"name": name, "parameters": schema}} for name, schema in schemas.items()]
    tools += [pydantic_function_tool(Forecast, name="strict"), {"function": {"name": "bare"}}]
    place = {"name": "Oslo", "within": {"name": "Norway", "within": None}}
    least = {"place": place, "day": "2030-01-02"}
    good = [("loose", least), ("strict", least | {"unit": "C", "detail": None}), ("recursive", place)]
    good += [("clash", {"at": 1}), ("bare", {})]
    bad = [("loose", least | {"unit": "F"}), ("loose", least | {"extra": 1}), ("loose", least | {"day": "soon"})]
    bad += [("strict", least), ("recursive", {"name": "Much too long"}), ("clash", {"at": place}), ("bare", {"a": 1})]
    replies = [tagged(*each) for each in good + bad]
    assert admitted(planner, replies, tools=tools, tool_choice="required") == replies[: len(good)]


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_is_promised(planner):
    tools = [PICK, tool("tag", {"tags": {"type": "string", "pattern": "^(?!a)"}})]
    with pytest.raises(RequestError, match=r"in the parameters of tag, .*look-") as refusal:
        admitted(planner, [], tools=tools, tool_choice="required")
    assert refusal.value.param == "tools"
    assert admitted(planner, [ONE], tools=tools, tool_choice=named("pick")) == [ONE]
    assert admitted(planner, [reply := tagged("tag", {"tags": [1]})], tools=tools, **JSON_REPLY) == [reply]


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("minProperties", {"additionalProperties": DIGIT, "minProperties": 2}, '{"a": 1, "b": 2}', '{"a": 1, "a": 2}'),
        ("uniqueItems", {"properties": {"a": TypeAdapter(set[int]).json_schema()}}, '{"a": [1, 2]}', '{"a": [1, 1]}'),
        ("oneOf", {"properties": {"a": {"oneOf": [DIGIT, {"minimum": 5}]}}}, '{"a": 1}', '{"a": 7}'),
        ("not", {"properties": {"a": {"format": "colour", "not": {"const": ""}}}}, '{"a": "red"}', '{"a": ""}'),
    ],
)
def test_a_finished_call_is_checked_for_what_no_grammar_sees(planner, keyword, schema, good, bad):
    asked = RequestSettings(tools=[{"function": {"name": "f", "parameters": schema}}], tool_choice="required")
    cursor = GrammarCursor(planner.jobs(["Go"], asked)[0].grammar, [EOT])
    good, bad = (planner.config.tokenizer.encode(tagged("f", {}).replace("{}", each)) for each in (good, bad))
    assert cursor.take(0, good) == len(good)
    cursor.finish(good)
    for reply, is_cut in ((bad, False), (bad + good[:-30], True)):
        with pytest.raises(RequestError, match=rf"{keyword} .* in the arguments of f"):
            cursor.finish(reply, is_cut)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_a_call_that_never_ends_stays_text_and_says_that_it_was_cut(family_engine, family):
    engine, note = family_engine(family), tool("note", {"text": {"type": "string", "minLength": 99}, "n": DIGIT})
    *events, result = engine.stream("Go", tools=[note], tool_choice="required", max_tokens=72, tokens_per_step=8)
    assert (result.finish_reason, len(result.token_ids), result.message.content) == ("length", 72, result.text)
    assert result.text.startswith("<tool_call>") and not result.message.tool_calls
    assert "".join(each.text for each in events if isinstance(each, Delta)) == result.text


@pytest.mark.slow
def test_stop_ends_a_diffusion_reply_beside_a_strict_tool(family_engine):
    engine, asked = family_engine("sdar"), {"tools": [STRICT_PICK], "max_tokens": 16, "seed": 1}
    whole = engine.generate("Go", **asked).text
    stop = next(each for each in whole[1:] if each.isascii() and each != whole[0])
    result = engine.generate("Go", stop=[stop], **asked)
    assert (result.finish_reason, result.text) == ("stop", whole.partition(stop)[0])
