"""`/v1/models`: the served model."""

from typing import Any

from fastapi import APIRouter, Request, Response

from acdir_server.api.context import Context
from acdir_server.api.errors import ApiError
from acdir_server.api.wire import json_response
from acdir_server.config.engine_config import ACTOR_ONLY_ID

router = APIRouter()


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
