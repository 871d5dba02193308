"""`/v1/completions`: its request, reply and route."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, cast

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, SkipValidation, field_validator

from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.replies import Json, ReplyBuilder, finite_logprob
from acdir_server.api.schemas import EXAMPLE_PROMPT, TokenListingRequest, is_text_or_ids, openapi_body, split_prompts
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Result, TokenLogprob
from acdir_server.planner import Input, Raw

router = APIRouter()

Masks = dict[Literal["masks"], int]


class CompletionRequest(TokenListingRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": EXAMPLE_PROMPT, "max_tokens": 16}]})

    prompt: str | list[str] | list[int] | list[list[int]] = Field(
        description="Text, token ids, or a list of either. No template is applied."
    )
    suffix: str | None = Field(
        None,
        description="Text after the reply, whose length the server finds up to `max_tokens`, or `gen_length` fixes.",
    )
    canvas: SkipValidation[list[str | list[int] | Masks] | None] = Field(  # The planner checks it.
        None, description='What follows the prompt: texts, lists of ids and holes such as `{"masks": 3}`.'
    )
    echo: bool = Field(False, description="Put the prompt before the reply's text.")
    logprobs: int | None = Field(
        None, ge=0, le=20, description="Return log-probabilities, with this many alternatives for each token."
    )

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _check_prompt(cls, prompt: Any, _: Any) -> Any:
        # Checked manually: pydantic's union would report every element of a long list once for each member type.
        prompts = split_prompts(prompt)
        if not prompts or not all(map(is_text_or_ids, prompts)):
            raise ValueError("give a string, a list of token ids, or a list of either")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value

    def inputs(self) -> list[Input]:
        return [Raw(prompt, self.suffix, cast(Any, self.canvas)) for prompt in split_prompts(self.prompt)]

    def echoed_prompts(self) -> list[Any]:
        return list(split_prompts(self.prompt)) if self.echo else []

    def alternatives(self) -> int | None:
        if self.logprobs is None and not self.top_logprobs:
            return None
        if self.echo:
            raise RequestError(
                "Prompt likelihoods (echo with logprobs) are not supported: scoring needs to know where the context "
                "ends, which this request does not say. Use /v1/loglikelihood, as the model `acdir` of acdir-lm-eval "
                "does.",
                "echo",
                "unsupported_parameter",
            )
        return self.top_logprobs or self.logprobs


class CompletionReply(ReplyBuilder):
    id_prefix = "cmpl-acdir-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        super().__init__(body, jobs, config)
        self._echoed = body.echoed_prompts()
        self._spells_ids = body.return_tokens_as_token_ids
        # For each choice: the number of characters decoded so far, and a decoder that holds a partial character.
        self._lengths: dict[int, int] = defaultdict(int)
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def _echo(self, job: Job) -> str:
        if not self._echoed:
            return ""
        index = job.item_index // job.settings.candidates
        if not isinstance(self._echoed[index], str):  # Decode a prompt once for all its choices.
            self._echoed[index] = self.tokenizer.decode(self._echoed[index], skip_special=False)
        return str(self._echoed[index])

    def _whole_text(self, result: Result) -> Json:
        return {"text": self._echo(result.job) + result.text} | _fills(result)

    def _last_choice(self, result: Result) -> Json:
        return super()._last_choice(result) | _fills(result)

    def _opening(self, job: Job) -> Json | None:
        return {"text": self._echo(job)} if self._echoed else None

    def _piece(self, job: Job, text: str | None) -> Json:
        return {"text": text or ""}

    def _logprobs(self, job: Job, logprobs: Sequence[TokenLogprob]) -> Json:
        return {
            "tokens": [self._name(each.token_id) for each in logprobs],
            "token_logprobs": [finite_logprob(each.logprob) for each in logprobs],
            "top_logprobs": [
                {
                    self._name(token): finite_logprob(value)
                    for token, value in [*each.top, (each.token_id, each.logprob)]
                }
                for each in logprobs
            ],
            "text_offset": [self._next_offset(job, each.token_id) for each in logprobs],
        }

    def _next_offset(self, job: Job, token_id: int) -> int:
        """Return the token's character offset from the start of the prompt, and advance past the token."""
        start = self._lengths[job.item_index]
        if token_id not in self.tokenizer.special_ids:
            text = self._decoders[job.item_index].decode(self.tokenizer.token_bytes(token_id))
            self._lengths[job.item_index] += len(text)
        return job.prompt.chars + start

    def _name(self, token_id: int) -> str:
        """Return the token's key in `top_logprobs`. Tokens that are not valid UTF-8 get distinct keys too."""
        raw = b"" if self._spells_ids else self.tokenizer.token_bytes(token_id)
        try:
            return raw.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _fills(result: Result) -> Json:
    return {} if result.fills is None else {"fills": result.fills}


@router.post("/v1/completions", openapi_extra=openapi_body(CompletionRequest))
async def completions(request: Request) -> Response:
    """Continue raw prompts, or fill the hole before a suffix, or the holes of a canvas."""
    context = Context.of(request)
    body, jobs = await context.parser.plan(request, CompletionRequest, context.service.load().waiting)
    return submit(context, CompletionReply(body, jobs, context.config))
