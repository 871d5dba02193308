"""Request bodies that the endpoints share: OpenAI's fields on top of ACDiR's settings."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from acdir_server.errors import RequestError
from acdir_server.planner import Input
from acdir_server.settings import RequestSettings

EXAMPLE_PROMPT = "Tom has 12 apples. He buys 30 more. How many apples does Tom have now?"


class StreamOptions(BaseModel):
    include_usage: bool | None = Field(None, description="End the stream with a chunk that holds `usage`.")


class GenerationRequest(RequestSettings):
    """The fields that all generating routes share. `fields.py` checks undeclared fields."""

    model_config = ConfigDict(extra="ignore")
    lists_tokens: ClassVar[bool] = False  # Whether the route's reply has a place for token ids.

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

    def echoed_prompts(self) -> list[Any]:
        """Return the prompts that the reply repeats."""
        return []

    def settings(self) -> RequestSettings:
        if self.stream and self.candidates > self.n:
            raise RequestError(
                "The best of several candidates is known only at the end. Leave out stream, or use max_tries.",
                "best_of",
                "unsupported_parameter",
            )
        if self.return_token_ids and not self.lists_tokens:
            raise RequestError(
                "This route returns no token ids. Use /v1/chat/completions or /v1/completions.",
                "return_token_ids",
                "unsupported_parameter",
            )
        return RequestSettings.model_validate(self.named(RequestSettings) | {"top_logprobs": self.alternatives()})


class TokenListingRequest(GenerationRequest):
    """A request whose reply can list its tokens: a chat or a completion."""

    lists_tokens = True

    return_tokens_as_token_ids: bool = Field(False, description="In `logprobs`, spell each token as `token_id:N`.")


def split_prompts(prompt: Any) -> list[Any]:
    """Return the `prompt` field as a list of prompts."""
    return prompt if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)) else [prompt]


def is_text_or_ids(given: Any) -> bool:
    return isinstance(given, str) or (isinstance(given, list) and all(type(each) is int for each in given))


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


def openapi_body(model: type[BaseModel]) -> dict[str, Any]:
    """Return a route's `openapi_extra`. Routes parse their own bodies, because `curl -d` labels JSON as a form."""
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
