"""The admin routes that update the weights, sleep and wake."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from acdir_server.api.admin import openapi_admin_body, operate
from acdir_server.api.context import Context
from acdir_server.api.unsupported_fields import Unsupported, check_neutral
from acdir_server.api.wire import json_response
from acdir_server.engine.sleep import Sleep, Wake
from acdir_server.engine.weight_updates import UpdateFromDisk
from acdir_server.errors import RequestError

router = APIRouter()

_SGLANG_FIELDS: Unsupported = {
    "load_format": (("auto", "safetensors"), "Only safetensors files are read. Leave it out"),
    "flush_cache": ((True,), "Cached prefixes are always cleared, since the old weights computed them. Leave it out"),
    "abort_all_requests": ((False,), "Accepted requests finish first. To cancel one, close its connection"),
    "is_async": ((False,), "The reply comes once the new weights serve. Leave it out"),
    "keep_pause": ((False,), "Waiting requests start as soon as the new weights serve. Leave it out"),
    "torch_empty_cache": ((False,), "To free the GPU's memory, call /sleep"),
    "recapture_cuda_graph": ((False,), "The weights are copied in place, so the graphs stay valid. Leave it out"),
    "weight_version": ((), "The reply and each stats row name the weights by actor_hash. Leave it out"),
    "token_step": ((0,), "The reply and each stats row name the weights by actor_hash. Leave it out"),
}


class UpdateWeightsRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model_path: str = Field(description="A checkpoint's folder on the server, with weights for the served model.")


def _parse_update(data: dict[str, Any]) -> UpdateWeightsRequest:
    """Return the body without SGLang's other fields, each of which must ask for what an update does anyway."""
    for name in sorted(data.keys() & _SGLANG_FIELDS.keys()):
        check_neutral(name, data.pop(name), _SGLANG_FIELDS)
    return UpdateWeightsRequest.model_validate(data)


@router.post("/update_weights_from_disk", openapi_extra=openapi_admin_body(UpdateWeightsRequest))
async def update_weights_from_disk(request: Request) -> Response:
    """Finish the accepted requests, and then serve new weights. After a 400 the old ones serve on."""
    body = await Context.of(request).parser.read(request, _parse_update)
    update = await operate(request, UpdateFromDisk(body.model_path), "model_path")
    return json_response({"success": True, "message": "The new weights are being served.", **update.hashes})


@router.post("/sleep")
async def sleep(request: Request, level: int = 1) -> Response:
    """Finish the accepted requests, and free the GPU. Level 1 keeps the weights in host memory, and 2 drops them."""
    _refuse_other_input(request, "level")
    await operate(request, Sleep(level))
    return await is_sleeping(request)


@router.post("/wake_up")
async def wake_up(request: Request, tags: Annotated[list[str] | None, Query()] = None) -> Response:
    """Wake `weights`, `kv_cache`, or by default both. Requests are served once both are awake."""
    _refuse_other_input(request, "tags")
    await operate(request, Wake.of(tags))
    return await is_sleeping(request)


@router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    """Whether any part of the engine is asleep."""
    return json_response({"is_sleeping": bool(Context.of(request).config.state.asleep)})


def _refuse_other_input(request: Request, name: str) -> None:
    has_body = "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > len("{}")
    if has_body or request.query_params.keys() - {name}:
        raise RequestError(f"This route takes only the query parameter {name}. Leave out the body and others.", name)
