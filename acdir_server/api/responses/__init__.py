"""`/v1/responses`: OpenAI's Responses API without stored state. A request becomes a chat, and takes a chat's path."""

from fastapi import APIRouter, Request, Response

from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.errors import ApiError
from acdir_server.api.responses.reply import ResponseEvents, ResponseReply
from acdir_server.api.responses.request import ResponsesRequest
from acdir_server.api.schemas import openapi_body

router = APIRouter()


@router.post("/v1/responses", openapi_extra=openapi_body(ResponsesRequest))
async def create_response(request: Request) -> Response:
    """Answer a conversation that `input` holds in full."""
    context = Context.of(request)
    try:
        body, jobs = await context.parser.plan(request, ResponsesRequest, context.service.load().waiting)
    except ApiError as error:
        error.param = "input" if error.param == "messages" else error.param  # The planner sees a chat.
        raise
    reply = ResponseReply(body, jobs, context.config)
    return submit(context, reply, ResponseEvents(reply) if body.stream else None)
