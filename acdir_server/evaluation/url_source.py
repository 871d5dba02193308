"""Replies from any OpenAI endpoint."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

from acdir_server.client import AsyncClient, Client, Json, RefusalError
from acdir_server.client.client import UnknownModelError
from acdir_server.client.left_cut import Pair, as_items, score_with_left_cut
from acdir_server.client.responses import NoServerError, check_choice, json_of, refusal, usage_of
from acdir_server.errors import GenerationError, UsageError
from acdir_server.evaluation.default_scorer import is_named_base, with_default_scorer
from acdir_server.evaluation.fitting import short_canvas
from acdir_server.evaluation.former_defaults import former_fields
from acdir_server.evaluation.local_source import SHIPPED
from acdir_server.evaluation.options import Plan
from acdir_server.evaluation.sources import PROMPT_END_TOKENS, Ask, Completion
from acdir_server.metrics.chats import final_reply
from acdir_server.metrics.datafile import Item, ask
from acdir_server.metrics.extraction import opens_thought
from acdir_server.settings import DecodingSettings
from acdir_server.settings.algorithms import ALGORITHMS
from acdir_server.text.prompts import PROMPT_SETTINGS

log = logging.getLogger(__name__)

_USUAL_CONTEXT = 4096
_SHOW_PROMPTS = ("acdir", "vllm")  # The `owned_by` of servers whose /tokenize renders a chat.


class UrlSource:
    def __init__(self, plan: Plan, begun: dict[str, Any] | None = None) -> None:
        """Set up the client. `begun` is the `run.json` of the run that is resumed."""
        options = plan.client
        self._client = Client(options.url or "", options.api_key, timeout_s=options.timeout, retries=options.retries)
        self._begun = begun
        self._model = (options.extra_body or {}).get("model") or options.model or plan.engine.model_id
        self.plan = plan = with_default_scorer(plan, functools.partial(self._is_chat_model, plan))
        self._fields = _request_fields(plan)
        self._samples = plan.samples
        self._trace = {"trace": True} if plan.client.trace else {}
        self._has_warned = False
        self._stored_row: Json = {}
        self._opens_thought: dict[str | None, bool] = {}  # By the final assistant message, which is usually None.
        self.concurrency = options.concurrency or 64
        self.settings = {"url": self._client.shown, "model": self._model, **self._fields}
        self.locations: dict[str, Any] = {}

    @functools.cached_property
    def _card(self) -> Json:
        try:
            return self._client.model_card(self._model)
        except UnknownModelError:
            if self._begun and self._begun["format_version"] == 1:  # Version 1 sent any name. Replies are checked.
                return {"id": self._model, "is_unknown": True}
            raise

    @functools.cached_property
    def _about(self) -> Json:
        """Return an ACDiR server's description of itself. Empty for a third-party server."""
        may_be_acdir = self._card.get("owned_by") == "acdir" or "is_unknown" in self._card
        return json_of(self._client.probe("/playground/about")) if may_be_acdir else {}

    @property
    def _defaults(self) -> Json:
        """Return the decoding settings of the server's own flags."""
        return self._about.get("defaults", {})

    def _is_chat_model(self, plan: Plan) -> bool:
        """Return whether the model should write the letter, as on third-party servers, which lack likelihoods."""
        try:
            if self._card.get("owned_by") != "acdir":
                return True
        except NoServerError:
            if self._begun:  # A finished run can be read without its server.
                return self._begun["problems"]["scorer"] != "likelihood"
            raise
        settings = self._defaults | plan.engine.with_preset().named() | (plan.client.extra_body or {})
        template = json_of(self._client.probe("/tokenizer_info")).get("chat_template")
        if not template or settings.get("use_chat_template") is False:
            return False
        # One token is cheap, and its stats row names the checkpoint, whatever --model_id the server has.
        body = {"model": self._card["id"], "prompt": "<|eot_id|>", "gen_length": 1}
        reply = json_of(self._client.probe("completions", body))
        row = reply["choices"][0]["acdir"] if "choices" in reply else {}
        spelled_out = json_of(self._client.probe("/tokenize", {"prompt": "<|eot_id|>"})).get("count", 1) > 1
        is_base = ("<|eot_id|>" in template and spelled_out) or is_named_base(row.get("actor") or self._card["id"])
        return bool(row.get("adapter")) or not is_base

    def decoding(self) -> dict[str, Any]:
        try:
            named = _without_nulls(self._fields)
            is_baseline = named.get("remask_method", "count_set") != "count_set"
            settings = self._defaults | (self._about.get("baseline_defaults", {}) if is_baseline else {}) | named
        except NoServerError:
            if self._begun:  # A finished run can be read without its server.
                return {}
            raise
        selected = {settings.get("remask_method"), settings.get("unmask_policy"), settings.get("algorithm")}
        return settings | {"plugins": dict.fromkeys(selected - {None, "actor_only", *SHIPPED, *ALGORITHMS})}

    def check_model(self, earlier: dict[str, Any]) -> None:
        """Check that the server still knows the model id. The oldest stats rows have no other identity."""
        self._stored_row = earlier if "block_steps" in earlier else {}
        if "schema_version" in earlier and "actor_fingerprint" not in earlier:
            try:
                self._client.model_card(earlier.get("model"))
            except UnknownModelError as error:
                raise UsageError(
                    f"The earlier replies come from the model {earlier['model']!r}, which {self._client.shown} does "
                    "not serve now. Restore the server's flags, or choose another --output."
                ) from error

    def needs_a_reply_to_check(self, earlier: dict[str, Any]) -> bool:
        """Return whether to check with a reply. ACDiR's replies name weights and settings; others give only an id."""
        return "schema_version" in earlier or "is_unknown" in self._card or self._card["id"] != earlier.get("model")

    @property
    def context(self) -> int:
        context = self._card.get("max_model_len")
        return context if isinstance(context, int) else _USUAL_CONTEXT

    def count_tokens(self, question: str) -> int:
        """Count tokens from the `usage` of a one-token reply. This needs no tokenizer, and includes the template."""
        fields = {
            name: value for name, value in self._fields.items() if name not in ("gen_length", "steps", "n", "best_of")
        }
        limit = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
        body = {"model": self._model or self._card["id"], "messages": ask(question), **_without_nulls(fields), limit: 1}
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
        listed = self._card["id"]
        model = self._model or listed
        default_gen_length = self._defaults.get("gen_length") or DecodingSettings().gen_length
        former = former_fields(self._about, self._fields, self._stored_row) if self.plan.is_version_1 else {}
        async with self._client.connect(self.concurrency) as server:

            async def ask_server(item: Item, seed: int) -> Completion:
                body = _without_nulls({"model": model, "seed": seed, **former, **self._fields})
                try:
                    if item.continuations:
                        return await self._score(server, body, item)
                    body |= {"messages": item.messages, **self._trace}
                    answer = await server.post("chat/completions", body)
                    reply = self._read(answer, listed)
                    if reason := self._short_canvas(reply, default_gen_length):
                        return Completion("", refusal=reason)
                    may_be_thinking = reply.is_truncated and not _separates_thoughts(answer)
                    if may_be_thinking and await self._prompt_opens_thought(server, body):
                        return reply.inside_thought()
                    return reply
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

    async def _prompt_opens_thought(self, server: AsyncClient, body: Json) -> bool:
        """Return whether the server's rendering of this chat ends in `<think>`. False if it cannot be seen."""
        if self._card.get("owned_by") not in _SHOW_PROMPTS:
            return False
        if (prefill := final_reply(body["messages"])) not in self._opens_thought:
            chat = {name: body[name] for name in body.keys() & {"model", "messages", *PROMPT_SETTINGS}}
            prompt_end = ""
            with contextlib.suppress(RefusalError, KeyError):
                tokens = (await server.post("/tokenize", chat))["tokens"][-PROMPT_END_TOKENS:]
                prompt_end = (await server.post("/detokenize", {"model": body["model"], "tokens": tokens}))["prompt"]
            self._opens_thought[prefill] = opens_thought(prompt_end)
        return self._opens_thought[prefill]

    def _short_canvas(self, reply: Completion, default_gen_length: int) -> str | None:
        """Return why the canvas was too short, or None. A server shortens it silently, so the sizes are compared."""
        context, row = self._card.get("max_model_len"), reply.stats
        if not isinstance(context, int) or "prompt_tokens" not in row:
            return None
        if "gen_length" not in row:  # An autoregressive reply that ended by itself had all the room that it needed.
            if not reply.is_truncated:
                return None
            limit = self._fields.get("max_completion_tokens") or self._fields.get("max_tokens")
            row = row | {"gen_length": context - row["prompt_tokens"], "max_tokens": limit}
        return short_canvas(self.plan, context, self._fields.get("gen_length") or default_gen_length, row)

    def _read(self, body: Json, listed_model: str) -> Completion:
        body = body | {"model": body.get("model") or listed_model}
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
        check_choice(self._client.shown, choice, text)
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
            stats.pop("forward_passes", None)  # The discarded candidates' passes are unknown.
        return Completion(text or "", choice.get("finish_reason"), stats, trace=stats.pop("trace", None))

    async def _score(self, server: AsyncClient, fields: Json, item: Item) -> Completion:
        async def score(pairs: Sequence[Pair]) -> Json:
            return await server.post("loglikelihood", fields | {"items": as_items(pairs)})

        pairs = item.scored_pairs
        if self.plan.is_version_1:
            body, cut = await score(pairs), 0
        else:
            body, cut = await score_with_left_cut(pairs, self.context, server.tokenize, score)
        try:
            entries = sorted(body["data"], key=lambda entry: entry["index"])
            values = [float(entry["loglikelihood"]) for entry, _ in zip(entries, item.continuations, strict=True)]
        except (KeyError, TypeError, ValueError) as error:
            raise GenerationError(f"{self._client.shown} sent no likelihoods: {body!r:.400}") from error
        return Completion.of_likelihoods(values, [entry.get("acdir") or {} for entry in entries], bool(cut))


def _request_fields(plan: Plan) -> dict[str, Any]:
    """Return only the fields that the user named, so strict servers accept them. The default is greedy decoding."""
    if plan.task.by_likelihood:
        return plan.likelihood_request() | (plan.client.extra_body or {})
    options = plan.engine.with_preset()
    named = options.model_dump(mode="json", include=options.model_fields_set & DecodingSettings.model_fields.keys())
    fields = {**named, **plan.request(), "temperature": 0.0 if options.no_sample else options.temperature}
    if "gen_length" in fields:
        fields.setdefault("max_tokens", fields["gen_length"])
    return fields | (plan.client.extra_body or {})


def _separates_thoughts(answer: Json) -> bool:
    """Return whether a reasoning parser has moved the thoughts out of `content`."""
    return any(each["message"].get(name) for each in answer["choices"] for name in ("reasoning_content", "reasoning"))


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
