"""vLLM's routes that load and unload adapters. They exist only with `--enable_admin`."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from acdir_server.api.admin import openapi_admin_body, operate
from acdir_server.api.context import Context
from acdir_server.engine.adapter_operations import LoadAdapter, UnloadAdapter

router = APIRouter(default_response_class=PlainTextResponse)


class _NamedAdapter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    lora_name: str = Field(description="The `model` of the requests that get this adapter.")


class LoadAdapterRequest(_NamedAdapter):
    lora_path: str = Field(max_length=4096, description="A PEFT folder on the server, a trainer's output, or a hub id.")
    load_inplace: bool = Field(False, description="Replace the adapter of this name, if there is one.")


class UnloadAdapterRequest(_NamedAdapter):
    lora_int_id: int | None = Field(None, description="vLLM's clients may send it. The name decides.")


@router.post("/v1/load_lora_adapter", openapi_extra=openapi_admin_body(LoadAdapterRequest))
async def load_lora_adapter(request: Request) -> Response:
    """Serve an adapter under a name, once the earlier requests have finished."""
    body = await Context.of(request).parser.read(request, LoadAdapterRequest.model_validate)
    await operate(request, LoadAdapter(body.lora_name, body.lora_path, body.load_inplace))
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post("/v1/unload_lora_adapter", openapi_extra=openapi_admin_body(UnloadAdapterRequest))
async def unload_lora_adapter(request: Request) -> Response:
    """Free an adapter's slot, once the earlier requests have finished."""
    body = await Context.of(request).parser.read(request, UnloadAdapterRequest.model_validate)
    await operate(request, UnloadAdapter(body.lora_name))
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
