"""`/v1/loglikelihood`: its request, reply and route."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, field_validator, model_validator

from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.limits import check_count
from acdir_server.api.official_fields import translate_official_fields
from acdir_server.api.replies import Json, Reply, finite_logprob
from acdir_server.api.reply_size import ROW_BYTES, check_reply_size
from acdir_server.api.request_ids import with_client_id
from acdir_server.api.request_parser import retry_count
from acdir_server.api.schemas import is_text_or_ids, openapi_body
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Likelihood, Result
from acdir_server.planner import Input, Raw
from acdir_server.settings import RequestSettings, ScoringSettings

MAX_MASKED_TOKENS = 2**25  # 1,024 continuations of 256 tokens, at the default 128 samples.
_LOGPROB_BYTES = 20
_EXAMPLE: list[Any] = [{"context": "12 + 30 =", "continuation": continuation} for continuation in (" 42", " 32")]

router = APIRouter()


class ScoringItem(BaseModel):
    context: str | list[int] = Field(description="Text or token ids. No template is applied. It may be empty.")
    continuation: str | list[int] = Field(description="The text or token ids to score.")
    masks: SkipValidation[list[list[int]] | None] = Field(  # The planner checks them.
        None, description="Lists of positions in the continuation. Each is masked in turn, and its tokens are scored."
    )

    @field_validator("context", "continuation", mode="wrap")
    @classmethod
    def _check(cls, given: Any, _: Any) -> Any:
        # Checked manually: pydantic's union would report an error for every element of a long list.
        if not is_text_or_ids(given):
            raise ValueError("give a string, or a list of token ids")
        return given

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_fields(cls, given: Any) -> Any:
        """Refuse the keys that were meant to change a score. Others, such as a caller's `id`, are ignored."""
        for name in given if isinstance(given, dict) else ():
            if name == "mask":
                raise ValueError("mask is not a field. Write masks")
            if name in ScoringSettings.model_fields:
                raise ValueError(f"{name} applies to all items. Give it beside items")
        return given


class LoglikelihoodRequest(ScoringSettings):
    model_config = ConfigDict(extra="ignore", json_schema_extra={"examples": [{"items": _EXAMPLE}]})

    items: list[ScoringItem] = Field(
        min_length=1,
        fail_fast=True,
        description="Each has a `context` and a `continuation`, as text or token ids, and may have `masks`.",
    )

    def inputs(self) -> list[Input]:
        return [Raw(part) for item in self.items for part in (item.context, item.continuation)]

    def settings(self) -> ScoringSettings:
        return ScoringSettings(**self.model_dump(include=set(ScoringSettings.model_fields)))


def _refuse_generation_settings(data: Mapping[str, Any]) -> None:
    if names := sorted(data.keys() & {"stream", *RequestSettings.model_fields} - ScoringSettings.model_fields.keys()):
        raise RequestError(f"{names[0]} does not apply to scoring. Leave it out.", names[0], "unsupported_parameter")


def _check_masked_tokens(jobs: Sequence[Job]) -> None:
    scorings = [job.scoring for job in jobs if job.scoring]
    total = sum(
        masks * len(ids) for each in scorings for masks, ids in zip(each.masks, each.continuations, strict=True)
    )
    if total > MAX_MASKED_TOKENS:
        raise RequestError(
            f"Items times samples times continuation tokens may be at most {MAX_MASKED_TOKENS}, and are {total} here. "
            "Send fewer items or masks at once, or lower samples.",
            "samples",
            "limit_exceeded",
        )


def _entry(likelihood: Likelihood) -> Json:
    entry = dict(vars(likelihood))
    if by_mask := entry.pop("token_logprobs"):
        entry["token_logprobs"] = [list(map(finite_logprob, logprobs)) for logprobs in by_mask]
    return entry


class LikelihoodReply(Reply):
    id_prefix = "score-acdir-"

    def __init__(self, body: LoglikelihoodRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        positions = sum(len(mask) for item in body.items for mask in item.masks or ())
        super().__init__(body, jobs, config, len(body.items) * ROW_BYTES + positions * _LOGPROB_BYTES)

    def whole(self, results: Sequence[Result]) -> Json:
        """Return the reply. Items with the same context share a stats row, and `usage` counts that context once."""
        data: list[Json] = [_entry(each) | {"acdir": result.stats} for result in results for each in result.likelihoods]
        rows = [result.stats for result in results]
        tokens = sum(row["prompt_tokens"] + row["scored_tokens"] for row in rows)
        usage = self._usage_object(tokens, 0, sum(row["cached_tokens"] for row in rows))
        return self._head("list") | {"data": sorted(data, key=lambda entry: entry["index"]), "usage": usage}


@router.post("/v1/loglikelihood", openapi_extra=openapi_body(LoglikelihoodRequest))
async def loglikelihood(request: Request) -> Response:
    """Score continuations of contexts."""
    context = Context.of(request)
    waiting = context.service.load().waiting
    body, jobs = await context.parser.read(request, lambda data: _plan(context, data, waiting, retry_count(request)))
    _check_masked_tokens(jobs)
    reply = LikelihoodReply(body, with_client_id(jobs, request.scope), context.config)
    check_reply_size(reply.estimated_bytes, "items' scores", "Send fewer items or masks", context.options, "items")
    return submit(context, reply)


def _plan(
    context: Context, data: Mapping[str, Any], waiting: int, retries: int
) -> tuple[LoglikelihoodRequest, list[Job]]:
    _refuse_generation_settings(translate_official_fields(data))
    body = LoglikelihoodRequest.model_validate(context.parser.checked_fields(data, LoglikelihoodRequest))
    for each in body.inputs():
        context.parser.refuse_overlong(each)
    context.parser.check_room(1, waiting)
    items = [(item.context, item.continuation, item.masks) for item in body.items]
    jobs = context.planner.scoring_jobs(items, body.settings(), retries)
    check_count(len(jobs), "different contexts", "max_waiting_sequences", context.options, "items")
    return body, jobs
