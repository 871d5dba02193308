"""Replies from any OpenAI endpoint."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator
from typing import Any

from acdir_server.client import Client, Json, RefusalError
from acdir_server.client.responses import json_of, refusal, usage_of
from acdir_server.errors import GenerationError, UsageError
from acdir_server.evaluation.options import Plan
from acdir_server.evaluation.sources import Ask, Completion
from acdir_server.metrics.datafile import Item, ask
from acdir_server.settings import DecodingSettings

log = logging.getLogger(__name__)

_USUAL_CONTEXT = 4096


class UrlSource:
    def __init__(self, plan: Plan) -> None:
        options = plan.client
        self._client = Client(options.url or "", options.api_key, timeout_s=options.timeout, retries=options.retries)
        self._model = options.model or plan.engine.model_id
        self._fields = _request_fields(plan)
        self._samples = plan.samples
        self._trace = {"trace": True} if plan.client.trace else {}
        self._has_warned = False
        self.concurrency = options.concurrency or 64
        self.settings = {"url": self._client.shown, "model": self._model, **self._fields}
        self.locations: dict[str, Any] = {}

    @functools.cached_property
    def _card(self) -> Json:
        return self._client.model_card(self._model)

    @property
    def context(self) -> int:
        context = self._card.get("max_model_len")
        return context if isinstance(context, int) else _USUAL_CONTEXT

    def count_tokens(self, question: str) -> int:
        """From the `usage` of a one-token reply, which needs no tokenizer and includes the server's template."""
        fields = {
            name: value for name, value in self._fields.items() if name not in ("gen_length", "steps", "n", "best_of")
        }
        limit = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
        body = {"model": self._card["id"], "messages": ask(question), **_without_nulls(fields), limit: 1}
        response = self._client.probe("chat/completions", body)
        count = usage_of(json_of(response)).get("prompt_tokens")
        if count is None:
            raise UsageError(
                f"{self._client.shown} does not tell a prompt's length in `usage` ({refusal(response)}), so no "
                "haystack can be sized. Give RULER's files with --data."
            )
        return count

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        model = self._card["id"]
        async with self._client.connect(self.concurrency) as server:

            async def ask_server(item: Item, seed: int) -> Completion:
                body = _without_nulls({"model": model, "seed": seed, **self._fields})
                try:
                    if item.continuations:
                        pairs = [{"context": context, "continuation": text} for context, text in item.scored_pairs]
                        return self._read_likelihoods(await server.post("loglikelihood", body | {"items": pairs}), item)
                    body |= {"messages": item.messages, **self._trace}
                    return self._read(await server.post("chat/completions", body))
                except RefusalError as error:
                    if error.exceeds_context:
                        return Completion("", refusal=error.reason)
                    if item.continuations and error.reason.startswith(("status 404", "status 405")):
                        raise UsageError(
                            f"{self._client.shown} has no /loglikelihood. Serve the model with ACDiR, or let it write "
                            "the letter, with --scorer choice."
                        ) from error
                    raise

            yield ask_server

    def _read(self, body: Json) -> Completion:
        choices = body.get("choices")
        first, *further = [self._read_choice(each, body) for each in (isinstance(choices, list) and choices) or [None]]
        if len(further) + 1 != self._samples:
            raise UsageError(
                f"{self._client.shown} sent {len(further) + 1} choices where `n` asked for {self._samples}. "
                "Give the --n that it supports."
            )
        return dataclasses.replace(first, further_samples=tuple(further))

    def _read_choice(self, choice: Any, body: Json) -> Completion:
        match choice:
            case {"message": {"content": str() | None as text}}:
                row = choice.get("acdir")
            case _:
                raise GenerationError(f"{self._client.shown} sent no chat completion: {body!r:.400}")
        if not isinstance(row, dict):
            row = {**usage_of(body)}
            if "completion_tokens" in row and self._samples > 1:  # `usage` is the sum over the choices.
                row["completion_tokens"] /= self._samples
            own = [name for name in self._fields if name in DecodingSettings.model_fields.keys() - {"temperature"}]
            if (own or self._trace) and not self._has_warned:
                self._has_warned = True
                log.warning("The server is not ACDiR, and may be ignoring %s.", ", ".join([*own, *self._trace]))
        stats = {**row, "model": body.get("model")}
        if (self._fields.get("best_of") or 0) > self._samples:
            stats.pop("forward_passes", None)  # Those of the other candidates are not told.
        return Completion(text or "", choice.get("finish_reason"), stats, trace=stats.pop("trace", None))

    def _read_likelihoods(self, body: Json, item: Item) -> Completion:
        try:
            entries = sorted(body["data"], key=lambda entry: entry["index"])
            values = [float(entry["loglikelihood"]) for entry, _ in zip(entries, item.continuations, strict=True)]
        except (KeyError, TypeError, ValueError) as error:
            raise GenerationError(f"{self._client.shown} sent no likelihoods: {body!r:.400}") from error
        return Completion.of_likelihoods(values, [entry.get("acdir") or {} for entry in entries])


def _request_fields(plan: Plan) -> dict[str, Any]:
    """Only what was named is sent, so a strict server sees plain OpenAI requests. Replies are greedy unless told."""
    if plan.task.by_likelihood:
        return plan.likelihood_request() | (plan.client.extra_body or {})
    options = plan.engine.with_preset()
    named = options.model_dump(mode="json", include=options.model_fields_set & DecodingSettings.model_fields.keys())
    fields = {**named, **plan.request(), "temperature": 0.0 if options.no_sample else options.temperature}
    if "gen_length" in fields:
        fields.setdefault("max_tokens", fields["gen_length"])
    return fields | (plan.client.extra_body or {})


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
