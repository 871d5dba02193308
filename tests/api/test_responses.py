"""`/v1/responses`. Every reply and event here is validated against the OpenAI SDK's own types."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.harness import QUESTION, RESPONSES, data_of, error_of, wait_for
from tests.api.scripted_actor import FAILING_SEED, call, say

EVENT = TypeAdapter(ResponseStreamEvent)
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ADD = {"type": "function", "name": "add", "description": "Add two numbers.", "parameters": NUMBERS}
EARLIER_CALL = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"}
CHAT_ADD = {"type": "function", "function": {key: value for key, value in ADD.items() if key != "type"}}


def respond(server, given, **fields):
    reply = server.ask(RESPONSES, {"input": given, **fields})
    Response.model_validate(reply, strict=True)
    return reply


def stream(server, given, **fields):
    text = server.post(RESPONSES, {"input": given, "stream": True, **fields}).text
    events = data_of(text)
    names = [line.removeprefix("event: ") for line in text.splitlines() if line.startswith("event: ")]
    assert [EVENT.validate_python(each, strict=True).type for each in events] == names, text
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert names[:2] == ["response.created", "response.in_progress"]
    return events


def summary(output):
    """Each item's type with its text, or with its name and arguments."""
    return [
        (item["name"], json.loads(item["arguments"])) if "name" in item else (item["type"], item["content"][0]["text"])
        for item in output
    ]


def replayed(events):
    """The output that a client builds from the deltas, checked against each event that ends a part of it."""
    output = []
    for each in events[2:-1]:
        kind = each["type"].removeprefix("response.")
        if kind == "output_item.added":
            output.append(item := each["item"])
        assert each["output_index"] == len(output) - 1 and each.get("item_id", item["id"]) == item["id"]
        if kind == "content_part.added":
            item["content"].append(each["part"])
        holder, key = (item["content"][0], "text") if item.get("content") else (item, "arguments")
        if kind.endswith(".delta"):
            holder[key] += each["delta"]
        elif kind == "output_item.done":
            item["status"] = each["item"]["status"]
            assert each["item"] == item
        elif kind.endswith(".done"):
            assert each.get("part", each)[key] == holder[key]
    return output


def test_the_demo_answers_as_it_does_in_chat(server):
    fields = {"temperature": 0, "max_tries": 1, "block_steps": 4}
    chat = server.chat([{"role": "system", "content": "Solve it."}, {"role": "user", "content": QUESTION}], **fields)
    reply = respond(server, QUESTION, instructions="Solve it.", metadata={"run": "7"}, **fields)
    assert summary(reply["output"]) == [("message", chat["choices"][0]["message"]["content"])]
    usage = reply["usage"]
    assert [usage[f"{name}_tokens"] for name in ("input", "output", "total")] == list(chat["usage"].values())
    assert (reply["status"], reply["metadata"], reply["acdir"]["block_steps"]) == ("completed", {"run": "7"}, 4)
    assert server.rows(request_id=reply["acdir"]["request_id"])


