"""Replies from an engine in this process."""

import contextlib
import dataclasses
import gc
import hashlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from acdir_server import decoding
from acdir_server.client.left_cut import Pair, exceeds_context, score_with_left_cut
from acdir_server.config import identity
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.service import Service
from acdir_server.errors import EngineStoppedError, GenerationError, RequestError, UsageError
from acdir_server.evaluation.default_scorer import is_named_base, with_default_scorer
from acdir_server.evaluation.fitting import short_canvas
from acdir_server.evaluation.former_defaults import restore_former_defaults
from acdir_server.evaluation.options import LOCAL_OPTIONS, Plan
from acdir_server.evaluation.same_run import check_served
from acdir_server.evaluation.sources import PROMPT_END_TOKENS, Ask, Completion
from acdir_server.jobs import Job, Result, pick_best
from acdir_server.metrics.datafile import Item
from acdir_server.metrics.extraction import opens_thought
from acdir_server.options import CHOICE_OPTIONS, PATH_OPTIONS
from acdir_server.planner import Planner
from acdir_server.settings import RequestSettings, ScoringSettings
from acdir_server.settings.in_force import may_use_critic

log = logging.getLogger(__name__)

# These options affect only where and how fast an engine runs, so a run may resume with other values.
_PLACEMENT = (
    "device",
    "kernels",
    "max_batch_size",
    "max_batch_tokens",
    "max_memory_gib",
    "stall_timeout_s",
    "devices",
    "offload",
)
# These options act on requests before they reach the engine.
_PLANNING = ("respect_request_temperature", "respect_request_max_tokens")
# Built-in rules and policies are not hashed, so that an upgrade of ACDiR does not keep a run from resuming.
SHIPPED = (
    *("count_set", "low_confidence", "random", "confidence", "threshold"),
    *("entropy", "entropy_bounded", "margin", "sequential", "critic"),
)


class ModelFiles(NamedTuple):
    """The hashes of all files that an engine loads, under the keys of a stats row."""

    default: dict[str, str | None]
    adapters: dict[str, dict[str, Any]]  # By name.
    critics: dict[str, dict[str, Any]]  # By name.
    plugins: dict[str, str]

    @classmethod
    def read(cls, config: EngineConfig) -> Self:
        return cls(
            identity.fingerprints(config),
            {name: identity.adapter_identity(each) for name, each in config.adapters.served.items()},
            {name: identity.critic_identity(name, each.path) for name, each in config.critics.items()},
            identity.plugin_fingerprints(config),
        )


class Engines:
    """Holds one loaded engine, and reuses it while evaluations differ only in their decoding settings."""

    def __init__(self, local_rank: int | None = None) -> None:
        self._local_rank = local_rank
        self._key: object = None
        self._service: Service | None = None

    async def service(self, config: EngineConfig, files: ModelFiles) -> Service:
        """Return a service for `config`. After loading, check that the model's files are still the run's `files`."""
        options = config.options.model_dump(include=set(LOCAL_OPTIONS) - set(_PLANNING))
        key = (
            options,
            files,
            config.critic_path,
            config.calibrates or config.options.quantization != "int4",
            config.options.random_weights and config.options.seed,
        )
        if self._service is None or self._service.failure or key != self._key:
            await self.close()
            from acdir_server.engine.local import LocalService  # Imports torch.

            placed = self._placed(config)
            service = LocalService(placed)
            await service.start(lambda result: None, lambda failure: None)
            log.info("Loaded %s: %s", config.model_id, service.description)
            self._key, self._service = key, service
            if ModelFiles.read(placed) != files:
                await self.close()
                raise UsageError("The model's files have changed since this command began. Run it again.")
        return self._service

    def _placed(self, config: EngineConfig) -> EngineConfig:
        from acdir_server.engine.loading.devices import device_of_rank  # Imports torch.

        device = device_of_rank(config.options.device, self._local_rank, config.options.devices)
        if device == config.options.device:
            return config
        placed = EngineConfig(config.options.model_copy(update={"device": device}))
        placed.calibrates = config.calibrates
        return placed

    async def close(self) -> None:
        if self._service is not None:
            await self._service.close()
            self._service = None
            # The next engine sizes its cache from the free memory.
            gc.collect()
            if "torch" in sys.modules:
                sys.modules["torch"].cuda.empty_cache()


