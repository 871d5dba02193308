"""What a request may demand of its reply's form, in OpenAI's words and in vLLM's."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CONSTRAINT_CHARS = 2**15  # Every stats row repeats it.


def _parse_schema(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError("give a JSON schema, as an object or as its JSON text") from error


Schema = Annotated[dict[str, Any], BeforeValidator(_parse_schema)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class StructuredOutputs(BaseModel):
    """vLLM's field. Every other spelling is turned into it."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [
            each for each in (self.json_schema, self.json_object or None, self.regex, self.choice) if each is not None
        ]
        if len(given) != 1:
            raise ValueError("give exactly one of json, json_object, regex and choice")
        try:
            size = len(json.dumps(given[0], allow_nan=False, ensure_ascii=False).encode().decode())
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError("give plain JSON, with finite numbers and whole characters") from error
        if size > MAX_CONSTRAINT_CHARS:
            raise ValueError(f"it has {size} characters, and may have at most {MAX_CONSTRAINT_CHARS}. Shorten it")
        return self


class NamedSchema(BaseModel):
    """Its `name`, `description` and `strict` change nothing: the model is not shown it, and it always holds."""

    content: Schema | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('give both "type": "json_schema" and "json_schema": {"schema": {...}}, or neither')
        return self

    def as_structured_outputs(self) -> dict[str, Any] | None:
        if self.json_schema and self.json_schema.content is not None:
            return {"json": self.json_schema.content}
        return None if self.type == "text" else {"json_object": True}
