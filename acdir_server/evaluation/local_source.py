"""Replies from an engine in this process."""

import contextlib
import gc
import logging
import sys
from collections.abc import AsyncIterator
from typing import Any

from acdir_server import identity
from acdir_server.errors import EngineStoppedError, GenerationError, RequestError, UsageError
from acdir_server.evaluation.options import LOCAL_OPTIONS, Plan
from acdir_server.evaluation.sources import Ask, Reply
from acdir_server.jobs import Result
from acdir_server.metrics.datafile import Item
from acdir_server.options import PATH_OPTIONS
from acdir_server.planner import Planner
from acdir_server.service import Service
from acdir_server.settings import RequestSettings
from acdir_server.setup import Setup

log = logging.getLogger(__name__)

# These decide where and how fast an engine runs. A run may resume with others.
_PLACEMENT = ("device", "kernels", "max_batch_size", "max_batch_tokens", "max_memory_gib", "stall_timeout_s")
# These act on requests before they reach the engine.
_PLANNING = ("respect_request_temperature", "respect_request_max_tokens")


class Engines:
    """The one loaded engine. It is kept for as long as evaluations differ only in their decoding settings."""

    def __init__(self, local_rank: int | None = None) -> None:
        self._local_rank = local_rank
        self._key: object = None
        self._service: Service | None = None

    async def service(self, setup: Setup, fingerprints: dict[str, str | None]) -> Service:
        """`fingerprints` are those that the run records. A matrix may have taken them hours ago."""
        options = setup.options.model_dump(include=set(LOCAL_OPTIONS) - set(_PLANNING))
        key = (options, fingerprints, setup.critic_path, setup.options.random_weights and setup.options.seed)
        if self._service is None or self._service.failure or key != self._key:
            await self.close()
            from acdir_server.engine.local import LocalService  # It imports torch.

            service = LocalService(self._placed(setup))
            await service.start(lambda result: None, lambda failure: None)
            log.info("Loaded %s: %s", setup.model_id, service.description)
            self._key, self._service = key, service
            if identity.fingerprints(setup) != fingerprints:
                await self.close()
                raise UsageError("The model's files have changed since this command began. Run it again.")
        return self._service

    def _placed(self, setup: Setup) -> Setup:
        from acdir_server.engine.loading.devices import device_of_rank  # It imports torch.

        device = device_of_rank(setup.options.device, self._local_rank)
        return setup if device == setup.options.device else Setup(setup.options.model_copy(update={"device": device}))

    async def close(self) -> None:
        if self._service is not None:
            await self._service.close()
            self._service = None
            # The next engine sizes itself by the memory that is free.
            gc.collect()
            if "torch" in sys.modules:
                sys.modules["torch"].cuda.empty_cache()


class LocalSource:
    def __init__(self, plan: Plan, engines: Engines) -> None:
        self._engines = engines
        self._setup = setup = Setup(plan.engine)
        self._planner = Planner(setup)
        self._request = RequestSettings(**plan.request())
        self.context = setup.context
        self.concurrency = plan.client.concurrency or max(1024, 2 * (setup.options.max_batch_size or 0))
        self.locations = {"model_id": setup.model_id, **setup.options.model_dump(include=set(PATH_OPTIONS))}
        setup.fetch_weights()
        self._fingerprints = identity.fingerprints(setup)
        self.settings = self._decoding_settings() | self._model_settings()

    def _decoding_settings(self) -> dict[str, Any]:
        """As a short prompt gets them, so that it does not matter how the flags spelled them."""
        settings = self._planner.jobs(["?"], self._request)[0].settings
        return settings.model_dump(mode="json", exclude={"n", "seed", "logit_bias", "top_logprobs", "trace"})

    def _model_settings(self) -> dict[str, Any]:
        setup = self._setup
        names = set(LOCAL_OPTIONS) - {*PATH_OPTIONS, *_PLACEMENT, *_PLANNING, "time_embed_dim"}
        uses_critic = self._planner.defaults.remask_method == "count_set"
        return setup.options.model_dump(mode="json", include=names) | {
            "max_model_len": setup.context,
            **self._fingerprints,
            **({} if uses_critic else {"critic_fingerprint": None}),
            "tokenizer_path": setup.options.tokenizer_path,
        }

    def count_tokens(self, question: str) -> int:
        return len(self._planner.jobs([question], RequestSettings())[0].prompt.ids)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        service = await self._engines.service(self._setup, self._fingerprints)

        async def ask(item: Item, seed: int) -> Reply:
            try:
                jobs = self._planner.jobs([item.messages], self._request.model_copy(update={"seed": seed}))
            except RequestError as error:
                if error.code == "context_length_exceeded":
                    return Reply("", refusal=str(error))
                raise GenerationError(str(error)) from error
            ticket = service.submit(jobs)
            try:
                (result,) = [event async for event in ticket if isinstance(event, Result)]
            finally:
                ticket.cancel()
            if result.status == "ok":
                return Reply(result.text, result.finish_reason, result.stats)
            if service.failure:
                raise EngineStoppedError(f"The engine stopped: {service.failure}")
            raise GenerationError(result.error or result.status)

        yield ask
