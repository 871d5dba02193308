"""`/v1/fim/completions`: Mistral's route for a prompt and a suffix, which Continue's FIM providers call."""

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from acdir_server.api.context import Context
from acdir_server.api.delivery import submit
from acdir_server.api.replies import Json, ReplyBuilder
from acdir_server.api.schemas import GenerationRequest, openapi_body
from acdir_server.errors import RequestError
from acdir_server.jobs import Job, Result
from acdir_server.planner import Input, Raw

router = APIRouter()


class EditorRequest(GenerationRequest):
    """What the editors' routes share. Their replies have no place for log-probabilities."""

    logprobs: int = Field(0, description="Only 0 or false: this route has no log-probabilities.")

    def alternatives(self) -> None:
        for name in ("logprobs", "top_logprobs"):
            if getattr(self, name):
                raise RequestError("This route has no log-probabilities. Use /v1/completions.", name)


class FimRequest(EditorRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "So 12 + 30 =", "suffix": " in all."}]})

    prompt: str = Field(description="The text before the cursor. Special-token strings stay text.")
    suffix: str = Field("", description="The text after the cursor.")

    def inputs(self) -> list[Input]:
        return [Raw(self.prompt, self.suffix, is_document=True)]


class FimReply(ReplyBuilder):
    id_prefix = "cmpl-acdir-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_text(self, result: Result) -> Json:
        return {"message": {"role": "assistant", "content": result.text}}

    def _piece(self, job: Job, text: str | None) -> Json:
        """Continue appends every chunk's `content` without looking, so even the last has one."""
        return {"delta": {"content": text or ""}}


def _with_seed(data: Json) -> Json:
    """Return the body with Mistral's `random_seed` as `seed`."""
    return {"seed" if name == "random_seed" else name: value for name, value in data.items()}


@router.post("/v1/fim/completions", openapi_extra=openapi_body(FimRequest))
async def fim_completions(request: Request) -> Response:
    """Fill the hole between a prompt and a suffix, and reply in a chat's shape."""
    context = Context.of(request)
    body, jobs = await context.parser.plan(request, FimRequest, context.service.load().waiting, _with_seed)
    return submit(context, FimReply(body, jobs, context.config))
