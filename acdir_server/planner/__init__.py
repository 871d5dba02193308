"""Turns a request into jobs: merges its settings with the defaults, builds prompts, resolves canvas, steps, seeds."""

import functools
import logging
import random
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.plugins import check_options_are_taken
from acdir_server.decoding.schedule import Schedule, divide_up, steps_per_block
from acdir_server.errors import RequestError, UsageError
from acdir_server.jobs import GivenCanvas, Hole, Job
from acdir_server.planner.given_canvas import CanvasPart, canvas_settings, given_canvas, with_steps_over_holes
from acdir_server.planner.holes import hole_ceiling, own_suffix, prompt_around, unknown_hole
from acdir_server.planner.judging_jobs import judging_jobs, replay_request
from acdir_server.planner.reply_formats import with_reply_formats
from acdir_server.planner.scoring_jobs import ScoredItem, scoring_jobs
from acdir_server.planner.settings_checks import check_ids, check_settings
from acdir_server.planner.token_limits import token_limits
from acdir_server.settings import (
    CACHED_MODES,
    SCHEDULE_SETTINGS,
    STEPLESS_POLICIES,
    USUAL_BLOCK_LENGTH,
    RequestSettings,
    ScoringSettings,
)
from acdir_server.text.continuations import TextOrIds
from acdir_server.text.grammar.compiler import Grammar
from acdir_server.text.prompts import Prompt, chat_prompt