class LocalSource:
    def __init__(self, plan: Plan, engines: Engines) -> None:
        self._engines = engines
        self._config = config = EngineConfig(plan.engine)
        if plan.is_version_1:
            restore_former_defaults(config)
        try:
            self._planner = Planner(config).with_critic(plan.client.critic)
            self._adapter = config.adapters.resolve(plan.client.model)
        except RequestError as error:
            raise UsageError(str(error)) from error
        self.plan = plan = with_default_scorer(plan, self._is_chat_model)
        traced = {"trace": True} if plan.client.trace else {}
        self._request = RequestSettings(**plan.request(), **traced, model=self._adapter)
        self._scoring = None
        if plan.task.by_likelihood:
            bos = {"add_special_tokens": self._planner.defaults.add_special_tokens}
            self._scoring = ScoringSettings(**plan.likelihood_request() | bos, model=self._adapter)
        self.context = config.context
        self.concurrency = plan.client.concurrency or max(1024, 2 * (config.options.max_batch_size or 0))
        paths = config.options.model_dump(include=set(PATH_OPTIONS))
        self.locations = {"model_id": config.model_id, "family": config.family_name, **paths}
        config.fetch_weights()
        self._files = files = ModelFiles.read(config)
        chosen = files.adapters.get(self._adapter or "", {}) | files.critics.get(plan.client.critic or "", {})
        if self._adapter:
            self.locations |= {"model_id": self._adapter, "adapter_path": chosen["adapter"]}
        if plan.client.critic in config.critics:
            self.locations["critic_ckpt_path"] = str(self._planner.config.critic_path)
        # The hashes of the models that answer this run, which may be an adapter and a critic chosen by name.
        self._hashes = {name: chosen.get(name, each) for name, each in files.default.items()}
        own = self._scoring_settings(plan) if self._scoring else self._decoding_settings()
        self.settings = own | self._model_settings(own)

    def _is_chat_model(self) -> bool:
        tokenizer, options = self._config.tokenizer, self._config.options
        is_base = tokenizer.plain_turn_end or is_named_base(os.path.abspath(options.ckpt_path or "demo"))
        is_tuned = options.adapter_path or self._adapter or not is_base
        return bool(self._planner.defaults.use_chat_template and tokenizer.chat_template and is_tuned)

    def _scoring_settings(self, plan: Plan) -> dict[str, Any]:
        blocks = {"block_length": self._planner.defaults.block_length} if self._config.card.block_causal else {}
        return plan.likelihood_request() | blocks

    def _decoding_settings(self) -> dict[str, Any]:
        """Return the effective settings for a short prompt, so that equivalent schedules count as the same run."""
        settings = self._planner.jobs(["?"], self._request)[0].settings
        return settings.model_dump(
            mode="json", exclude={"n", "seed", "logit_bias", "top_logprobs", "trace", "trace_scores"}
        )

    def _model_settings(self, own: dict[str, Any]) -> dict[str, Any]:
        config = self._config
        names = set(LOCAL_OPTIONS) - {*PATH_OPTIONS, *CHOICE_OPTIONS, *_PLACEMENT, *_PLANNING, "time_embed_dim"}
        plugins = _source_hashes(config, own.get("remask_method"), own.get("unmask_policy"), own.get("algorithm"))
        return config.options.model_dump(mode="json", include=names) | {
            "max_model_len": config.context,
            **self._hashes,
            **(
                {} if may_use_critic({**own, "plugins": plugins}) else {"critic_fingerprint": None, "critic_hash": None}
            ),
            **({"plugins": plugins} if plugins else {}),
            "tokenizer_path": config.options.tokenizer_path,
        }

    def count_tokens(self, question: str) -> int:
        return len(self._planner.jobs([question], RequestSettings())[0].prompt.ids)

    def decoding(self) -> dict[str, Any]:
        return self.settings

    def check_model(self, earlier: dict[str, Any]) -> None:
        """Compare the model with stored replies, which may have hashes even if a version 1 `run.json` has none."""
        unknown = {"critic_hash"} if identity.has_plugin_critic(earlier) else set()  # Until the plug-in is built.
        check_served(earlier, earlier | {name: each for name, each in self._hashes.items() if name not in unknown})

    def needs_a_reply_to_check(self, earlier: dict[str, Any]) -> bool:
        return False

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        service = await self._engines.service(self._config, self._files)

        async def ask(item: Item, seed: int) -> Completion:
            try:
                if self._scoring:
                    return await self._score(service, item, self._scoring.model_copy(update={"seed": seed}))
                return await self._generate(service, item, seed)
            except RequestError as error:
                if exceeds_context(error):
                    return Completion("", refusal=str(error))
                raise GenerationError(str(error)) from error

        yield ask

    async def _generate(self, service: Service, item: Item, seed: int) -> Completion:
        jobs = self._planner.jobs([item.messages], self._request.model_copy(update={"seed": seed}))
        sizes = jobs[0].settings.model_dump(include={"gen_length", "block_length", "max_tokens"})
        sizes["prompt_tokens"] = len(jobs[0].prompt.ids) + len(jobs[0].prompt.suffix_ids)
        if reason := short_canvas(self.plan, self.context, self._planner.defaults.gen_length, sizes):
            return Completion("", refusal=reason)
        results = await _results(service, jobs)
        picked = pick_best(results)
        passes = sum(each.stats["forward_passes"] for each in results) / len(picked)
        cost = {"forward_passes": passes} if len(picked) < len(results) else {}  # Includes the discarded candidates.
        first, *further = (
            Completion(each.message.content, each.finish_reason, each.stats | cost, trace=each.trace or None)
            for each in picked
        )
        reply = dataclasses.replace(first, further_samples=tuple(further))
        prompt_end = self._config.tokenizer.decode(jobs[0].prompt.ids[-PROMPT_END_TOKENS:], skip_special=False)
        is_parsed = jobs[0].reply_format.starts_in_thought  # A reasoning parser has moved the thought out of `content`.
        return reply.inside_thought() if opens_thought(prompt_end) and not is_parsed else reply

    async def _score(self, service: Service, item: Item, settings: ScoringSettings) -> Completion:
        async def tokenize(text: str) -> list[int]:
            return self._config.tokenizer.encode(text)

        async def score(pairs: Sequence[Pair]) -> list[Result]:
            return await _results(service, self._planner.scoring_jobs(pairs, settings))

        pairs = item.scored_pairs
        if self.plan.is_version_1:
            results, cut = await score(pairs), 0
        else:
            results, cut = await score_with_left_cut(pairs, self.context, tokenize, score)
        values = {each.index: each.loglikelihood for result in results for each in result.likelihoods}
        ordered = [values[index] for index in range(len(pairs))]
        return Completion.of_likelihoods(ordered, [result.stats for result in results], bool(cut))


