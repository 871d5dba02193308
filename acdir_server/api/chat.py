"""`/v1/chat/completions`: its request, reply and route."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.replies import Json, ReplyBuilder, ending, finite_logprob, prompt_ids
from acdir_server.api.schemas import EXAMPLE_PROMPT, TokenListingRequest, openapi_body
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Result, TokenLogprob
from acdir_server.planner import Input
from acdir_server.text.reply_reader import AssistantMessage, ReplyReader

router = APIRouter()


class TextPart(BaseModel):
    type: Literal["text"] = "text"
    text: str


class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = Field(None, description="A JSON object, usually as text.")


class EarlierCall(BaseModel):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = Field(None, description="Passed to the chat template. `reasoning` is the same.")
    tool_calls: list[EarlierCall] | None = Field(None, fail_fast=True, description="The calls of an assistant message.")
    tool_call_id: str | None = Field(None, description="The call whose result a tool message holds.")

    def as_turn(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"content"}) | {"content": str(self.content or "")}

    @model_validator(mode="before")
    @classmethod
    def _check_spellings(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        if data.get("role") == "function" or data.get("function_call"):
            raise ValueError("function_call and the role function are not supported. Use tool_calls and the role tool")
        has_own = data.get("reasoning_content") is not None
        return data if has_own else {**data, "reasoning_content": data.get("reasoning")}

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


class ChatRequest(TokenListingRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": EXAMPLE_PROMPT}]}]}
    )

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


class ChatReply(ReplyBuilder):
    id_prefix = "chatcmpl-acdir-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        super().__init__(body, jobs, config)
        self._readers: dict[Job, ReplyReader] = {}  # Of the choices whose streams have begun.
        self._spells_ids = body.return_tokens_as_token_ids

    def whole(self, results: Sequence[Result]) -> Json:
        """Return the reply. vLLM's clients read a chat's `prompt_token_ids` beside the choices, in a chunk too."""
        return prompt_ids(self.jobs[0]) | super().whole(results)

    def _chunk(self, choices: list[Json]) -> Json:
        has_prompt = any("prompt_token_ids" in choice for choice in choices)
        return (prompt_ids(self.jobs[0]) if has_prompt else {}) | super()._chunk(choices)

    def _whole_choice(self, result: Result) -> Json:
        message = result.message
        choice = self._choice(result.job, {"message": message.as_json() | {"refusal": None}}, result.logprobs)
        return choice | ending(result, has_calls=bool(message.tool_calls))

    def _last_choice(self, result: Result) -> Json:
        choice = self._choice(result.job, self._piece(result.job, None, is_last=True), [])
        return choice | ending(result, has_calls=self._readers[result.job].call_count > 0)

    def _piece(self, job: Job, text: str | None, is_last: bool = False) -> Json:
        """Return a delta. The role goes in the first one, since benchmarks time any chunk as the first token."""
        is_first = job not in self._readers
        if is_first:
            self._readers[job] = job.reader()
        new = AssistantMessage.join(self._readers[job].feed(text or "", is_last))
        delta = {key: value for key, value in new.as_json().items() if value and key != "role"}
        if new.tool_calls:
            delta["tool_calls"] = [{"index": call.index, **call.as_json()} for call in new.tool_calls]
        if not delta and (is_first or text is not None):
            delta["content"] = ""
        return {"delta": {"role": "assistant", **delta} if is_first else delta}

    def _logprobs(self, job: Job, logprobs: Sequence[TokenLogprob]) -> Json:
        content = [
            self._token(each.token_id, each.logprob) | {"top_logprobs": [self._token(*other) for other in each.top]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token_id: int, logprob: float) -> Json:
        raw = self.tokenizer.token_bytes(token_id)
        name = f"token_id:{token_id}" if self._spells_ids else raw.decode(errors="replace")
        return {"token": name, "logprob": finite_logprob(logprob), "bytes": list(raw)}


@router.post("/v1/chat/completions", openapi_extra=openapi_body(ChatRequest))
async def chat_completions(request: Request) -> Response:
    """Answer a chat, or continue its final assistant message."""
    context = Context.of(request)
    body, jobs = await context.parser.plan(request, ChatRequest, context.service.load().waiting)
    return submit(context, ChatReply(body, jobs, context.config))
