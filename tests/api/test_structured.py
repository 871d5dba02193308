"""Structured output, as the openai SDK and vLLM's clients ask for it."""

import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.api.harness import CHAT, chat_body, error_of, text_of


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
