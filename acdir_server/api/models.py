"""`/v1/models`: the served model, and its adapters."""

from typing import Any

from fastapi import APIRouter, Request, Response

from acdir_server.api.context import Context
from acdir_server.api.wire import json_response

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The base model, and then each adapter."""
    return json_response({"object": "list", "data": _models(Context.of(request))})


@router.get("/v1/models/{model_id:path}")
async def retrieve_model(request: Request, model_id: str) -> Response:
    """The base model or an adapter, by its id."""
    context = Context.of(request)
    base, *adapters = _models(context)
    name = context.config.adapters.resolve(model_id)
    return json_response(next((each for each in adapters if each["id"] == name), base))


def _models(context: Context) -> list[dict[str, Any]]:
    config = context.config
    base = {
        "id": config.model_id,
        "object": "model",
        "created": context.started,
        "owned_by": "acdir",
        "max_model_len": config.context,
    }
    adapters = config.adapters.served.values()
    return [base, *(base | {"id": each.name, "root": each.path, "parent": config.model_id} for each in adapters)]