def test_the_grammar_holds_the_demo_to_a_format_and_to_a_named_call(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    form = {"type": "json_schema", "name": "pick", "schema": schema}
    quick = {"max_output_tokens": 64, "max_tries": 1, "remask_method": "actor_only"}
    reply = respond(server, "1 or 2?", text={"format": form | {"strict": True}}, **quick)
    assert json.loads(reply["output"][0]["content"][0]["text"])["a"] in (1, 2) and reply["text"] == {"format": form}
    named = {"tools": [ADD | {"parameters": schema}], "tool_choice": {"type": "function", "name": "add"}}
    reply = respond(server, "1 or 2?", **named, **quick)
    assert summary(reply["output"]) in ([("add", {"a": 1})], [("add", {"a": 2})]) and named.items() <= reply.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "fields", "expected", "status"),
    [
        ("é, then " * 6, {}, [("message", "é, then " * 6)], "completed"),
        ("", {}, [("message", "")], "completed"),
        ("<think>Hm.</think>Yes.", {}, [("reasoning", "Hm."), ("message", "Yes.")], "completed"),
        ("<think>Hm, hm.", {"max_output_tokens": 9}, [("reasoning", "Hm")], "incomplete"),
        ("Yes, yes.", {"max_output_tokens": 3}, [("message", "Yes")], "incomplete"),
        (
            f"First.\n{call('add', a=1, b=2)}\n{call('add', a=3, b=4)}",
            {"tools": [ADD]},
            [("message", "First."), ("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})],
            "completed",
        ),
        (call("add"), {"tools": [ADD], "tool_choice": "none"}, [("message", call("add"))], "completed"),
    ],
)
def test_plain_and_streamed_responses_hold_the_same_items(scripted, text, fields, expected, status):
    whole, events = respond(scripted, say(text), **fields), stream(scripted, say(text), **fields)
    last = events[-1]["response"]
    assert summary(whole["output"]) == summary(last["output"]) == expected and replayed(events) == last["output"]
    assert whole["status"] == last["status"] == last["output"][-1]["status"] == status
    assert events[-1]["type"] == f"response.{status}" and bool(last["incomplete_details"]) == (status == "incomplete")
    ids = [item[key] for each in (whole, last) for item in each["output"] for key in ("id", "call_id") if key in item]
    assert len(set(ids)) == len(ids)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "\n", "a é", call("add", a=1)]), max_size=6))
def test_any_reply_streams_to_its_plain_output(scripted, pieces):
    events = stream(scripted, asked := say("".join(pieces)), tools=[ADD])
    assert replayed(events) == events[-1]["response"]["output"]
    assert summary(events[-1]["response"]["output"]) == summary(respond(scripted, asked, tools=[ADD])["output"])


@pytest.mark.slow
def test_usage_counts_the_thoughts_and_the_cached_prefix(scripted):
    first, second = (respond(scripted, say("<think>Hm.</think>Yes."), cache_salt="usage")["usage"] for _ in range(2))
    assert (first["output_tokens"], first["output_tokens_details"]) == (22, {"reasoning_tokens": 18})
    assert first["input_tokens_details"]["cached_tokens"] == 0 < second["input_tokens_details"]["cached_tokens"]


@pytest.mark.slow
def test_resent_items_make_the_same_prompt_as_the_chat_would(scripted):
    text = f"<think>Hm.</think>Two calls.{call('add', a=1, b=2)}{call('add', a=3, b=4)}"
    output = respond(scripted, say(text), tools=[ADD])["output"]
    results = [(output[2]["call_id"], "3"), (output[3]["call_id"], [{"type": "input_text", "text": "7"}])]
    items = [{"role": "user", "content": [{"type": "input_text", "text": say(text)}]}, *output]
    items += [{"type": "function_call_output", "call_id": name, "output": result} for name, result in results]
    message = scripted.choice(say(text), tools=[CHAT_ADD])["message"]
    chat = [{"role": "user", "content": say(text)}, message]
    chat += [
        {"role": "tool", "tool_call_id": each["id"], "content": n}
        for each, n in zip(message["tool_calls"], "37", strict=True)
    ]
    rows = respond(scripted, items, tools=[ADD])["acdir"], scripted.choice(chat, tools=[CHAT_ADD])["acdir"]
    assert len({(row["prompt_tokens"], row["prompt_sha256"]) for row in rows}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("status", "opens_a_turn"), [(None, True), ("completed", True), ("incomplete", False)])
def test_a_final_assistant_message_is_continued_only_if_it_is_incomplete(scripted, status, opens_a_turn):
    chat = [{"role": "user", "content": say("")}, {"role": "assistant", "content": "So"}]
    count = scripted.ask("/tokenize", {"messages": chat, "add_generation_prompt": opens_a_turn or None})["count"]
    assert respond(scripted, [chat[0], chat[1] | {"status": status}])["usage"]["input_tokens"] == count


