"""Tool calls and reasoning over HTTP, with the openai SDK."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.api.harness import CHAT, COMPLETIONS, Server, chat_body, error_of
from tests.calling import ADD, CALLING_TEXT, PICK, exchange, named, tool, write_calling_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = write_calling_model(tmp_path_factory.mktemp("caller"))
    with Server(folder, "--ckpt_path", folder, "--reasoning_parser", "qwen3") as running:
        yield running


@pytest.fixture(params=["plain", "streamed"])
def ask(request, caller):
    """Return a function that gives a request's choices, as the SDK puts them together."""

    def choices(messages="Add them.", **fields):
        body = chat_body(messages, **{"tools": [ADD], **fields})
        if request.param == "plain":
            return client.chat.completions.create(**body).choices
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**body, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices

    with openai.OpenAI(base_url=f"{caller.url}/v1", api_key="none", max_retries=0) as client:
        yield choices


def arguments_of(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls or ()]


def test_a_loop_of_calls_results_and_an_answer(ask):
    choice, other = ask(n=2)
    message = choice.message
    assert (choice.finish_reason, message.content) == ("tool_calls", "Let me add.")
    assert message.reasoning_content == message.reasoning == "Two sums."
    assert arguments_of(choice) == arguments_of(other) == [{"a": 12, "b": 30}, {"a": 1, "b": 2}]
    calls = [*message.tool_calls, *other.message.tool_calls, *ask()[0].message.tool_calls]
    assert len({call.id for call in calls}) == 6 and {call.type for call in calls} == {"function"}
    results = [{"role": "tool", "tool_call_id": call.id, "content": "42"} for call in message.tool_calls]
    (last,) = ask([{"role": "user", "content": "Add them."}, message.model_dump(), *results])
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "It is forty-two.", None)


def test_tool_choice_and_parallel_tool_calls(ask):
    assert arguments_of(ask(parallel_tool_calls=False)[0]) == [{"a": 12, "b": 30}]
    for fields in ({"tool_choice": "none"}, {"tools": [PICK]}):
        (choice,) = ask(**fields)
        assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
        assert choice.message.content == CALLING_TEXT.partition("</think>\n\n")[2]
    (choice,) = ask(tools=[ADD, tool("now")], tool_choice=named("now"))
    assert (choice.finish_reason, arguments_of(choice), choice.message.content or None) == ("tool_calls", [{}], None)


def test_a_cut_reply_keeps_its_whole_calls_and_says_length(ask):
    (choice,) = ask(max_tokens=9)
    assert (choice.finish_reason, choice.message.content) == ("length", "Let me add.\n<tool_ca")
    assert arguments_of(choice) == [{"a": 12, "b": 30}]


@pytest.mark.parametrize(("is_on", "reasoning"), [(True, "Two sums."), (False, None)])
def test_thoughts_follow_the_template(ask, is_on, reasoning):
    (choice,) = ask(extra_body={"chat_template_kwargs": {"enable_thinking": is_on}})
    assert getattr(choice.message, "reasoning_content", None) == reasoning
    assert choice.message.content.strip() == "Let me add."


def test_a_prefilled_thought_is_continued(ask):
    (choice,) = ask([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "<think>"}])
    assert (choice.message.reasoning, choice.message.content) == ("Two sums.", "Let me add.")


def test_tokenize_counts_what_a_chat_reads(caller):
    messages = exchange()
    messages[1] |= {"reasoning_content": None, "reasoning": "A sum."}
    tokens = caller.ask("/tokenize", chat_body(messages, tools=[ADD]))["tokens"]
    assert len(tokens) == caller.chat(messages, tools=[ADD])["usage"]["prompt_tokens"]
    text = caller.ask("/detokenize", {"tokens": tokens})["prompt"]
    assert all(each in text for each in (json.dumps(ADD), "A sum.", '{"a": 12, "b": 30}', "<tool_response>42"))


def test_the_stats_file_counts_tools_and_holds_none_of_their_text(caller):
    row = caller.choice(tools=[tool("secret_name")], tool_choice=named("secret_name"))["acdir"]
    expected = {"tool_count": 1, "tool_choice": "function", "parallel_tool_calls": False, "reasoning_parser": "qwen3"}
    assert caller.rows(request_id=row["request_id"], **expected)
    assert "secret" not in caller.stats_path.read_text() + caller.log()


BEGUN_CALL = [exchange()[0], {"role": "assistant", "content": '<tool_call>\n{"name": "add", '}]


@pytest.mark.parametrize(
    ("path", "body", "told"),
    [
        (CHAT, chat_body(tool_choice="required"), "requires a call, and tools has no such function"),
        (CHAT, chat_body(tools=[ADD], tool_choice=named("sub")), "names sub"),
        (CHAT, chat_body(tools=[ADD], tool_choice="required", min_tokens=2), "min_tokens could break"),
        (CHAT, chat_body(BEGUN_CALL, tools=[ADD], tool_choice="required"), "begins a tool call"),
        (CHAT, chat_body(exchange()[:2]), "Add a message with the role tool"),
        (CHAT, chat_body(tools=[tool("f", {"a": {"$ref": "#/$defs/gone"}}, strict=True)]), "parameters of f"),
        (CHAT, chat_body(tools=[tool("f", description="long " * 10**4)]), "takes more than 8192"),
        (CHAT, chat_body(exchange(arguments={"a": "long " * 10**4})), "takes more than 8192"),
        (CHAT, chat_body(tools=[tool("f", {"a": json.loads("[" * 70 + "]" * 70)})]), "--max_json_depth"),
        (CHAT, chat_body(tools=[tool("f", {"a": {"enum": [0] * 20000}})]), "at most 16384"),
        (COMPLETIONS, {"prompt": "Go", "tools": [ADD]}, "Only a chat has tools"),
        ("/tokenize", {"prompt": "Go", "tools": [ADD]}, "Only a chat has tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused(caller, path, body, told):
    assert told in error_of(caller.post(path, body))["message"]
