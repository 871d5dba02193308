"""The request fields for tool calls, in the format of OpenAI's chat API."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from acdir_server.settings.constraints import is_deeper

MAX_TOOLS = 512
MAX_TOOL_DEPTH = 64  # Of a tool's schema and of a call's arguments. Arguments come as text, past the body's limit.
_NAME = re.compile(r"[\w.:/-]{1,128}")
_OTHER_SCHEMA_KEYS = {"input_schema", "inputSchema", "schema", "arguments", "properties", "params"}


def check_name(name: Any) -> str:
    """Return a function's name. Templates write it without escapes, so it may hold no quote, bracket or space."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError("give a function a name of 1 to 128 letters, digits and _-.:/")
    return name


def plain_object(value: Any, what: str) -> dict[str, Any]:
    """Return a copy of a JSON object that has only JSON's own types."""
    if not isinstance(value, dict):
        raise ValueError(f"give {what} as a JSON object")
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except RecursionError:
        copy = None
    except (TypeError, ValueError) as error:
        raise ValueError(f"give {what} as plain JSON, with finite numbers") from error
    if copy is None or is_deeper(copy, MAX_TOOL_DEPTH):
        raise ValueError(f"{what} may nest at most {MAX_TOOL_DEPTH} levels deep. Use fewer")
    return dict(copy)


Name = Annotated[str, AfterValidator(check_name)]


class Function(BaseModel):
    """A tool's function. Further keys, such as the `return` that transformers writes, go to the chat template."""

    model_config = ConfigDict(extra="allow", frozen=True)

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = Field(None, description="A JSON schema of the arguments. Default: none.")
    strict: bool | None = Field(None, description="Hold a call to `parameters` under `tool_choice: auto` too.")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        function = plain_object(data, "a function")
        if function.get("parameters") is None and (keys := sorted(function.keys() & _OTHER_SCHEMA_KEYS)):
            raise ValueError(f"give the schema of the arguments as parameters, not as {keys[0]}")
        return function

    @field_validator("parameters")
    @classmethod
    def _check_is_object(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema and schema.get("type", "object") not in ("object", ["object"]):
            raise ValueError('arguments are named, so give a schema with "type": "object"')
        return schema


class Tool(BaseModel):
    model_config = ConfigDict(frozen=True)

    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _check_shape(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and (data.get("type", "function") != "function" or "function" not in data):
            raise ValueError('give each tool as {"type": "function", "function": {"name": ..., "parameters": ...}}')
        return data

    def as_json(self) -> dict[str, Any]:
        """Return the tool as chat templates take it."""
        given = self.function.model_dump()
        return {"type": self.type, "function": {key: value for key, value in given.items() if value is not None}}


class FunctionName(BaseModel):
    name: Name


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


def _check_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required" | NamedChoice():
            return choice
        case {"function": {"name": name}} if choice.get("type", "function") == "function":
            return NamedChoice(function=FunctionName(name=check_name(name)))
    raise ValueError('give none, auto, required or {"type": "function", "function": {"name": ...}}')


def _check_unique(tools: list[Tool]) -> list[Tool]:
    for name, count in Counter(tool.function.name for tool in tools).items():
        if count > 1:
            raise ValueError(f"{count} tools are named {name}. Give each its own name")
    return tools


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True), AfterValidator(_check_unique)]
ToolChoice = Annotated[Literal["none", "auto", "required"] | NamedChoice, BeforeValidator(_check_choice)]


def callable_functions(tools: Sequence[Tool], choice: ToolChoice) -> tuple[Function, ...]:
    """Return the functions that `tool_choice` lets the model call."""
    if isinstance(choice, NamedChoice):
        return tuple(tool.function for tool in tools if tool.function.name == choice.function.name)
    return () if choice == "none" else tuple(tool.function for tool in tools)
