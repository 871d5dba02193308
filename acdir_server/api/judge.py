"""`/v1/judge`: its request, reply and route."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, field_validator

from acdir_server.api.chat import Message
from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.limits import check_count
from acdir_server.api.replies import Json, Reply
from acdir_server.api.reply_size import ROW_BYTES, check_reply_size
from acdir_server.api.request_ids import with_client_id
from acdir_server.api.request_parser import retry_count
from acdir_server.api.schemas import EXAMPLE_PROMPT, is_text_or_ids, openapi_body
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Result
from acdir_server.planner import Input, Raw
from acdir_server.settings import RequestSettings
from acdir_server.settings.in_force import JUDGING_SETTINGS

_TOKEN_BYTES = 50  # Of JSON, typically.
_EXAMPLE: dict[str, Any] = {
    "messages": [{"role": "user", "content": EXAMPLE_PROMPT}],
    "answers": ["12 + 30 = 42", "12 + 30 = 32"],
}

router = APIRouter()


def _describe(schema: dict[str, Any]) -> None:
    """Add an example to the request's schema, and take out the settings that judging refuses."""
    schema["examples"] = [_EXAMPLE]
    for name in RequestSettings.model_fields.keys() - JUDGING_SETTINGS:
        del schema["properties"][name]


class JudgeRequest(RequestSettings):
    model_config = ConfigDict(extra="ignore", json_schema_extra=_describe)

    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True, description="The chat that is answered.")
    prompt: str | list[int] | None = Field(
        None, description="In place of `messages`: text or token ids. No template is applied."
    )
    answers: list[str | list[int]] = Field(min_length=1, description="Each is text or token ids, without an end token.")

    # Both are checked manually: pydantic's union would report an error for every element of a long list.
    @field_validator("prompt", mode="wrap")
    @classmethod
    def _check_prompt(cls, given: Any, _: Any) -> Any:
        if not is_text_or_ids(given):
            raise ValueError("give one string, or one list of token ids")
        return given

    @field_validator("answers", mode="wrap")
    @classmethod
    def _check_answers(cls, given: Any, _: Any) -> Any:
        if not (isinstance(given, list) and given and all(map(is_text_or_ids, given))):
            raise ValueError("give a list of one or more answers, each a string or a list of token ids")
        return given

    def inputs(self) -> list[Input]:
        if self.messages is not None and self.prompt is None:
            return [[message.as_turn() for message in self.messages]]
        if self.prompt is not None and self.messages is None:
            return [Raw(self.prompt)]
        raise RequestError("Send either prompt or messages.", "prompt")

    def settings(self) -> RequestSettings:
        return RequestSettings.model_validate(self.named(RequestSettings))


class JudgeReply(Reply):
    id_prefix = "judge-acdir-"

    def __init__(self, body: JudgeRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        self._answer_tokens = sum(len(job.answer or ()) for job in jobs)
        super().__init__(body, jobs, config, len(jobs) * ROW_BYTES + self._answer_tokens * _TOKEN_BYTES)

    def whole(self, results: Sequence[Result]) -> Json:
        """Return the reply. `usage` counts the prompt once, and every answer."""
        results = sorted(results, key=lambda result: result.job.item_index)
        row = results[0].stats
        data = (
            {
                "index": result.job.item_index,
                "answer_score": result.judged.answer_score,
                "tokens": [{"token": each.token, "score": each.score} for each in result.judged.tokens],
                "acdir": result.stats,
            }
            for result in results
            if result.judged
        )
        usage = self._usage_object(row["prompt_tokens"] + self._answer_tokens, 0, row["cached_tokens"])
        return self._head("list") | {"data": data, "usage": usage}


@router.post("/v1/judge", openapi_extra=openapi_body(JudgeRequest))
async def judge(request: Request) -> Response:
    """Score answers that were written elsewhere."""
    context = Context.of(request)
    waiting = context.service.load().waiting
    reply = await context.parser.read(request, lambda data: _plan(context, data, waiting, retry_count(request)))
    reply.jobs = with_client_id(reply.jobs, request.scope)
    return submit(context, reply)


def _plan(context: Context, data: Mapping[str, Any], waiting: int, retries: int) -> JudgeReply:
    for name in ("stream", "stream_options", "trace_scores", "trace", "logprobs", "max_completion_tokens"):
        if data.get(name):
            raise RequestError(f"{name} does not apply to judging. Leave it out.", name, "unsupported_parameter")
    parser, options = context.parser, context.options
    body = JudgeRequest.model_validate(parser.checked_fields(data, JudgeRequest))
    (prompt,), settings = body.inputs(), body.settings()
    check_count(len(body.answers), "answers", "max_waiting_sequences", options, "answers")
    parser.refuse_overlong(prompt)
    parser.check_room(len(body.answers), waiting)
    reply = JudgeReply(body, context.planner.judging_jobs(prompt, body.answers, settings, retries), context.config)
    check_reply_size(reply.estimated_bytes, "answers' scores", "Send fewer answers at once", options, "answers")
    parser.warn_of_idle_fields(settings, reply.jobs[0].settings)
    return reply