log = logging.getLogger(__name__)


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
        self._block_steps(
            RequestSettings(), self.defaults.gen_length, self.defaults.block_length or self.defaults.gen_length
        )

    def jobs(
        self, inputs: Sequence[Input], request: RequestSettings, retry_count: int = 0, compile_grammar: bool = True
    ) -> list[Job]:
        """Return a request's jobs, `n` or `best_of` per input, or raise `RequestError`. Thread-safe."""
        received = time.time()
        settings = self.merge(request)
        check_settings(self.config, settings)
        open_ended = self._is_open_ended(request, settings)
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
            length = self._canvas(prompt, hole, open_ended, request, settings, fixed.get("gen_length"))
            if settings.min_tokens > (longest := min(settings.max_tokens or length, length)):
                raise RequestError(f"The reply can have at most {longest} tokens. Lower min_tokens.", "min_tokens")
            schedule = self._schedule(with_steps_over_holes(canvas, request) if canvas else request, settings, length)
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
        return with_reply_formats(self.config, jobs, compile_grammar)

    def scoring_jobs(self, items: Sequence[ScoredItem], request: ScoringSettings, retry_count: int = 0) -> list[Job]:
        """Return the jobs that score the items, or raise `RequestError`. `Likelihood.index` names the item."""
        block_length, seed = self.defaults.block_length or USUAL_BLOCK_LENGTH, self._seed(request.seed)
        shared = request.model_dump(include={"cfg_scale", "add_special_tokens", "cache_salt"})
        algorithm = self.defaults.algorithm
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
        is_seeded = self.config.card.seeded_blocks  # Only its algorithm `diffusion` judges.
        settings = self.merge(request.model_copy(update={"algorithm": "diffusion"}) if is_seeded else request)
        (generation,) = self.jobs([prompt], replay_request(self.config, request, settings.remask_method), retry_count)
        return judging_jobs(self.config, generation, answers, settings.block_length)

    def _seed(self, given: int | None) -> int:
        return self._seeds.getrandbits(31) if given is None else given

    def _plugin_options(self, request: RequestSettings, settings: RequestSettings) -> dict[str, Any]:
        """Return the options of the rule and policy in use. The request's keys override the flag's."""
        config = self.config
        chosen = (config.rule_plugins.get(settings.remask_method), config.policy_plugins.get(settings.unmask_policy))
        in_use = [plugin for plugin in chosen if plugin]
        check_options_are_taken(request.plugin_options, in_use)
        given = self.defaults.plugin_options | request.plugin_options
        return {key: value for plugin in in_use for key, value in plugin.effective_options(given).items()}

    def _schedule(self, request: RequestSettings, settings: RequestSettings, length: int) -> dict[str, Any]:
        card, context, block_length = self.config.card, self.config.context, settings.block_length or length
        if card.canvas_length:  # Its sampler has no schedule, and also goes by the name `diffusion`.
            return {"gen_length": length, "algorithm": "renoise"}
        if card.schedule == "dream":  # Dream's commits per step depend on the block's true length.
            block_length = min(block_length, length)
        block_steps = self._block_steps(request, length, block_length)
        steps = Schedule(length, block_length, block_steps).steps
        if block_steps > context:  # Restate one huge block with values that pass validation if sent again.
            block_length, block_steps = (
                (block_length, block_length) if card.block_causal else (length, min(steps, length))
            )
        cached_dream = card.schedule == "dream" and settings.llada_fast_mode in CACHED_MODES
        if cached_dream and block_steps == 1 < block_length and settings.unmask_policy not in STEPLESS_POLICIES:
            raise RequestError(
                "With a cache, Dream's first step in a block commits one token. Give each block two steps or more.",
                "block_steps",
            )
        sizes = {"gen_length": length, "block_length": block_length}
        return sizes | {"block_steps": block_steps, "steps": min(steps, context), "tokens_per_step": 0}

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
        return defaults.model_copy(update=named)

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

    def _is_open_ended(self, request: RequestSettings, settings: RequestSettings) -> bool:
        """Return whether the reply may fill the context: the model is block-causal, and no setting gives a length."""
        counts_over_canvas = request.steps and not (request.block_steps or self.config.card.steps_per_block)
        is_sized = "gen_length" in settings.model_fields_set or settings.max_tokens or counts_over_canvas
        return self.config.card.block_causal and not (is_sized or settings.ignore_eos)

    def _canvas(
        self,
        prompt: Prompt,
        hole: Hole | None,
        open_ended: bool,
        request: RequestSettings,
        settings: RequestSettings,
        given_length: int | None,
    ) -> int:
        """Return the canvas length. A closing token such as BERT's [SEP] takes room, but does not set `has_suffix`."""
        has_suffix = bool(own_suffix(self.config, prompt))
        taken = len(prompt.ids) + len(prompt.suffix_ids)
        room = self.config.context - taken
        if self.config.card.block_causal:
            room = self.config.card.whole_blocks(
                self.config.context, taken, 1 if settings.in_order else settings.block_length
            )
        if has_suffix and settings.llada_fast_mode == "truncate_future":
            raise RequestError("truncate_future would hide the suffix. Use another llada_fast_mode.", "suffix")
        if given_length:
            length = given_length
        elif hole:
            length = hole_ceiling(self.config, hole, settings)
        elif "gen_length" in request.model_fields_set:
            length = settings.gen_length
        elif open_ended:
            length = min(self.config.max_gen_length, room)
        elif settings.max_tokens and has_suffix:
            length = settings.max_tokens
        elif settings.max_tokens:
            block_length = 1 if settings.in_order else settings.block_length or USUAL_BLOCK_LENGTH
            whole_blocks = divide_up(settings.max_tokens, block_length) * block_length
            length = min(whole_blocks, self.config.max_gen_length, room)
        else:
            length = min(settings.gen_length, room)
            if 0 < room < settings.gen_length < self.config.context:
                _warn_of_short_canvas(settings.gen_length)
        if not 1 <= length <= room:
            raise RequestError(
                f"This model's maximum context length is {self.config.context} tokens (--max_model_len). The prompt "
                f"takes {taken}, which leaves no room for {max(length, 1)} more. Shorten the prompt or the answer.",
                "gen_length" if room > 0 and "gen_length" in request.model_fields_set else None,
                "context_length_exceeded",
            )
        return length

    def _block_steps(self, request: RequestSettings, length: int, block_length: int) -> int:
        """Return the steps per block, from the highest source that sets any. Only a request's `steps` use `length`."""
        sources = [
            (request.named(), length),
            *(
                (layer, self.defaults.gen_length)
                for layer in self.config.layers_under(request.named().get("algorithm"))[::-1]
            ),
        ]
        per_block = self.config.card.steps_per_block
        for source, canvas in sources:
            steps, block_steps, tokens = (source.get(name, 0) for name in SCHEDULE_SETTINGS)
            if block_steps:
                total = Schedule(canvas, block_length, block_steps).steps
                agree = steps_per_block(steps, canvas, block_length) == block_steps or (
                    per_block and steps == block_steps
                )
                if steps not in (0, total) and not agree:
                    _warn_of_step_mismatch(steps, block_steps, total)
                return block_steps
            if steps:
                return min(steps, block_length) if per_block else steps_per_block(steps, canvas, block_length)
            if tokens:
                return divide_up(block_length, tokens)
        return block_length


@functools.cache
def _warn_of_short_canvas(gen_length: int) -> None:
    log.warning(
        "A prompt leaves less than gen_length %d in the context. Such prompts get a shorter canvas.", gen_length
    )


@functools.lru_cache(maxsize=64)
def _warn_of_step_mismatch(steps: int, block_steps: int, total: int) -> None:
    log.warning("steps %d disagrees with block_steps %d, which wins and gives %d steps.", steps, block_steps, total)
