"""Turns a request into jobs: merges its settings with the defaults, builds prompts, resolves canvas, steps, seeds."""

import copy
import random
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.plugins import check_options_are_taken
from acdir_server.errors import RequestError, UsageError
from acdir_server.jobs import GivenCanvas, Job
from acdir_server.planner.given_canvas import CanvasPart, canvas_settings, given_canvas, with_steps_over_holes
from acdir_server.planner.holes import own_suffix, prompt_around, unknown_hole
from acdir_server.planner.judging_jobs import judging_jobs, replay_request
from acdir_server.planner.reply_formats import with_reply_formats
from acdir_server.planner.reply_length import is_open_ended, reply_length
from acdir_server.planner.sampler_checks import check_sampler_job
from acdir_server.planner.scoring_jobs import ScoredItem, scoring_jobs
from acdir_server.planner.settings_checks import check_ids, check_settings
from acdir_server.planner.steps import resolve_block_steps, schedule_settings
from acdir_server.planner.token_limits import token_limits
from acdir_server.settings import USUAL_BLOCK_LENGTH, RequestSettings, ScoringSettings
from acdir_server.text.continuations import TextOrIds
from acdir_server.text.grammar.compiler import Grammar
from acdir_server.text.prompts import Prompt, chat_prompt


@dataclass(frozen=True)
class Raw:
    """A prompt that gets no chat template: text or token ids. With a suffix, the reply lies between the two."""

    prompt: str | Sequence[int]
    suffix: str | None = None
    canvas: Sequence[CanvasPart] | None = None  # What follows the prompt: texts, lists of ids and `{"masks": N}`.
    is_document: bool = False  # Whether special-token strings and FIM markers in the prompt and suffix stay text.


# A string is one user message. Messages have a `role` and text as `content`.
Input = str | Sequence[Mapping[str, Any]] | Raw


