"""`/infill`: llama.cpp's route for the text at a cursor, which llama.vim calls."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.fim import EditorRequest
from acdir_server.api.official_fields import translate_official_fields
from acdir_server.api.replies import Json, Reply, ending
from acdir_server.api.reply_size import estimate_reply_bytes
from acdir_server.api.schemas import openapi_body
from acdir_server.api.wire import json_response
from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.length_search import LONGEST_HOLE
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Result, pick_best
from acdir_server.planner import Input, Planner, Raw
from acdir_server.settings import RequestSettings
from acdir_server.text.cursor_context import fit_context

router = APIRouter()

_SPARE_TOKENS = 8  # For FIM markers and the tokenizer's own special tokens.
_TUNES_LLAMA_CPP = "llama.vim always sends it. It has no effect."
# llama.cpp's names for the samplers, in the order in which they apply here, each with its settings.
_SAMPLERS = {
    "penalties": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    **{name: (name,) for name in ("temperature", "top_k", "top_p", "min_p")},
}


class ExtraText(BaseModel):
    text: str


class InfillRequest(EditorRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input_prefix": "So 12 + 30 =", "input_suffix": " in all."}]}
    )

    input_prefix: str = Field(description="The text before the cursor. Special-token strings stay text.")
    input_suffix: str = Field(description="The text after the cursor.")
    prompt: str = Field("", description="More text before the cursor, which follows `input_prefix`.")
    input_extra: list[ExtraText] = Field([], description="Texts of other files, which precede `input_prefix`.")
    n_predict: int = Field(-1, description="The same as `max_tokens`, and wins over it. 0 decodes nothing.")
    n_cmpl: int | None = Field(
        None, ge=1, description="The same as `n`, and wins over it. Above 1, the reply is a list."
    )
    n_indent: int = Field(0, ge=0, le=2**16, description="Cut the reply before a line with less indentation.")
    response_fields: list[str] = Field([], description="Return only these, such as `timings/predicted_n`.")
    samplers: list[Literal["penalties", "temperature", "top_k", "top_p", "min_p", "infill"]] | None = Field(
        None,
        fail_fast=True,
        description="Must list those that the request sets, in this order. `infill` has no effect.",
    )
    t_max_prompt_ms: float = Field(0, description=_TUNES_LLAMA_CPP)
    t_max_predict_ms: float = Field(0, description=_TUNES_LLAMA_CPP)
    cache_prompt: bool = Field(True, description=_TUNES_LLAMA_CPP)
    id_slot: int = Field(-1, description=_TUNES_LLAMA_CPP)

    def inputs(self) -> list[Input]:
        return [Raw(self.input_prefix + self.prompt, self.input_suffix, is_document=True)]

    def settings(self) -> RequestSettings:
        if self.stream:
            raise RequestError("/infill does not stream. Use /v1/fim/completions.", "stream", "unsupported_parameter")
        in_use = [sampler for sampler, names in _SAMPLERS.items() if any(map(self._is_on, names))]
        if self.samplers is not None and [each for each in self.samplers if each in in_use] != in_use:
            raise RequestError(
                f"samplers cannot turn off or reorder what the request sets: {', '.join(in_use)}. List these in this "
                "order, or leave samplers out.",
                "samplers",
                "unsupported_parameter",
            )
        return super().settings()

    def _is_on(self, name: str) -> bool:
        return bool(getattr(self, name) != RequestSettings.model_fields[name].default)


class _NothingToPredict(Exception):
    """llama.vim sends `n_predict: 0` to warm a cache, and does not read the reply."""


class _Fitter:
    """Cuts a body's texts to the context, as llama.cpp does: an editor does not know the model's limit."""

    def __init__(self, planner: Planner) -> None:
        self.has_cut = False
        self._planner = planner

    def __call__(self, data: Json) -> Json:
        data = translate_official_fields(data)
        body = InfillRequest.model_validate(data)
        config = self._planner.with_critic(body.critic).config
        if body.n_predict == 0:
            raise _NothingToPredict
        max_tokens = body.n_predict if body.n_predict > 0 else body.max_tokens
        reserved = min(max_tokens or LONGEST_HOLE, LONGEST_HOLE, config.context // 4)
        reserved = body.gen_length if "gen_length" in body.model_fields_set else reserved
        if config.card.block_causal:  # The last block is always whole.
            reserved += (config.defaults() | body.named(RequestSettings))["block_length"]
        extra, budget = [each.text for each in body.input_extra], max(config.context - reserved - _SPARE_TOKENS, 1)
        prefix, suffix, self.has_cut = fit_context(
            config.tokenizer, extra, body.input_prefix + body.prompt, body.input_suffix, budget
        )
        texts = {"input_prefix": prefix, "prompt": "", "input_suffix": suffix, "input_extra": []}
        return data | texts | {"max_tokens": max_tokens, "max_completion_tokens": None, "n": body.n_cmpl or body.n}


class InfillReply(Reply):
    body: InfillRequest

    def __init__(self, body: InfillRequest, jobs: Sequence[Job], config: EngineConfig, is_cut: bool) -> None:
        super().__init__(body, jobs, config, sum(estimate_reply_bytes(body, jobs).values()))
        self._is_cut = is_cut

    def whole(self, results: Sequence[Result]) -> Any:
        choices = list(map(self._choice, pick_best(results)))
        return choices if len(choices) > 1 else choices[0]

    def _choice(self, result: Result) -> Json:
        stats, content = result.stats, within_indentation(result.text, self.body.n_indent)
        tokens, seconds = stats["completion_tokens"], stats["generation_elapsed_s"]
        timings = {"prompt_n": stats["prompt_tokens"], "predicted_n": tokens, "predicted_ms": 1000 * seconds}
        reply = {
            "content": content,
            "model": self.model,
            "stop": True,
            "stop_type": "eos" if result.finish_reason == "stop" and content == result.text else "limit",
            "truncated": self._is_cut,
            "tokens_cached": stats["cached_tokens"],
            "tokens_evaluated": stats["prompt_tokens"],
            "tokens_predicted": tokens,
            "timings": timings,
            "acdir": ending(result)["acdir"],
        }
        if not self.body.response_fields:
            return reply
        by_path = reply | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self.body.response_fields if path in by_path}


def within_indentation(text: str, least: int) -> str:
    """Return the text before the first later line that is not blank and has fewer than `least` spaces or tabs."""
    lines = (line for line in re.finditer(r"\r?\n([ \t]*)(?=\S)", text) if len(line[1]) < least)
    return text[: next((line.start() for line in lines), None)]


@router.post("/infill", openapi_extra=openapi_body(InfillRequest))
async def infill(request: Request) -> Response:
    """Fill the hole at an editor's cursor. Text that does not fit the context is left out, the farthest first."""
    context = Context.of(request)
    fitter = _Fitter(context.planner)
    try:
        body, jobs = await context.parser.plan(request, InfillRequest, context.service.load().waiting, fitter)
    except _NothingToPredict:
        return json_response({"content": ""})
    return submit(context, InfillReply(body, jobs, context.config, fitter.has_cut))
