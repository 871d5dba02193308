"""The body of a request to `/v1/responses`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from acdir_server.api.responses.input_items import STATELESS, InputItem, as_chat
from acdir_server.api.schemas import EXAMPLE_PROMPT, GenerationRequest
from acdir_server.api.unsupported_fields import Unsupported, check_neutral
from acdir_server.planner import Input
from acdir_server.settings import RequestSettings
from acdir_server.settings.constraints import ResponseFormat
from acdir_server.settings.tools import Function

_LOGPROBS = "Ask /v1/chat/completions for log-probabilities"
_CONTINUING = "To continue a final assistant message, give it the status incomplete"
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("previous_response_id", "conversation"), ((), STATELESS)),
    **dict.fromkeys(("store", "background"), ((False,), STATELESS)),
    "truncation": (("disabled",), "A prompt is never cut. Shorten input yourself"),
    "context_management": (([],), "A conversation is never compacted. Shorten input yourself"),
    "max_tool_calls": ((), "It limits built-in tools, and there are none. Use parallel_tool_calls"),
    "moderation": ((), "The server moderates nothing. Leave it out"),
    "n": ((1,), "A response has one answer. Ask /v1/chat/completions for several"),
    "logprobs": ((False,), _LOGPROBS),
    "top_logprobs": ((0,), _LOGPROBS),
    "continue_final_message": ((), _CONTINUING),
    "add_generation_prompt": ((), _CONTINUING),
}
_NEUTRAL_TOOL_OPTIONS = {"defer_loading": False, "async": False, "allowed_callers": ["direct"]}
_ENCRYPTED_REASONING = "reasoning.encrypted_content"  # It asks for reasoning that can be sent back, as ours can.


class FunctionTool(Function):
    """A tool as the Responses API spells it."""

    type: Literal["function"]


class NamedFunction(BaseModel):
    type: Literal["function"]
    name: str


class TextFormat(ResponseFormat):
    name: str | None = None


class TextOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    effort: SkipJsonSchema[Any] = None
    summary: Literal["auto"] | None = Field(None, description="Thoughts are returned whole, without a summary.")

    @field_validator("effort")
    @classmethod
    def _refuse_effort(cls, effort: Any) -> None:
        if effort is not None:
            raise ValueError("it is not supported. Give the template's own variables in chat_template_kwargs")


class ResponsesRequest(GenerationRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": EXAMPLE_PROMPT}]})

    input: list[InputItem] = Field(min_length=1, fail_fast=True, description="A text, or the conversation's items.")
    instructions: str | None = Field(None, description="A system message before the input.")
    max_output_tokens: int | None = Field(None, ge=1, description="The same as `max_tokens`, and wins over it.")
    text: TextOptions | None = Field(None, description="Its `format` is a `response_format`.")
    reasoning: ReasoningOptions | None = Field(None, description="Only `summary: auto`, which adds no summary.")
    include: list[str] = Field(default_factory=list, fail_fast=True, description=f"Only `{_ENCRYPTED_REASONING}`.")
    metadata: dict[str, str] = Field(default_factory=dict, max_length=16, description="Repeated in the response.")

    # Declared only so that they are refused, and not taken for another server's harmless fields.
    previous_response_id: SkipJsonSchema[Any] = None
    conversation: SkipJsonSchema[Any] = None
    store: SkipJsonSchema[Any] = None
    background: SkipJsonSchema[Any] = None
    truncation: SkipJsonSchema[Any] = None
    context_management: SkipJsonSchema[Any] = None
    max_tool_calls: SkipJsonSchema[Any] = None
    moderation: SkipJsonSchema[Any] = None
    logprobs: SkipJsonSchema[Any] = None
    continue_final_message: SkipJsonSchema[Any] = None
    add_generation_prompt: SkipJsonSchema[Any] = None

    @field_validator("input", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _text_as_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tools", mode="before", json_schema_input_type=list[FunctionTool])
    @classmethod
    def _nest_tools(cls, tools: Any) -> Any:
        return [_nested(tool, "tools") for tool in tools] if isinstance(tools, list) else tools

    @field_validator(
        "tool_choice", mode="before", json_schema_input_type=Literal["none", "auto", "required"] | NamedFunction
    )
    @classmethod
    def _nest_choice(cls, choice: Any) -> Any:
        if choice in ("none", "auto", "required"):
            return choice
        return _nested(choice, "choices other than none, auto and required")

    @field_validator("include")
    @classmethod
    def _check_include(cls, names: list[str]) -> list[str]:
        if others := [name for name in names if name != _ENCRYPTED_REASONING]:
            raise ValueError(f"{others[0]!r:.60} is not supported. Leave it out")
        return names

    def inputs(self) -> list[Input]:
        return [as_chat(self.instructions, self.input)]

    def alternatives(self) -> None:
        return None

    def settings(self) -> RequestSettings:
        for name in UNSUPPORTED:
            check_neutral(name, getattr(self, name), UNSUPPORTED)
        own = {"max_tokens": self.max_output_tokens, "response_format": self.text and self.text.format}
        return RequestSettings.model_validate(
            super().settings().named() | {name: value for name, value in own.items() if value}
        )


def _nested(given: Any, what: str) -> dict[str, Any]:
    """Return a tool or a named choice as the chat API spells it."""
    if not (isinstance(given, Mapping) and given.get("type") == "function" and "name" in given):
        raise ValueError(f'give {what} as {{"type": "function", "name": ...}}. No other type is supported')
    for key, neutral in _NEUTRAL_TOOL_OPTIONS.items():
        if given.get(key) not in (None, neutral):
            raise ValueError(f"{key} is not supported. Leave it out")
    function = {key: value for key, value in given.items() if key not in ("type", *_NEUTRAL_TOOL_OPTIONS)}
    return {"type": "function", "function": function}
