"""The routes. They read their own bodies, because `curl -d` labels JSON as a form."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel

from acdir_server.api.context import Context
from acdir_server.api.delivery import Delivery
from acdir_server.api.errors import ApiError
from acdir_server.api.likelihood import LikelihoodReply, LoglikelihoodRequest, check_masked_tokens
from acdir_server.api.replies import ChatReply, CompletionReply, ReplyBuilder
from acdir_server.api.schemas import ChatRequest, CompletionRequest, DetokenizeRequest, ErrorReply, TokenizeRequest
from acdir_server.api.unsupported_fields import UNSUPPORTED, check_neutral
from acdir_server.api.wire import json_response
from acdir_server.config.engine_config import ACTOR_ONLY_ID
from acdir_server.errors import RequestError
from acdir_server.settings import RequestSettings
from acdir_server.text.prompts import PROMPT_SETTINGS, chat_prompt
from acdir_server.version import __version__

router = APIRouter(responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}})
BODIES = (ChatRequest, CompletionRequest, LoglikelihoodRequest, TokenizeRequest, DetokenizeRequest)


def _takes(model: type[BaseModel]) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


@router.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
async def chat_completions(request: Request) -> Response:
    """Answer a chat, or continue its final assistant message."""
    context = Context.of(request)
    body, jobs = await context.parser.plan(request, ChatRequest, context.service.load().waiting)
    return _submit(context, ChatReply(body, jobs, context.config))


@router.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
async def completions(request: Request) -> Response:
    """Continue raw prompts, or fill the gap between a prompt and a suffix."""
    context = Context.of(request)
    body, jobs = await context.parser.plan(request, CompletionRequest, context.service.load().waiting)
    return _submit(context, CompletionReply(body, jobs, context.config))


@router.post("/v1/loglikelihood", openapi_extra=_takes(LoglikelihoodRequest))
async def loglikelihood(request: Request) -> Response:
    """Score continuations of contexts."""
    context = Context.of(request)
    body, jobs = await context.parser.plan_scoring(request, context.service.load().waiting)
    check_masked_tokens(jobs)
    return _submit(context, LikelihoodReply(body, jobs, context.config))


def _submit(context: Context, reply: ReplyBuilder | LikelihoodReply) -> Response:
    # Check again: other requests may have queued during tokenising. Do not await between the check and the submit.
    context.parser.check_room(len(reply.jobs), context.service.load().waiting)
    outputs = context.service.submit(reply.jobs)
    context.recorder.on_accepted(reply.jobs, reply.body.inputs())
    return Delivery(context, outputs, reply)


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The one model that this server runs."""
    return json_response({"object": "list", "data": [_model(Context.of(request))]})


@router.get("/v1/models/{model_id:path}")
async def retrieve_model(request: Request, model_id: str) -> Response:
    """The served model, by its id."""
    context = Context.of(request)
    model = _model(context)
    if model_id != model["id"] and (model_id != ACTOR_ONLY_ID or context.config.critic_path):
        raise ApiError(404, f"This server runs {model['id']!r}, not {model_id!r}.", "model", "model_not_found")
    return json_response(model)


def _model(context: Context) -> dict[str, Any]:
    config = context.config
    return {
        "id": config.model_id,
        "object": "model",
        "created": context.started,
        "owned_by": "acdir",
        "max_model_len": config.context,
    }


@router.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    """The token ids of a text or of a chat."""
    context = Context.of(request)
    tokenizer = context.config.tokenizer

    def work(data: dict[str, Any]) -> Response:
        body = TokenizeRequest.model_validate(data)
        for name in data.keys() & UNSUPPORTED.keys() - TokenizeRequest.model_fields.keys():
            check_neutral(name, data[name])
        if body.prompt is not None and body.messages is None:
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
            tokens = tokenizer.with_raw_bos(tokens) if body.add_special_tokens else tokens
        elif body.messages is not None and body.prompt is None:
            given = RequestSettings(**{name: data[name] for name in data.keys() & PROMPT_SETTINGS})
            chat = [message.as_turn() for message in body.messages]
            tokens = list(chat_prompt(tokenizer, chat, context.planner.merge(given), body.generation_prompt()).ids)
        else:
            raise RequestError("Send either prompt or messages.", "prompt")
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": context.config.context})

    return await context.parser.read(request, work, "max_tokenize_bytes")


@router.post("/detokenize", openapi_extra=_takes(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    """The text of token ids, special tokens included."""
    context = Context.of(request)

    def work(data: dict[str, Any]) -> Response:
        tokens, size = DetokenizeRequest.model_validate(data).tokens, context.config.card.vocab_size
        if max(tokens, default=0) >= size:
            raise RequestError(f"tokens holds an id that the model lacks. Use ids from 0 to {size - 1}.", "tokens")
        return json_response({"prompt": context.config.tokenizer.decode(tokens, skip_special=False)})

    return await context.parser.read(request, work, "max_tokenize_bytes")


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The special tokens and the chat template."""
    config = Context.of(request).config
    tokenizer = config.tokenizer
    ids = {"eos_token": config.special.eos, "mask_token": config.special.mask}
    served = {name: None if token is None else tokenizer.decode([token], False) for name, token in ids.items()}
    return json_response(
        {"bos_token": None, "pad_token": None, **tokenizer.named_tokens, **served}
        | {f"{name}_id": token for name, token in ids.items()}
        | {"chat_template": tokenizer.chat_template and tokenizer.chat_template.source}
        | {"vocab_size": tokenizer.size, "model_max_length": config.context}
    )


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(request: Request) -> Response:
    """200 while the engine works, else 503. A request without the API key learns only that."""
    context = Context.of(request)
    service, authorized = context.service, request.scope["authorized"]
    if service.failure:
        message = service.failure if authorized else "The engine has stopped."
        return json_response({"status": "failed", **ApiError(503, message, code="engine_stopped").body()}, 503)
    if not authorized:
        return json_response({"status": "ok"})
    about = {"model": context.config.model_id, "version": __version__, "engine": service.description}
    return json_response({"status": "ok", **about, **asdict(service.load())})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    encode, content_type = choose_encoder("")
    return Response(encode(Context.of(request).metrics.registry), headers={"content-type": content_type})
