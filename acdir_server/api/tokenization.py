"""`/tokenize`, `/detokenize` and `/tokenizer_info`."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from acdir_server.api.chat import Message
from acdir_server.api.context import Context
from acdir_server.api.schemas import EXAMPLE_PROMPT, openapi_body
from acdir_server.api.unsupported_fields import UNSUPPORTED, check_neutral
from acdir_server.api.wire import json_response
from acdir_server.errors import RequestError
from acdir_server.settings import RequestSettings
from acdir_server.settings.tools import Tools
from acdir_server.text.prompts import PROMPT_SETTINGS, chat_prompt

router = APIRouter()


TokenIds = Annotated[list[Annotated[int, Field(strict=True, ge=0, lt=2**31)]], Field(fail_fast=True)]


class TokenizeRequest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": EXAMPLE_PROMPT}]})

    prompt: str | None = Field(None, description="Text, in which special-token strings are honoured.")
    add_special_tokens: bool = Field(False, description="Add what `/v1/completions` puts around a `prompt`.")
    messages: list[Message] | None = Field(
        None, fail_fast=True, description="In place of `prompt`: a chat, tokenised as a chat request would be."
    )
    tools: Tools = Field(default_factory=list, description="The chat's tools.")
    add_generation_prompt: bool | None = Field(
        None, description="Close every turn, and open the reply or not. Default: as in a chat request."
    )
    continue_final_message: bool | None = Field(None, description="Whether a final assistant message stays open.")
    critic: str | None = Field(None, description="As in a chat request. A critic may store how a chat is rendered.")

    def generation_prompt(self) -> bool | None:
        """Return `add_generation_prompt` as `chat_prompt` takes it, where None continues an assistant message."""
        if not self.continue_final_message:
            is_open = self.add_generation_prompt is None and self.continue_final_message is None
            return None if is_open else self.add_generation_prompt is not False
        if self.add_generation_prompt or not self.messages or self.messages[-1].role != "assistant":
            raise RequestError(
                "continue_final_message needs a final assistant message, and no add_generation_prompt. Leave one out.",
                "continue_final_message",
            )
        return None


class DetokenizeRequest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [40, 41, 42]}]})

    tokens: TokenIds


@router.post("/tokenize", openapi_extra=openapi_body(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    """The token ids of a text or of a chat."""
    context = Context.of(request)
    tokenizer = context.config.tokenizer

    def work(data: dict[str, Any]) -> Response:
        body = TokenizeRequest.model_validate(data)
        for name in data.keys() & UNSUPPORTED.keys() - TokenizeRequest.model_fields.keys():
            check_neutral(name, data[name])
        if body.prompt is not None and body.messages is None:
            if body.tools:
                raise RequestError(
                    "Only a chat has tools. Send messages in place of prompt, or leave tools out.", "tools"
                )
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens)
            tokens = tokenizer.with_raw_bos(tokens) if body.add_special_tokens else tokens
        elif body.messages is not None and body.prompt is None:
            given = RequestSettings(**{name: data[name] for name in data.keys() & PROMPT_SETTINGS})
            chat = [message.as_turn() for message in body.messages]
            settings = context.planner.with_critic(body.critic).merge(given)
            tokens = list(chat_prompt(tokenizer, chat, settings, body.generation_prompt(), body.tools).ids)
        else:
            raise RequestError("Send either prompt or messages.", "prompt")
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": context.config.context})

    return await context.parser.read(request, work, "max_tokenize_bytes")


@router.post("/detokenize", openapi_extra=openapi_body(DetokenizeRequest))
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
    ids = {"eos_token": config.special.eos, "mask_token": None if config.special.mask < 0 else config.special.mask}
    served = {name: None if token is None else tokenizer.decode([token], False) for name, token in ids.items()}
    return json_response(
        {"bos_token": None, "pad_token": None, **tokenizer.named_tokens, **served}
        | {f"{name}_id": token for name, token in ids.items()}
        | {"chat_template": tokenizer.chat_template and tokenizer.chat_template.source}
        | {"vocab_size": tokenizer.size, "model_max_length": config.context}
    )
