"""What the routes of `--enable_admin` share."""

import asyncio

from fastapi import Request
from pydantic import BaseModel

from acdir_server.api.context import Context
from acdir_server.engine.operation import AnyOperation
from acdir_server.errors import CheckpointError, RequestError, UsageError


def openapi_admin_body(model: type[BaseModel]) -> dict[str, object]:
    """Return a route's `openapi_extra`. The schema is inline, since these routes are usually absent."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": model.model_json_schema()}}}}


async def operate(request: Request, operation: AnyOperation, param: str | None = None) -> AnyOperation:
    """Run the operation on every engine, to its end even if the client hangs up. A refusal names `param`."""
    try:
        return await asyncio.shield(Context.of(request).service.operate(operation))
    except (CheckpointError, UsageError) as error:
        raise RequestError(str(error), param) from error
