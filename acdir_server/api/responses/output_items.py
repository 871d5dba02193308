"""A response's output items, and the stream events that build them. Plain and streamed replies share this."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from acdir_server.api.replies import Json
from acdir_server.jobs import Job
from acdir_server.text.reply_reader import Content, Part, Reasoning, ToolCall

_ID_CHARS = 32  # The random end of a request's id.


class _TextKind(NamedTuple):
    id_prefix: str
    item: Json
    part: Json
    event: Json  # What its delta and done events hold beside the text.


_MESSAGE = _TextKind(
    "msg", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}
)
_REASONING = _TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})


class OutputItems:
    """Each method that changes `finished` yields the events that tell of the change, without sequence numbers."""

    def __init__(self, job: Job) -> None:
        self.finished: list[Json] = []
        self._reader = job.reader()
        self._id = job.request_id[-_ID_CHARS:]
        self._open: _TextKind | None = None  # The kind of the item that is being written.
        self._texts: list[str] = []

    def feed(self, text: str) -> Iterator[Json]:
        yield from self._add(self._reader.feed(text))

    def close(self, status: str) -> Iterator[Json]:
        """End the last item with the response's status. A reply without text or calls gets an empty message."""
        yield from self._add(self._reader.close())
        has_answer = self._open is _MESSAGE or any(item["type"] != "reasoning" for item in self.finished)
        if not has_answer and (status == "completed" or not self._open):
            yield from self._begin(_MESSAGE)
        yield from self._end(status)

    def _add(self, parts: Sequence[Part]) -> Iterator[Json]:
        for part in parts:
            match part:
                case ToolCall():
                    yield from self._end("completed")
                    yield from self._call(part)
                case Content() | Reasoning():
                    kind = _MESSAGE if isinstance(part, Content) else _REASONING
                    if self._open is not kind:
                        yield from self._begin(kind)
                    self._texts.append(part.text)
                    yield self._text_event(kind, f"{kind.part['type']}.delta", delta=part.text, **kind.event)

    def _begin(self, kind: _TextKind) -> Iterator[Json]:
        yield from self._end("completed")
        self._open, self._texts = kind, []
        item = {"id": self._item_id(kind.id_prefix), **kind.item, "status": "in_progress", "content": []}
        yield self._event("output_item.added", item=item)
        yield self._text_event(kind, "content_part.added", part=kind.part | {"text": ""})

    def _end(self, status: str) -> Iterator[Json]:
        if kind := self._open:
            self._open, text = None, "".join(self._texts)
            part = kind.part | {"text": text}
            yield self._text_event(kind, f"{kind.part['type']}.done", text=text, **kind.event)
            yield self._text_event(kind, "content_part.done", part=part)
            yield self._finish({"id": self._item_id(kind.id_prefix), **kind.item, "status": status, "content": [part]})

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item_id = self._item_id("fc")
        item = {"id": item_id, "type": "function_call", "call_id": call.id, "name": call.name}
        yield self._event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", item_id=item_id, delta=call.arguments)
        yield self._event("function_call_arguments.done", item_id=item_id, name=call.name, arguments=call.arguments)
        yield self._finish(item | {"arguments": call.arguments, "status": "completed"})

    def _finish(self, item: Json) -> Json:
        done = self._event("output_item.done", item=item)
        self.finished.append(item)
        return done

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._id}{len(self.finished)}"

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "output_index": len(self.finished), **fields}

    def _text_event(self, kind: _TextKind, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self._item_id(kind.id_prefix), content_index=0, **fields)