@pytest.mark.slow
def test_a_failed_stream_says_so_in_both_ways(scripted):
    *_, error, last = stream(scripted, say("a"), seed=FAILING_SEED)
    assert (error["type"], last["type"]) == ("error", "response.failed")
    assert last["response"]["error"]["message"] == error["message"]
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none", max_retries=0)
    with client, pytest.raises(openai.APIError, match="memory"):
        list(client.responses.create(model="any", input=say("a"), stream=True, extra_body={"seed": FAILING_SEED}))


def test_a_hang_up_cancels_the_work(server):
    with server.pending({"input": "a", "stream": True, "gen_length": 512, "ignore_eos": True, "seed": 77}, RESPONSES):
        server.wait_until(running=1)
    assert wait_for(lambda: server.rows(seed=77, gen_length=512))[0]["status"] == "cancelled"


@pytest.mark.slow
def test_neutral_values_pass(scripted):
    neutral = {"store": False, "background": False, "truncation": "disabled", "top_logprobs": 0, "tools": []}
    neutral |= {"include": ["reasoning.encrypted_content"], "reasoning": {"effort": None, "summary": "auto"}}
    neutral |= {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "previous_response_id": None}
    assert summary(respond(scripted, say("a"), **neutral)["output"]) == [("message", "a")]


@pytest.mark.parametrize(
    ("fields", "param", "told"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": {"id": "c"}}, "conversation", "stores no"),
        ({"store": True}, "store", "stores no"),
        ({"background": True}, "background", "stores no"),
        ({"truncation": "auto"}, "truncation", "never cut"),
        ({"prompt": {"id": "p"}}, "prompt", "not supported"),
        ({"n": 2}, "n", "one answer"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"include": ["message.output_text.logprobs"]}, "include", "not supported"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "chat_template_kwargs"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "medium"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, None, "two forms"),
        ({"tools": [{"type": "web_search"}]}, "tools", "No other type"),
        ({"tools": [ADD | {"defer_loading": True}]}, "tools", "defer_loading is not supported"),
        ({"tools": [ADD], "tool_choice": {"type": "allowed_tools"}}, "tool_choice", "No other type"),
        ({"tool_choice": "required"}, "tool_choice", "no such function"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "at least 1"),
        ({"input": [{"id": "msg_1"}]}, "input.0", "stores no"),
        ({"input": [{"type": "computer_call"}]}, "input.0", "function_call_output"),
        ({"input": [{"type": "function_call_output", "output": "1"}]}, "input.0", "call_id"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": {}}]}, "input.0", "as output"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input.0", "encrypted"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content", "text only"),
        ({"input": [{"role": "user", "content": "a"}] * 1025}, "input", "--max_messages"),
        ({"input": [EARLIER_CALL]}, "input", "Add its function_call_output"),
        ({"input": [EARLIER_CALL | {"arguments": "{"}]}, "input.0", "give arguments as a JSON object"),
        ({"input": " "}, "input", "empty"),
    ],
)
def test_what_is_not_supported_gets_a_400(server, fields, param, told):
    error = error_of(server.post(RESPONSES, {"input": say("a"), **fields}))
    assert error["param"] == param and told in error["message"]


VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "{}", "add", say("a")]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text"]), inner),
    max_leaves=3,
)
KINDS = st.sampled_from(["message", "function_call", "function_call_output", "reasoning"])
KEYS = ("content", "summary", "output", "call_id", "name", "arguments", "status", "tool_calls")
ITEMS = st.fixed_dictionaries(
    {"type": KINDS | VALUES, "role": st.sampled_from(["user", "assistant", "tool"])},
    optional=dict.fromkeys(KEYS, VALUES),
)


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(ITEMS | VALUES, max_size=2))
def test_any_items_get_an_answer_or_a_400(scripted, items):
    body = {"input": [{"role": "user", "content": say("a")}, *items], "max_output_tokens": 1}
    assert scripted.post(RESPONSES, body).status_code in (200, 400)
