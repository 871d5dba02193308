"""Request bodies that the endpoints share: OpenAI's fields on top of ACDiR's settings."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from acdir_server.errors import RequestError
from acdir_server.planner import Input, Raw
from acdir_server.settings import RequestSettings

TokenIds = Annotated[list[Annotated[int, Field(strict=True, ge=0, lt=2**31)]], Field(fail_fast=True)]
_EXAMPLE = "Tom has 12 apples. He buys 30 more. How many apples does Tom have now?"


class TextPart(BaseModel):
    type: Literal["text"] = "text"
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = Field(
        None,
        validation_alias=AliasChoices("reasoning_content", "reasoning"),
        description="Passed to the chat template.",
    )

    def as_turn(self) -> dict[str, str]:
        reasoning = {} if self.reasoning_content is None else {"reasoning_content": self.reasoning_content}
        return {"role": self.role, "content": str(self.content or ""), **reasoning}

    @model_validator(mode="before")
    @classmethod
    def _refuse_tools(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and (
            data.get("role") in ("tool", "function") or data.get("tool_calls") or data.get("function_call")
        ):
            raise ValueError("ACDiR has no tool calls. Leave out tool messages and tool calls")
        return data

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> str | None:
        if isinstance(content, list):
            return "\n".join(text for text in map(_part_text, content) if text)
        if not isinstance(content, str | None):
            raise ValueError("give a string, a list of text parts, or null")
        return content


def _part_text(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
    if kind not in ("text", "input_text", "output_text"):
        raise ValueError(f"this model reads text only, not images, audio or files. Leave out the {kind!r:.40} part")
    text = part.get("text", 0) if isinstance(part, Mapping) else part
    if not isinstance(text, str | None):
        raise ValueError('give each part as {"type": "text", "text": "..."}')
    return text or ""


class StreamOptions(BaseModel):
    include_usage: bool | None = Field(None, description="End the stream with a chunk that holds `usage`.")


class GenerationRequest(RequestSettings):
    """The fields that chat and completion requests share. `fields.py` checks undeclared fields."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = Field(None, description="Any name. Replies name the served model.")
    max_completion_tokens: int | None = Field(None, description="The same as `max_tokens`, and wins over it.")
    stream: bool = Field(False, description="Send the reply as server-sent events.")
    stream_options: StreamOptions | None = Field(None, description="`include_usage` ends a stream with `usage`.")

    @model_validator(mode="before")
    @classmethod
    def _newer_name_wins(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and (newer := data.get("max_completion_tokens")) is not None:
            return data if isinstance(newer, int) and newer < 0 else {**data, "max_tokens": newer}
        return data

    def inputs(self) -> list[Input]:
        raise NotImplementedError

    def alternatives(self) -> int | None:
        """Return the number of top logprobs for each token, or None if logprobs are off."""
        raise NotImplementedError

    def settings(self) -> RequestSettings:
        if self.stream and self.candidates > self.n:
            raise RequestError(
                "The best of several candidates is known only at the end. Leave out stream, or use max_tries.",
                "best_of",
                "unsupported_parameter",
            )
        return RequestSettings.model_validate(self.named(RequestSettings) | {"top_logprobs": self.alternatives()})


class ChatRequest(GenerationRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": [{"role": "user", "content": _EXAMPLE}]}]})

    messages: list[Message] = Field(
        min_length=1, fail_fast=True, description="The chat. A final assistant message is continued."
    )
    logprobs: bool = Field(False, description="Return each token's log-probability as of its last commit.")

    def inputs(self) -> list[Input]:
        return [[message.as_turn() for message in self.messages]]

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": _EXAMPLE, "max_tokens": 16}]})

    prompt: str | list[str] | list[int] | list[list[int]] = Field(
        description="Text, token ids, or a list of either. No template is applied."
    )
    suffix: str | None = Field(None, description="Text after the reply: exactly `max_tokens` masks lie between.")
    echo: bool = Field(False, description="Put the prompt before the reply's text.")
    logprobs: int | None = Field(
        None, ge=0, le=20, description="Return log-probabilities, with this many alternatives for each token."
    )

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _check_prompt(cls, prompt: Any, _: Any) -> Any:
        # Checked manually: pydantic's union would report every element of a long list once for each member type.
        prompts = split_prompts(prompt)
        if not prompts or not all(isinstance(each, str) or is_ids(each) for each in prompts):
            raise ValueError("give a string, a list of token ids, or a list of either")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value

    def inputs(self) -> list[Input]:
        return [Raw(prompt, self.suffix) for prompt in split_prompts(self.prompt)]

    def alternatives(self) -> int | None:
        if self.logprobs is None and not self.top_logprobs:
            return None
        if self.echo:
            raise RequestError(
                "Prompt likelihoods (echo with logprobs) are not supported: a diffusion model has no left-to-right "
                "likelihood, and its estimate needs to know where the context ends, which this request does not say. "
                "Use /v1/loglikelihood, as the model `acdir` of acdir-lm-eval does.",
                "echo",
                "unsupported_parameter",
            )
        return self.top_logprobs or self.logprobs


def split_prompts(prompt: Any) -> list[Any]:
    """Return the `prompt` field as a list of prompts."""
    return prompt if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)) else [prompt]


def is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(each) is int for each in prompt)


class TokenizeRequest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": _EXAMPLE}]})

    prompt: str | None = Field(None, description="Text, in which special-token strings are honoured.")
    add_special_tokens: bool = Field(False, description="Add what `/v1/completions` puts around a `prompt`.")
    messages: list[Message] | None = Field(
        None, fail_fast=True, description="In place of `prompt`: a chat, tokenised as a chat request would be."
    )
    add_generation_prompt: bool | None = Field(
        None, description="Close every turn, and open the reply or not. Default: as in a chat request."
    )
    continue_final_message: bool | None = Field(None, description="Whether a final assistant message stays open.")

    def generation_prompt(self) -> bool | None:
        """Return `add_generation_prompt` as `chat_prompt` takes it, where None continues an assistant message."""
        if not self.continue_final_message:
            is_open = self.add_generation_prompt is None and self.continue_final_message is None
            return None if is_open else self.add_generation_prompt is not False
        if self.add_generation_prompt or not self.messages or self.messages[-1].role != "assistant":
            raise RequestError(
                "continue_final_message needs a final assistant message, and no add_generation_prompt. Leave one out.",
                "continue_final_message",
            )
        return None


class DetokenizeRequest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [40, 41, 42]}]})

    tokens: TokenIds


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error