def _source_hashes(config: EngineConfig, rule: str | None, policy: str | None, algorithm: str | None) -> dict[str, str]:
    """Return source hashes of the user's code in use: plug-ins, or files added to the package's folder."""
    hashes = {name: config.plugins[name].sha256 for name in (rule, policy) if name and name in config.plugins}
    hashes |= {name: plugin.sha256 for name, plugin in config.sampler_plugins.items() if name == algorithm}
    for name, folder in ((rule, "rules"), (policy, "policies")):
        file = Path(decoding.__file__).parent / folder / f"{name}.py"
        if name and name not in SHIPPED and file.is_file():
            hashes[name] = hashlib.sha256(file.read_bytes()).hexdigest()
    return {name: digest[:16] for name, digest in hashes.items()}


async def _results(service: Service, jobs: list[Job]) -> list[Result]:
    """Run the jobs and return their results in order. Raise if any job failed."""
    outputs = service.submit(jobs)
    try:
        results = [event async for event in outputs if isinstance(event, Result)]
    finally:
        outputs.cancel()
    if failed := next((result for result in results if result.status != "ok"), None):
        if service.failure:
            raise EngineStoppedError(f"The engine stopped: {service.failure}")
        raise GenerationError(failed.error or failed.status)
    return sorted(results, key=lambda result: result.job.item_index)