class Planner:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._critic: str | None = None  # Among `config.critics`.
        self._seeds = random.Random(config.options.named().get("seed"))
        self.defaults = RequestSettings(**config.defaults())
        try:
            check_settings(self.config, self.defaults)
            check_options_are_taken(self.defaults.plugin_options, config.plugins.values())
            self._plugin_options(RequestSettings(), self.defaults)
            asked = config.options.named().get("gen_length", 0)
            if asked >= config.context:
                raise RequestError(f"gen_length {asked} leaves no room in a context of {config.context}. Lower it.")
        except RequestError as error:
            raise UsageError(str(error)) from error
        # Warn about conflicting step flags at startup, not at the first request.
        length = self.defaults.gen_length
        resolve_block_steps(config, RequestSettings(), length, self.defaults.block_length or length, length)

    def with_critic(self, name: str | None) -> "Planner":
        """Return the planner of the requests that name this critic. It has that critic's defaults and checks."""
        options = self.config.options
        # A stats row names the default critic by its path.
        is_default = name not in self.config.critics and name == (options.critic_ckpt_path or "demo")
        if name in (None, self._critic) or (is_default and self.config.critic_path):
            return self
        planner = copy.copy(self)
        planner.config, planner._critic = self.config.with_critic(str(name)), name
        planner.defaults = RequestSettings(**planner.config.defaults())
        return planner

    def jobs(
        self, inputs: Sequence[Input], request: RequestSettings, retry_count: int = 0, compile_grammar: bool = True
    ) -> list[Job]:
        """Return a request's jobs, `n` or `best_of` per input, or raise `RequestError`. Thread-safe."""
        if (planner := self.with_critic(request.critic)) is not self:
            return planner.jobs(inputs, request, retry_count, compile_grammar)
        received = time.time()
        settings = self.merge(request)
        check_settings(self.config, settings)
        open_ended = is_open_ended(self.config, request, settings)
        options = self._plugin_options(request, settings)
        form = settings.structured_outputs
        grammar = Grammar(form) if form else None
        if grammar and compile_grammar:
            self.config.grammars.compile(grammar)
        request_id = uuid.uuid4().hex
        jobs: list[Job] = []
        prompts = [self._prompt(each, settings) for each in inputs]
        canvases = self._given_canvases(inputs, settings)
        limits = {
            has_canvas: token_limits(self.config, settings, has_canvas) for has_canvas in set(map(bool, canvases))
        }
        for prompt, canvas in zip(prompts, canvases, strict=True):
            hole = unknown_hole(self.config, prompt, request, settings.block_length)
            fixed = canvas_settings(canvas, request, settings, bool(own_suffix(self.config, prompt))) if canvas else {}
            length = reply_length(self.config, prompt, hole, open_ended, request, settings, fixed.get("gen_length"))
            if settings.min_tokens > (longest := min(settings.max_tokens or length, length)):
                raise RequestError(f"The reply can have at most {longest} tokens. Lower min_tokens.", "min_tokens")
            asked = with_steps_over_holes(canvas, request) if canvas else request
            schedule = schedule_settings(self.config, asked, settings, length, self.defaults.gen_length)
            settled = {**schedule, **fixed, "plugin_options": options}
            if settings.edit_threshold == 1:  # No confidence exceeds 1, so editing is off.
                settled["edit_threshold"] = None
            seed = self._seed(settings.seed)
            holes: dict[str, Any] = {"hole": hole, "canvas": canvas}
            for choice in range(settings.candidates):
                own = settings.model_copy(update={**settled, "seed": seed + choice})
                candidate = choice if settings.candidates > settings.n else 0
                job = Job(request_id, len(jobs), prompt, own, retry_count, received, token_limits=limits[bool(canvas)])
                jobs.append(replace(job, candidate=candidate, grammar=grammar, open_ended=open_ended, **holes))
        jobs = with_reply_formats(self.config, jobs, compile_grammar)
        for job in jobs if settings.algorithm in self.config.sampler_plugins else ():
            check_sampler_job(job)
        return jobs

    def scoring_jobs(self, items: Sequence[ScoredItem], request: ScoringSettings, retry_count: int = 0) -> list[Job]:
        """Return the jobs that score the items, or raise `RequestError`. `Likelihood.index` names the item."""
        block_length, seed = self.defaults.block_length or USUAL_BLOCK_LENGTH, self._seed(request.seed)
        shared = request.model_dump(include={"cfg_scale", "add_special_tokens", "cache_salt"})
        shared["model"] = self.config.adapters.resolve(request.model)
        algorithm = "diffusion" if self.defaults.algorithm in self.config.sampler_plugins else self.defaults.algorithm
        if "autoregressive" in self.config.card.algorithms:
            algorithm, block_length = "autoregressive", 1
        settings = RequestSettings(algorithm=algorithm, block_length=block_length, seed=seed, **shared)
        if settings.algorithm == "autoregressive":  # One pass is exact.
            check_settings(self.config, settings)
            request = request.model_copy(update={"samples": 1})
        return scoring_jobs(self.config, items, request, settings, retry_count)

    def judging_jobs(
        self, prompt: Input, answers: Sequence[TextOrIds], request: RequestSettings, retry_count: int = 0
    ) -> list[Job]:
        """Return a job for each answer to judge, in order, or raise `RequestError`."""
        if (planner := self.with_critic(request.critic)) is not self:
            return planner.judging_jobs(prompt, answers, request, retry_count)
        is_seeded = self.config.card.seeded_blocks  # Only its algorithm `diffusion` judges.
        settings = self.merge(request.model_copy(update={"algorithm": "diffusion"}) if is_seeded else request)
        (generation,) = self.jobs([prompt], replay_request(self.config, request, settings.remask_method), retry_count)
        return judging_jobs(self.config, generation, answers, settings.block_length)

    def _seed(self, given: int | None) -> int:
        return self._seeds.getrandbits(31) if given is None else given

    def _plugin_options(self, request: RequestSettings, settings: RequestSettings) -> dict[str, Any]:
        """Return the options of the plug-ins in use. The request's keys override the flag's."""
        config = self.config
        chosen = (config.rule_plugins.get(settings.remask_method), config.policy_plugins.get(settings.unmask_policy))
        in_use = [plugin for plugin in (*chosen, config.sampler_plugins.get(settings.algorithm)) if plugin]
        check_options_are_taken(request.plugin_options, in_use)
        given = self.defaults.plugin_options | request.plugin_options
        return {key: value for plugin in in_use for key, value in plugin.effective_options(given).items()}

    def merge(self, request: RequestSettings) -> RequestSettings:
        """Return the defaults, overridden by the request's settings."""
        named = request.named(RequestSettings)
        if "chat_template_kwargs" in named:
            named["chat_template_kwargs"] = self.defaults.chat_template_kwargs | request.chat_template_kwargs
        if not self.config.options.respect_request_temperature:
            named.pop("temperature", None)
        if not self.config.options.respect_request_max_tokens:
            named.pop("max_tokens", None)
        changes_algorithm = named.get("algorithm", self.defaults.algorithm) != self.defaults.algorithm
        is_usual = not (self.config.critic_settings or changes_algorithm)
        defaults = self.defaults if is_usual else RequestSettings(**self.config.defaults(named))
        chosen = {"model": self.config.adapters.resolve(request.model), "critic": self._critic}
        return defaults.model_copy(update=named | chosen)

    def _given_canvases(self, inputs: Sequence[Input], settings: RequestSettings) -> list[GivenCanvas | None]:
        """Return each input's canvas. The prompts of an HTTP request share one, which is encoded once."""
        given = [each.canvas if isinstance(each, Raw) else None for each in inputs]
        distinct = {id(parts): parts for parts in given if parts is not None}
        encoded = {key: given_canvas(self.config, parts, settings) for key, parts in distinct.items()}
        return [encoded.get(id(parts)) for parts in given]

    def _prompt(self, given: Input, settings: RequestSettings) -> Prompt:
        tokenizer = self.config.tokenizer
        if isinstance(given, Raw):
            if not isinstance(given.prompt, str):
                check_ids(self.config, given.prompt, "prompt")
            return prompt_around(
                self.config, given.prompt, given.suffix, given.is_document, settings.add_special_tokens
            )
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return chat_prompt(tokenizer, messages, settings, tools=settings.tools)
