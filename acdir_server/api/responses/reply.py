"""The response object, whole or as a stream of events."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from acdir_server.api.errors import ApiError
from acdir_server.api.replies import Json, Reply, ending
from acdir_server.api.reply_size import estimate_reply_bytes
from acdir_server.api.responses.output_items import OutputItems
from acdir_server.api.responses.request import ResponsesRequest
from acdir_server.api.wire import encode_in_pieces
from acdir_server.config.engine_config import EngineConfig
from acdir_server.jobs import Delta, Event, Job, Result, pick_best
from acdir_server.settings.tools import NamedChoice


class ResponseReply(Reply):
    def __init__(self, body: ResponsesRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        super().__init__(body, jobs, config, sum(estimate_reply_bytes(body, jobs).values()))
        settings, choice = jobs[0].settings, body.tool_choice
        self.begun: Json = {
            "id": f"resp-acdir-{jobs[0].request_id}",
            "object": "response",
            "created_at": int(jobs[0].received),
            "model": self.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": settings.temperature,
            "text": {"format": _text_format(body)},
            "tool_choice": {"type": "function", "name": choice.function.name}
            if isinstance(choice, NamedChoice)
            else choice,
            "tools": [{"type": "function", **tool.as_json()["function"]} for tool in body.tools],
            "top_p": settings.top_p,
            "truncation": "disabled",
        }

    def whole(self, results: Sequence[Result]) -> Json:
        (best,) = pick_best(results)
        items = OutputItems(best.job)
        for _ in itertools.chain(items.feed(best.text), items.close(status_of(best))):
            pass
        return self.ended(items.finished, best, results)

    def ended(self, output: list[Json], best: Result, results: Sequence[Result]) -> Json:
        status = status_of(best)
        return self.begun | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": output,
            "usage": self._usage(results),
            "acdir": ending(best)["acdir"],
        }

    def _usage(self, results: Sequence[Result]) -> Json:
        """Return `usage`. Under `best_of`, the prompt counts once, and every candidate's tokens count."""
        prompt, cached = results[0].stats["prompt_tokens"], min(each.stats["cached_tokens"] for each in results)
        written = prompt - cached if self.config.card.block_causal else 0
        output = sum(each.stats["completion_tokens"] for each in results)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": sum(map(self._reasoning_tokens, results))},
            "total_tokens": prompt + output,
        }

    def _reasoning_tokens(self, result: Result) -> int:
        """Return the number of tokens up to and including the marker that ends the thoughts."""
        thoughts, ids = result.job.reply_format.thoughts, result.token_ids
        if not (thoughts and result.message.reasoning):
            return 0

        def has_ended(count: int) -> bool:
            return thoughts.closer in self.config.tokenizer.decode(ids[:count], skip_special=False)

        return bisect.bisect_left(range(len(ids)), True, key=has_ended)


class ResponseEvents:
    """The `EventStream` of a response. Each event is named and numbered, and none follows the whole response."""

    def __init__(self, reply: ResponseReply) -> None:
        self._reply = reply
        self._items = OutputItems(reply.jobs[0])
        self._numbers = itertools.count()

    def opening(self) -> bytes:
        kinds = ("response.created", "response.in_progress")
        return self._encode({"type": kind, "response": self._reply.begun} for kind in kinds)

    def render(self, each: Event, is_large: bool) -> bytes:
        if isinstance(each, Delta):
            return self._encode(self._items.feed(each.text))
        if not isinstance(each, Result):  # A trace comes whole, in the last event.
            return b""
        closing = self._encode(self._items.close(status_of(each)))
        response = self._reply.ended(self._items.finished, each, [each])
        return closing + self._encode([{"type": f"response.{response['status']}", "response": response}])

    def closing(self, results: Sequence[Result]) -> bytes:
        return b""

    def failure(self, error: ApiError) -> bytes:
        """Return two events. The OpenAI SDK raises on the first one's `error`, and other clients read the second."""
        told = {"type": "error", "code": error.code, "message": error.message, "param": error.param, **error.body()}
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        response = self._reply.begun | {"status": "failed", "error": cause, "output": self._items.finished}
        return self._encode([told, {"type": "response.failed", "response": response}])

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(self._frame, events))

    def _frame(self, event: Json) -> bytes:
        data = encode_in_pieces(event | {"sequence_number": next(self._numbers)})
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data)


def status_of(result: Result) -> str:
    return "incomplete" if result.finish_reason == "length" else "completed"


def _text_format(body: ResponsesRequest) -> Json:
    given = body.text.format if body.text else None
    form = given.as_structured_outputs() if given else None
    if not (given and form):
        return {"type": "text"}
    if "json" not in form:
        return {"type": "json_object"}
    return {"type": "json_schema", "name": given.name or "response", "schema": form["json"]}
