"""From a request to jobs: lay its settings over the defaults, build the prompts, and settle canvas, steps and seeds."""

import functools
import logging
import random
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from acdir_server.decoding.schedule import Schedule, divide_up, steps_per_block
from acdir_server.errors import RequestError, UsageError
from acdir_server.jobs import Job
from acdir_server.networks.critic_config import HOW_TO_TRAIN
from acdir_server.settings import CACHED_MODES, RequestSettings
from acdir_server.setup import Setup
from acdir_server.text.prompts import Prompt, chat_prompt, raw_prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Raw:
    """A prompt that gets no chat template: text or token ids. With a suffix, the canvas lies between the two."""

    prompt: str | Sequence[int]
    suffix: str | None = None


# A string is one user message. Messages have a `role` and text as `content`.
Input = str | Sequence[Mapping[str, str]] | Raw


class Planner:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._seeds = random.Random(setup.options.seed)
        self.defaults = RequestSettings(**{name: value for layer in setup.layers for name, value in layer.items()})
        try:
            self._check(self.defaults)
            asked = setup.options.named().get("gen_length", 0)
            if asked >= setup.context:
                raise RequestError(f"gen_length {asked} leaves no room in a context of {setup.context}. Lower it.")
        except RequestError as error:
            raise UsageError(str(error)) from error
        # Flags whose steps disagree are warned of now, not at the first request.
        self._block_steps(RequestSettings(), self.defaults.gen_length, self.defaults.block_length)

    def jobs(self, inputs: Sequence[Input], request: RequestSettings, retry_count: int = 0) -> list[Job]:
        """The jobs of one request, `n` for each input, or a `RequestError`. Any thread may call this."""
        received = time.time()
        settings = self._merge(request)
        self._check(settings)
        request_id = uuid.uuid4().hex
        jobs: list[Job] = []
        for given, prompt in [(each, self._prompt(each, settings)) for each in inputs]:
            length = self._canvas(prompt, isinstance(given, Raw) and bool(given.suffix), request, settings)
            block_steps = self._block_steps(request, length, settings.block_length)
            steps = Schedule(length, settings.block_length, block_steps).steps
            settled = {"gen_length": length, "block_steps": block_steps, "steps": min(steps, self.setup.context)}
            if block_steps > self.setup.context:  # One huge block, said in terms that a request may send again.
                settled |= {"block_length": length, "block_steps": min(steps, length)}
            seed = self._seeds.getrandbits(31) if settings.seed is None else settings.seed
            for choice in range(settings.n):
                own = settings.model_copy(update={**settled, "seed": seed + choice})
                jobs.append(Job(request_id, len(jobs), prompt, own, retry_count, received))
        return jobs

    def _merge(self, request: RequestSettings) -> RequestSettings:
        named = request.named(RequestSettings)
        if not self.setup.options.respect_request_temperature:
            named.pop("temperature", None)
        if not self.setup.options.respect_request_max_tokens:
            named.pop("max_tokens", None)
        return self.defaults.model_copy(update=named)

    def _check(self, settings: RequestSettings) -> None:
        setup = self.setup
        if settings.remask_method == "count_set" and "count_set" not in setup.remask_methods:
            raise RequestError(
                "remask_method count_set needs a critic. Start with --critic_ckpt_path, or use actor_only. "
                + HOW_TO_TRAIN,
                "remask_method",
            )
        if settings.remask_method not in setup.remask_methods:
            known = ", ".join(sorted(setup.remask_methods))
            raise RequestError(f"remask_method {settings.remask_method!r} is unknown. Use {known}.", "remask_method")
        if settings.llada_fast_mode in CACHED_MODES and not setup.card.supports_cache:
            raise RequestError(
                f"A {setup.card.architecture} actor has no cache for {settings.llada_fast_mode}. "
                "Use full_window or truncate_future.",
                "llada_fast_mode",
            )
        for name in ("steps", "block_steps"):
            if getattr(settings, name) > setup.context:
                raise RequestError(f"{name} may be at most the context length, {setup.context}. Lower it.", name)
        self._check_ids(settings.logit_bias, "logit_bias")

    def _check_ids(self, ids: Sequence[int] | Mapping[int, float], field: str) -> None:
        size = self.setup.card.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise RequestError(f"{field} holds a token id that the model lacks. Use ids from 0 to {size - 1}.", field)

    def _prompt(self, given: Input, settings: RequestSettings) -> Prompt:
        tokenizer = self.setup.tokenizer
        if isinstance(given, Raw):
            if not isinstance(given.prompt, str):
                self._check_ids(given.prompt, "prompt")
            return raw_prompt(tokenizer, given.prompt, given.suffix)
        return chat_prompt(
            tokenizer, [{"role": "user", "content": given}] if isinstance(given, str) else given, settings
        )

    def _canvas(self, prompt: Prompt, has_suffix: bool, request: RequestSettings, settings: RequestSettings) -> int:
        """A tokenizer's closing token, such as BERT's [SEP], follows the canvas too, but is no suffix."""
        taken = len(prompt.ids) + len(prompt.suffix_ids)
        room = self.setup.context - taken
        if has_suffix and settings.llada_fast_mode == "truncate_future":
            raise RequestError("truncate_future would hide the suffix. Use another llada_fast_mode.", "suffix")
        if "gen_length" in request.model_fields_set:
            length = settings.gen_length
        elif settings.max_tokens and has_suffix:
            length = settings.max_tokens
        elif settings.max_tokens:
            whole_blocks = divide_up(settings.max_tokens, settings.block_length) * settings.block_length
            length = min(whole_blocks, self.setup.max_gen_length, room)
        else:
            length = min(settings.gen_length, room)
            if 0 < room < settings.gen_length < self.setup.context:
                _warn_of_short_canvas(settings.gen_length)
        if not 1 <= length <= room:
            raise RequestError(
                f"This model's maximum context length is {self.setup.context} tokens (--max_model_len). The prompt "
                f"takes {taken}, which leaves no room for {max(length, 1)} more. Shorten the prompt or the answer.",
                "gen_length" if room > 0 and "gen_length" in request.model_fields_set else None,
                "context_length_exceeded",
            )
        return length

    def _block_steps(self, request: RequestSettings, length: int, block_length: int) -> int:
        """The highest source that names a schedule decides. Only a request's `steps` count over the actual canvas."""
        sources = [(request.named(), length), *((layer, self.defaults.gen_length) for layer in self.setup.layers[::-1])]
        for source, canvas in sources:
            steps, block_steps = source.get("steps", 0), source.get("block_steps", 0)
            if block_steps:
                total = Schedule(canvas, block_length, block_steps).steps
                if steps not in (0, total) and steps_per_block(steps, canvas, block_length) != block_steps:
                    _warn_once(steps, block_steps, total)
                return block_steps
            if steps:
                return steps_per_block(steps, canvas, block_length)
        return divide_up(block_length, 2)


@functools.cache
def _warn_of_short_canvas(gen_length: int) -> None:
    log.warning(
        "A prompt leaves less than gen_length %d in the context. Such prompts get a shorter canvas.", gen_length
    )


@functools.lru_cache(maxsize=64)
def _warn_once(steps: int, block_steps: int, total: int) -> None:
    log.warning("steps %d disagrees with block_steps %d, which wins and gives %d steps.", steps, block_steps, total)
