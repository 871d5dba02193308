"""`/v1/chat/completions`: its request, reply and route."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.replies import Json, ReplyBuilder, finite_logprob
from acdir_server.api.schemas import EXAMPLE_PROMPT, GenerationRequest, openapi_body
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Result, TokenLogprob
from acdir_server.planner import Input

router = APIRouter()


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


class ChatRequest(GenerationRequest):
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

    def __init__(self, body: GenerationRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        super().__init__(body, jobs, config)
        self._begun: set[Job] = set()

    def _whole_text(self, result: Result) -> Json:
        return {"message": {"role": "assistant", "content": result.text, "refusal": None}}

    def _piece(self, job: Job, text: str | None) -> Json:
        """Return a delta. The role goes in the first one, since benchmarks time any chunk as the first token."""
        if job not in self._begun:
            self._begun.add(job)
            return {"delta": {"role": "assistant", "content": text or ""}}
        return {"delta": {} if text is None else {"content": text}}

    def _logprobs(self, job: Job, logprobs: Sequence[TokenLogprob]) -> Json:
        content = [
            self._token(each.token_id, each.logprob) | {"top_logprobs": [self._token(*other) for other in each.top]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token_id: int, logprob: float) -> Json:
        raw = self.tokenizer.token_bytes(token_id)
        return {"token": raw.decode(errors="replace"), "logprob": finite_logprob(logprob), "bytes": list(raw)}


@router.post("/v1/chat/completions", openapi_extra=openapi_body(ChatRequest))
async def chat_completions(request: Request) -> Response:
    """Answer a chat, or continue its final assistant message."""
    context = Context.of(request)
    body, jobs = await context.parser.plan(request, ChatRequest, context.service.load().waiting)
    return submit(context, ChatReply(body, jobs, context.config))
