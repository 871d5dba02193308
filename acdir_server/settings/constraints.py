"""The request fields for structured outputs, in OpenAI's and vLLM's formats."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CONSTRAINT_CHARS = 2**15  # Every stats row repeats the constraint.
_MAX_DEPTH = 124  # llguidance's limit. A schema sent as a string escapes the request body's depth limit.
# Any of these makes an object a schema, rather than a wrapper around one.
_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_LABELS = {"name", "description", "strict"}


def _parse_schema(value: Any) -> Any:
    if isinstance(value, str) and len(value) > 16 * MAX_CONSTRAINT_CHARS:  # Indentation does not count in the limit.
        raise ValueError(f"it has {len(value)} characters, and may have at most {MAX_CONSTRAINT_CHARS}. Shorten it")
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError("give a JSON schema, as an object or as its JSON text") from error


def is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper(each, levels - 1) for each in children)


Schema = Annotated[dict[str, Any], BeforeValidator(_parse_schema)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class StructuredOutputs(BaseModel):
    """vLLM's `structured_outputs` field. All other spellings are converted to this one."""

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
        if is_deeper(self.json_schema, _MAX_DEPTH):
            raise ValueError(f"it nests deeper than {_MAX_DEPTH} levels. Flatten it")
        keys = (self.json_schema or {}).keys()
        if "json_schema" in keys or ("schema" in keys and not keys & _KEYWORDS):
            raise ValueError('give the schema itself, without a "schema" or "json_schema" key around it')
        return self


def _known_keys(data: Any, known: set[str]) -> Any:
    """Reject keys outside `known`, since they may hold a schema that would be dropped silently."""
    if isinstance(data, dict) and (others := [key for key in data if key not in known and data[key] is not None]):
        raise ValueError(
            f"{others[0]!r:.60} is not a key here. Write "
            '{"type": "json_schema", "json_schema": {"schema": {...}}} for a schema'
        )
    return data


class NamedSchema(BaseModel):
    """OpenAI's `json_schema` object. `name`, `description` and `strict` are ignored; the schema is always enforced."""

    content: Schema | None = Field(None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_schema(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("schema") is not None:
            return data
        if isinstance(data, dict) and data.keys() & _KEYWORDS:
            return {"schema": data}
        return _known_keys(data, _LABELS)


class ResponseFormat(BaseModel):
    """OpenAI's `response_format`. `schema` may also sit beside `type`, as in llama.cpp and the Responses API."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    content: Schema | None = Field(None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        return _known_keys(data, {"type", "json_schema", "schema", *_LABELS})

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_schema = self.json_schema is not None or self.content is not None
        if self.type == ("text" if has_schema else "json_schema"):
            raise ValueError('give both "type": "json_schema" and "json_schema": {"schema": {...}}, or neither')
        inner = self.json_schema and self.json_schema.content
        if inner is not None and self.content not in (None, inner):
            raise ValueError("it has two schemas. Keep the one in json_schema")
        return self

    def as_structured_outputs(self) -> dict[str, Any] | None:
        for schema in (self.json_schema and self.json_schema.content, self.content):
            if schema is not None:
                return {"json": schema}
        return None if self.type == "text" else {"json_object": True}
