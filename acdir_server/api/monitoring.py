"""The routes for probes, load balancers and dashboards."""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from acdir_server.api.context import Context
from acdir_server.api.errors import ApiError
from acdir_server.api.wire import json_response
from acdir_server.version import __version__

router = APIRouter()


@router.api_route("/ping", methods=["GET", "HEAD", "POST"], include_in_schema=False)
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


@router.get("/version")
async def version() -> Response:
    """ACDiR's version."""
    return json_response({"version": __version__})


@router.get("/load")
async def server_load(request: Request) -> Response:
    """The number of sequences that run or wait."""
    load = Context.of(request).service.load()
    return json_response({"server_load": load.running + load.waiting})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    encode, content_type = choose_encoder("")
    return Response(encode(Context.of(request).metrics.registry), headers={"content-type": content_type})
