"""Parsing a request's bytes into jobs. Parsing runs in threads, so that a large request blocks no other."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from acdir_server.api.bodies import LARGE_BODY, BodyReader, while_connected
from acdir_server.api.compile_queue import CompileQueue
from acdir_server.api.errors import ApiError, as_api_error
from acdir_server.api.fields import FieldChecker, accept_any_role_if_flattened, check_start_options
from acdir_server.api.limits import check_count, check_lists, max_body_entries, tool_texts
from acdir_server.api.official_fields import translate_official_fields
from acdir_server.api.options import ServerOptions
from acdir_server.api.reply_size import fit_reply_size
from acdir_server.api.request_ids import with_client_id
from acdir_server.api.schemas import GenerationRequest
from acdir_server.api.wire import parse_object
from acdir_server.config.identity import plugin_fingerprints
from acdir_server.errors import OverloadedError, RequestError
from acdir_server.jobs import Job
from acdir_server.planner import Input, Planner, Raw
from acdir_server.settings import RequestSettings
from acdir_server.settings.in_force import idle_settings
from acdir_server.settings.tools import Tool

log = logging.getLogger(__name__)

T = TypeVar("T")
Body = TypeVar("Body", bound=GenerationRequest)


class RequestParser:
    def __init__(self, planner: Planner, options: ServerOptions) -> None:
        self._planner = planner
        self._options = options
        self._bodies = BodyReader(options.max_body_bytes)
        self._grammars = CompileQueue(planner.config.grammars, options.max_waiting_sequences)
        self._fields = FieldChecker()
        self._warned_of: set[str] = set()
        # Large bodies have their own pool, so that they never occupy the threads that small bodies need.
        self._small = ThreadPoolExecutor(2, "acdir-intake")
        self._large = ThreadPoolExecutor(1, "acdir-intake-large")

    async def read(self, request: Request, work: Callable[[dict[str, Any]], T], flag: str = "max_body_bytes") -> T:
        """Parse the body and return `work(data)`. `flag` may name a second limit on the body's size."""
        limit, flag = min((getattr(self._options, name), name) for name in (flag, "max_body_bytes"))
        async with self._bodies.read(request, limit, flag) as body:
            threads = self._large if len(body) > LARGE_BODY else self._small
            running = asyncio.get_running_loop().run_in_executor(threads, self._parse_and_work, body, work)
            outcome = await while_connected(request, running)
        if isinstance(outcome, ApiError):
            raise outcome
        return outcome

    def _parse_and_work(self, body: bytearray, work: Callable[[dict[str, Any]], T]) -> T | ApiError:
        """Run `work` on the parsed body. An error is returned as a copy: its traceback would keep the body alive."""
        try:
            data = parse_object(body, self._options.max_json_depth, max_body_entries(self._options))
            check_lists(data, self._options)
            data = {name: value for name, value in data.items() if value is not None}
            accept_any_role_if_flattened(data, self._planner.defaults)
            return work(data)
        except (RequestError, ValidationError, OverloadedError) as error:
            return as_api_error(error)

    async def plan(
        self, request: Request, model: type[Body], waiting: int, adapt: Callable[[dict[str, Any]], Any] = dict
    ) -> tuple[Body, list[Job]]:
        """`adapt` may rewrite the parsed body first."""
        retries = retry_count(request)
        body, jobs = await self.read(request, lambda data: self._plan(adapt(data), model, waiting, retries))
        if jobs[0].grammar:
            await while_connected(request, self._grammars.compile(jobs[0].grammar, len(jobs)))
        return body, with_client_id(jobs, request.scope)

    def check_room(self, count: int, waiting: int) -> None:
        limit = self._options.max_waiting_sequences
        if waiting + count > limit:
            raise OverloadedError(
                f"{waiting} sequences are waiting, and at most {limit} may (--max_waiting_sequences). Try again soon."
            )

    def checked_fields(self, data: Mapping[str, Any], model: type[BaseModel]) -> dict[str, Any]:
        translated = translate_official_fields(data)
        self._fields.check(translated, model)
        check_start_options(translated, self._planner.config)
        if not self._planner.config.adapters.slots and isinstance(translated.get("model"), str):
            # A server without adapter slots answers under any model name.
            return {name: value for name, value in translated.items() if name != "model"}
        return translated

    def _plan(self, data: Mapping[str, Any], model: type[Body], waiting: int, retries: int) -> tuple[Body, list[Job]]:
        body = model.model_validate(self.checked_fields(data, model))
        settings, inputs = body.settings(), body.inputs()
        count, field = body.candidates, "best_of" if body.candidates > body.n else "n"
        check_count(count, f"choices for each prompt, {field}", "max_n", self._options, field)
        check_count(count * len(inputs), "choices in all", "max_waiting_sequences", self._options, field)
        for each in inputs:
            self.refuse_overlong(each, settings.tools)
        self.check_room(count * len(inputs), waiting)
        planned = self._planner.jobs(inputs, settings, retries, compile_grammar=False)
        jobs = fit_reply_size(body, [replace(job, streamed=body.stream) for job in planned], self._options)
        self.warn_of_idle_fields(settings, jobs[0].settings)
        return body, jobs

    def warn_of_idle_fields(self, request: RequestSettings, effective: RequestSettings) -> None:
        """Warn once for each field that has no effect. Fields at their default are skipped: clients send many."""
        config, defaults = self._planner.config, self._planner.defaults
        values = vars(effective) | {"family": config.family_name, "plugins": plugin_fingerprints(config)}
        for name, reason in idle_settings(values).items():
            is_changed = name in request.model_fields_set and getattr(request, name) != getattr(defaults, name)
            if is_changed and name not in self._warned_of:
                self._warned_of.add(name)
                log.warning("A request's %s has no effect: %s. This is logged once.", name, reason)

    def refuse_overlong(self, given: Input, tools: Sequence[Tool] = ()) -> None:
        """Refuse a prompt far beyond the context without tokenising all of it. The planner checks the close cases."""
        config = self._planner.config
        if isinstance(given, Raw) and not isinstance(given.prompt, str) and len(given.prompt) > 2 * config.context:
            hopeless = True
        else:
            hopeless = config.tokenizer.far_exceeds([*texts_of(given), *tool_texts(given, tools)], config.context)
        if hopeless:
            raise RequestError(
                f"This model's maximum context length is {config.context} tokens (--max_model_len). The prompt takes "
                f"more than {2 * config.context}. Shorten it.",
                code="context_length_exceeded",
            )


def retry_count(request: Request) -> int:
    attempt = request.headers.get("x-stainless-retry-count", "")
    return int(attempt) if attempt.isascii() and attempt.isdigit() and len(attempt) < 10 else 0


def texts_of(given: Input) -> list[str]:
    if isinstance(given, Raw):
        return [text for text in (given.prompt, given.suffix) if isinstance(text, str)]
    return [given] if isinstance(given, str) else [message["content"] for message in given]
