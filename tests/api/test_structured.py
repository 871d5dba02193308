"""Structured output, as the openai SDK and vLLM's clients ask for it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Literal

import openai
import psutil
import pytest
from pydantic import BaseModel, Field

from tests.api.harness import CHAT, Server, chat_body, error_of, text_of, tiny_flags, wait_for

SLOW_TO_COMPILE = "(?i)" + r"[\s\S]" * 4000
WET = {"type": "object", "properties": {"wet": {"const": True}}, "required": ["wet"], "additionalProperties": False}


class Step(BaseModel):
    sign: Literal["plus", "minus"]


class Answer(BaseModel):
    steps: list[Step] = Field(max_length=1)
    value: int = Field(ge=0, le=999)


@pytest.fixture(scope="module")
def sdk(tiny_server):
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_sdk_parses_a_pydantic_model_also_from_a_stream(sdk):
    request = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "response_format": Answer}
    request |= {"max_tokens": 64, "temperature": 1, "seed": 1}
    parsed = sdk.chat.completions.parse(**request).choices[0].message.parsed
    with sdk.chat.completions.stream(**request) as stream:
        assert isinstance(parsed, Answer) and stream.get_final_completion().choices[0].message.parsed == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        sdk.chat.completions.parse(**request | {"max_tokens": 5})


def test_a_row_has_the_constraint_in_a_form_that_can_be_sent_again(tiny_server):
    reply = tiny_server.choice(guided_regex=r"\d{3}", max_tokens=16)
    again = tiny_server.choice(structured_outputs=reply["acdir"]["structured_outputs"], max_tokens=16)
    assert re.fullmatch(r"\d{3}", text_of(reply)) and text_of(again) == text_of(reply)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (
            {
                "guided_json": {
                    "allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
                }
            },
            "too large",
        ),
        ({"guided_choice": ["\ud800"], "stop": "a"}, "stop could break"),
    ],
)
def test_a_grammar_that_cannot_be_kept_gets_a_400(tiny_server, fields, reason):
    assert reason in error_of(tiny_server.post(CHAT, chat_body(**fields)), 400)["message"]


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_object", "schema": WET},
        {"type": "json_schema", "name": "a", "strict": True, "schema": WET},
        {"type": "json_schema", "json_schema": WET},
        {"type": "json_object", "json_schema": {"schema": WET}},
    ],
)
def test_a_schema_holds_wherever_response_format_has_it(tiny_server, response_format):
    assert json.loads(text_of(tiny_server.choice(response_format=response_format, max_tokens=32))) == {"wet": True}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"schema": WET}},
        {"response_format": {"properties": WET["properties"]}},
        {"response_format": {"type": "json_object", "value": WET}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "parameters": WET}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": WET}, "schema": {"type": "null"}}},
        {"guided_json": {"name": "a", "schema": WET}},
    ],
)
def test_a_misplaced_schema_is_never_dropped(tiny_server, fields):
    assert "schema" in error_of(tiny_server.post(CHAT, chat_body(**fields)))["message"]


def grammar_processes(server):
    """The forks, without the process that they are forked from."""
    return [fork for child in psutil.Process(server.process.pid).children() for fork in child.children()]


@pytest.mark.slow
def test_a_costly_form_is_cut_off_and_nobody_waits_for_it(tiny_server):
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(tiny_server.post, CHAT, chat_body(guided_regex=".*" * 16000))
        wait_for(lambda: grammar_processes(tiny_server))
        assert text_of(tiny_server.choice(guided_choice=["yes"], max_tokens=4)) == "yes"
        assert tiny_server.choice(max_tokens=1) and not refused.done()
        assert "too complex to compile in 2 s" in error_of(refused.result())["message"]


def test_a_hang_up_ends_the_compile(tiny_server):
    def is_compiling():
        with suppress(psutil.NoSuchProcess):
            return [each for each in grammar_processes(tiny_server) if sum(each.cpu_times()[:2]) > 0.2]

    with tiny_server.pending(chat_body(guided_regex=SLOW_TO_COMPILE)):
        (fork,), spent = wait_for(is_compiling), []
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: spent.append(sum(fork.cpu_times()[:2])))
    assert max(spent, default=0) < 1.5


def test_a_form_that_is_costly_only_at_a_later_token_gets_a_400_too(tiny_server):
    reply = tiny_server.post(CHAT, chat_body(guided_regex="[ab][cd]((a{1000}){1000}){1000}", n=4, max_tokens=16))
    assert re.search("finding its next token|too complex", error_of(reply)["message"])
    tiny_server.wait_idle()


@pytest.mark.slow
@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_compiles_end_with_the_server(tmp_path, end):
    with Server(tmp_path, *tiny_flags(tmp_path), "--drain_timeout_s", 0) as server, ExitStack() as clients:
        for _ in range(40):  # 80 s of work.
            clients.enter_context(server.pending(chat_body(guided_regex=SLOW_TO_COMPILE)))
        wait_for(lambda: grammar_processes(server))
        (parent,) = psutil.Process(server.process.pid).children()
        getattr(server.process, end)()
        assert server.process.wait(20) == (0 if end == "terminate" else -9)
        with suppress(psutil.NoSuchProcess):  # It outlives its forks.
            wait_for(lambda: parent.status() == psutil.STATUS_ZOMBIE, 20)
