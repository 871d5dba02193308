"""The FastAPI application."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from acdir_server.api import (
    admin_weights,
    chat,
    completions,
    fim,
    infill,
    judge,
    likelihood,
    lora_adapters,
    models,
    monitoring,
    playground,
    responses,
    swagger,
    tokenization,
)
from acdir_server.api.auth import AuthMiddleware
from acdir_server.api.context import Context
from acdir_server.api.options import ServerOptions
from acdir_server.api.schemas import ErrorReply
from acdir_server.engine.service import Service
from acdir_server.errors import RequestError
from acdir_server.planner import Planner
from acdir_server.utils.stats_file import StatsFile
from acdir_server.version import __version__

_ENDPOINTS = (chat, responses, completions, likelihood, judge, models, tokenization, monitoring, fim, infill)
_ADMIN_ENDPOINTS = (admin_weights, lora_adapters)
_BODIES = (
    *(chat.ChatRequest, completions.CompletionRequest, likelihood.LoglikelihoodRequest, judge.JudgeRequest),
    *(tokenization.TokenizeRequest, tokenization.DetokenizeRequest, responses.ResponsesRequest),
    *(fim.FimRequest, infill.InfillRequest),
)


class Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Return the OpenAPI schema, including the request bodies that the routes parse themselves."""
        if self.openapi_schema:
            return self.openapi_schema
        description = super().openapi()
        _, bodies = models_json_schema(
            [(body, "validation") for body in _BODIES], ref_template="#/components/schemas/{model}"
        )
        description.setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
        if self.state.context.options.api_key:
            description["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
            description["security"] = [{"bearer": []}]
        return description


def create_app(planner: Planner, service: Service, options: ServerOptions, stats: StatsFile | None = None) -> FastAPI:
    """Build the app. The caller starts `service` with the context's `recorder.on_result`, and closes it and `stats`."""
    app = Application(
        title="ACDiR",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        root_path=options.root_path,
    )
    app.state.context = context = Context(planner, service, options, stats)
    for endpoint in (*_ENDPOINTS, *(_ADMIN_ENDPOINTS if options.enable_admin else ())):
        app.include_router(endpoint.router, responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}})
    app.include_router(playground.router)
    app.include_router(swagger.router)
    context.open_paths.update(playground.FILES, swagger.OPEN_PATHS)
    app.add_middleware(AuthMiddleware, context=context)
    if options.allowed_origins:  # Outside auth: a preflight has no key, and errors need CORS headers.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "x-should-retry", "retry-after"],
        )
    app.add_exception_handler(HTTPException, _reraise)
    app.add_exception_handler(RequestValidationError, _reraise)
    return app


async def _reraise(request: Request, error: Exception) -> Response:
    """Re-raise FastAPI's errors, so that `AuthMiddleware` sends them in OpenAI's format."""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        raise RequestError(f"{problem['loc'][-1]}: {problem['msg']}.", str(problem["loc"][-1]))
    raise error
