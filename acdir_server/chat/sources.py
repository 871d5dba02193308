"""Where answers come from: a server, or an engine in this process."""

import contextlib
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

from acdir_server.chat.options import ChatOptions
from acdir_server.client import Client, RefusalError
from acdir_server.client.responses import json_of, refusal
from acdir_server.errors import RequestError, UsageError
from acdir_server.jobs import Delta, Step
from acdir_server.options import EngineOptions
from acdir_server.settings import DecodingSettings
from acdir_server.text.reply_reader import AssistantMessage

Messages = Sequence[dict[str, str]]


class Update(NamedTuple):
    text: str = ""  # The next piece of the final text.
    step: dict[str, Any] | None = None
    stats: dict[str, Any] | None = None  # In the last update.


class Source(Protocol):
    model: str
    is_demo: bool

    def ask(self, messages: Messages, trace: bool) -> Generator[Update, None, None]:
        """Stream the answer's updates. Closing the generator cancels the request."""

    def close(self) -> None: ...


def open_source(options: ChatOptions, engine: EngineOptions) -> Source:
    fields = {"max_tokens": options.max_tokens, **engine.model_dump(include={"seed"} & engine.model_fields_set)}
    chosen = options.model_dump(include={"model", "critic"}, exclude_none=True)
    if options.url is None:
        if chosen:
            raise UsageError(
                f"--{min(chosen)} chooses among a server's, and needs --url. Without a server, give --ckpt_path, "
                "--adapter_path or --critic_ckpt_path."
            )
        if options.api_key:
            raise UsageError("--api_key needs --url. Add it, or leave the key out.")
        return EngineSource(engine, fields)
    if local := sorted(engine.model_fields_set - {*DecodingSettings.model_fields, "seed"}):
        raise UsageError(f"--{local[0]} cannot be sent to --url. Give it to the server when you start that.")
    fields |= engine.model_dump(mode="json", exclude_unset=True)
    return ServerSource(options.url, options.api_key, fields, chosen)


class EngineSource:
    def __init__(self, options: EngineOptions, fields: dict[str, Any]) -> None:
        from acdir_server import Engine

        self._engine = Engine(**options.named())
        self._fields = fields
        self.model, self.is_demo = self._engine.config.model_id, self._engine.config.is_demo

    def ask(self, messages: Messages, trace: bool) -> Generator[Update, None, None]:
        reader = None
        for event in self._engine.stream(messages, trace=trace, **self._fields):
            reader = reader or event.job.reader()
            if isinstance(event, Step):
                yield Update(step=event.record)
            elif isinstance(event, Delta):
                yield Update(AssistantMessage.join(reader.feed(event.text)).content)
            else:
                yield Update(AssistantMessage.join(reader.close()).content, stats=event.stats)

    def close(self) -> None:
        self._engine.close()


class ServerSource:
    def __init__(self, url: str, api_key: str | None, fields: dict[str, Any], chosen: dict[str, str]) -> None:
        """`chosen` names an adapter or a critic."""
        self._client = Client(url, api_key)
        self._fields = fields | chosen
        response = self._client.probe("/playground/about", query=chosen)
        about = json_of(response)
        if chosen and isinstance(error := about.get("error"), dict) and error.get("param") in chosen:
            raise UsageError(refusal(response))
        if not {"model", "is_demo"} <= about.keys():
            raise UsageError(f"{self._client.shown} is no ACDiR server ({refusal(response)}). Correct --url.")
        self.model, self.is_demo = str(about["model"]), bool(about["is_demo"])

    def ask(self, messages: Messages, trace: bool) -> Generator[Update, None, None]:
        body = {**self._fields, "messages": messages, "trace": trace}
        try:
            with contextlib.closing(self._client.stream("chat/completions", body)) as chunks:
                for chunk in chunks:
                    yield from _updates(chunk)
        except RefusalError as error:
            if error.is_bad_request:
                raise RequestError(str(error)) from error
            raise

    def close(self) -> None:
        """Do nothing: each answer opens and closes its own connection."""


def _updates(chunk: dict[str, Any]) -> list[Update]:
    return [
        Update(choice["delta"].get("content", ""), stats=choice["acdir"])
        if choice["finish_reason"]
        else Update(choice["delta"].get("content", ""), choice.get("acdir", {}).get("step"))
        for choice in chunk["choices"]
    ]
