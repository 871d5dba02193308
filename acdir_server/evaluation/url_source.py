"""Replies from any OpenAI endpoint."""

import asyncio
import contextlib
import functools
import logging
import re
from collections.abc import AsyncIterator
from typing import Any

import httpx

from acdir_server.endpoint import base_url, bearer, cause_of, first_contact, json_of, refusal, shown_url
from acdir_server.errors import GenerationError, UsageError
from acdir_server.evaluation.options import Plan
from acdir_server.evaluation.sources import Ask, Reply
from acdir_server.metrics.datafile import Item, ask
from acdir_server.settings import DecodingSettings

log = logging.getLogger(__name__)

_USUAL_CONTEXT = 4096
_CONNECT_SECONDS = 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 60
_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum model length|prompt is too long", re.IGNORECASE)


class UrlSource:
    def __init__(self, plan: Plan) -> None:
        self._options = client = plan.client
        self._base = base_url(client.url or "")
        self._shown = shown_url(self._base)
        self._http: dict[str, Any] = {
            "headers": bearer(client.api_key),
            "timeout": httpx.Timeout(client.timeout, connect=_CONNECT_SECONDS),
        }
        self._model = client.model or plan.engine.model_id
        self._fields = _request_fields(plan)
        self._warned: set[str] = set()
        self.concurrency = client.concurrency or 64
        self.settings = {"url": self._shown, "model": self._model, **self._fields}
        self.locations: dict[str, Any] = {}

    def _route(self, path: str) -> httpx.URL:
        return self._base.copy_with(path=f"{self._base.path.rstrip('/')}/{path}")

    def _send_now(self, method: str, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        return first_contact(self._shown, lambda: httpx.request(method, self._route(path), json=body, **self._http))

    @functools.cached_property
    def _card(self) -> dict[str, Any]:
        """The model's entry in the server's list."""
        response = self._send_now("GET", "models")
        listed = json_of(response).get("data")
        cards = [card for card in listed if isinstance(card, dict) and "id" in card] if isinstance(listed, list) else []
        if self._model:
            return next((card for card in cards if card["id"] == self._model), {"id": self._model})
        if not cards:
            raise UsageError(
                f"{self._shown}/models lists no model (status {response.status_code}). Correct --url, or give --model."
            )
        if len(cards) > 1:
            log.warning("The server lists %d models. Asking for %r; choose with --model.", len(cards), cards[0]["id"])
        return cards[0]

    @property
    def context(self) -> int:
        context = self._card.get("max_model_len")
        return context if isinstance(context, int) else _USUAL_CONTEXT

    def count_tokens(self, question: str) -> int:
        """From the `usage` of a one-token reply, which needs no tokenizer and includes the server's template."""
        fields = {name: value for name, value in self._fields.items() if name not in ("gen_length", "steps")}
        limit = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
        body = {"model": self._card["id"], "messages": ask(question), **_without_nulls(fields), limit: 1}
        response = self._send_now("POST", "chat/completions", body)
        count = _usage(json_of(response)).get("prompt_tokens")
        if count is None:
            raise UsageError(
                f"{self._shown} does not tell a prompt's length in `usage` ({refusal(response)}), so no haystack "
                "can be sized. Give RULER's files with --data."
            )
        return count

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        model = self._card["id"]
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=self.concurrency)
        async with httpx.AsyncClient(limits=limits, **self._http) as client:

            async def ask_server(item: Item, seed: int) -> Reply:
                body = _without_nulls({"model": model, "messages": item.messages, "seed": seed, **self._fields})
                return self._read(await self._post(client, body))

            yield ask_server

    async def _post(self, client: httpx.AsyncClient, body: dict[str, Any]) -> httpx.Response:
        pause = _FIRST_PAUSE_SECONDS
        for tries_left in range(self._options.retries, -1, -1):
            asked = ""
            try:
                response = await client.post(self._route("chat/completions"), json=body)
            except httpx.HTTPError as error:
                cause = cause_of(error)
            else:
                passing = response.status_code in (408, 429) or response.status_code >= 500
                if not passing or response.headers.get("x-should-retry") == "false":
                    return response
                cause, asked = refusal(response), response.headers.get("retry-after", "")
            if tries_left:
                self._warn_once("retry", f"A request failed ({cause}). Such requests are tried again.")
                await asyncio.sleep(min(int(asked) if asked.isdecimal() else pause, _LONGEST_PAUSE_SECONDS))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise GenerationError(f"{self._shown}: {cause}")

    def _read(self, response: httpx.Response) -> Reply:
        if response.status_code in (400, 413, 422) and _TOO_LONG.search(response.text):
            return Reply("", refusal=refusal(response))
        body = json_of(response)
        match body:
            case {"choices": [{"message": {"content": str() | None as text}} as choice, *_]} if response.is_success:
                row = choice.get("acdir")
            case _:
                raise GenerationError(f"{self._shown} sent no chat completion: {refusal(response)}")
        if not isinstance(row, dict):
            row = _usage(body)
            if own := [name for name in self._fields if name in DecodingSettings.model_fields.keys() - {"temperature"}]:
                self._warn_once("foreign", f"The server is not ACDiR, and may be ignoring {', '.join(own)}.")
        return Reply(text or "", choice.get("finish_reason"), {**row, "model": body.get("model")})

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)


def _request_fields(plan: Plan) -> dict[str, Any]:
    """Only what was named is sent, so a strict server sees plain OpenAI requests. Replies are greedy unless told."""
    options = plan.engine.with_preset()
    named = options.model_dump(mode="json", include=options.model_fields_set & DecodingSettings.model_fields.keys())
    fields = {**named, **plan.request(), "temperature": 0.0 if options.no_sample else options.temperature}
    if "gen_length" in fields:
        fields.setdefault("max_tokens", fields["gen_length"])
    return fields | (plan.client.extra_body or {})


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _usage(body: dict[str, Any]) -> dict[str, int]:
    usage = body["usage"] if isinstance(body.get("usage"), dict) else {}
    return {name: usage[name] for name in ("prompt_tokens", "completion_tokens") if isinstance(usage.get(name), int)}
