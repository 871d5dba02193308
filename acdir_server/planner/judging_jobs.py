"""Turns answers to judge into jobs. Each job replays one answer on the canvas that a generation would have had."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.schedule import Schedule
from acdir_server.errors import RequestError
from acdir_server.jobs import Job
from acdir_server.planner.settings_checks import no_judge
from acdir_server.settings import USUAL_BLOCK_LENGTH, DecodingSettings, RequestSettings
from acdir_server.settings.in_force import JUDGING_SETTINGS
from acdir_server.text.continuations import TextOrIds

_REPLAY = RequestSettings(algorithm="diffusion", unmask_policy="threshold", confidence_threshold=0.99, max_tries=1)


def replay_request(config: EngineConfig, request: RequestSettings, remask_method: str) -> RequestSettings:
    """Return the request with every other decoding setting named, so that no default of the server applies."""
    if config.card.is_only_autoregressive:
        raise RequestError(
            f"Judging needs a diffusion model and its critic, and {config.family_name} is autoregressive. "
            "Compare the answers' log-likelihoods instead."
        )
    replay = RequestSettings(**config.card.defaults) if config.card.canvas_length else _REPLAY
    for name in sorted(request.model_fields_set - JUDGING_SETTINGS - {"trace", "trace_scores"}):
        if getattr(request, name) != getattr(replay, name):
            raise RequestError(f"{name} does not apply to judging. Leave it out.", name, "unsupported_parameter")
    if config.judges.isdisjoint((remask_method, "count_set")):
        raise RequestError(no_judge(config))
    fixed = {name: getattr(replay, name) for name in DecodingSettings.model_fields.keys() - JUDGING_SETTINGS}
    cannot_judge = remask_method in config.remask_methods - config.judges
    return request.model_copy(update=fixed | {"remask_method": "count_set" if cannot_judge else remask_method})


def judging_jobs(config: EngineConfig, generation: Job, answers: Sequence[TextOrIds], block_length: int) -> list[Job]:
    """Return a job for each answer. `generation` would answer the prompt, and `block_length` is 0 for one block."""
    if isinstance(answers, str) or not isinstance(answers, Sequence) or not answers:
        raise RequestError("Give a list of one or more answers, each as text or token ids.", "answers")
    if generation.prompt.is_prefilled:
        raise RequestError("Only whole answers can be judged. Move the final assistant message to answers.", "messages")
    if generation.canvas:
        raise RequestError("Only whole answers can be judged. Leave canvas out.", "canvas")
    if generation.hole:
        raise RequestError("Only whole answers can be judged. Leave out the suffix or the FIM markers.", "prompt")
    if not config.special.ends:
        raise RequestError("Judging needs an end token, and this model names none. Give one with --eos_id.")
    jobs = []
    for index, given in enumerate(answers):
        answer = _answer_ids(config, given, index)
        settings = _fit_canvas(config, generation, len(answer) + 1, block_length, index)
        jobs.append(replace(generation, item_index=index, settings=settings, answer=answer, streamed=False))
    return jobs


def _answer_ids(config: EngineConfig, given: Any, index: int) -> tuple[int, ...]:
    size = config.card.vocab_size
    if isinstance(given, str):
        if config.tokenizer.far_exceeds([given], config.context):
            raise _too_long(config, f"Answer {index} takes more than {2 * config.context}")
        given = config.tokenizer.encode_plain(given)
    elif not (isinstance(given, list | tuple) and all(type(each) is int and 0 <= each < size for each in given)):
        raise RequestError(f"Answer {index} is neither text nor token ids from 0 to {size - 1}. Correct it.", "answers")
    if found := {config.special.mask, *config.special.ends}.intersection(given):
        raise RequestError(f"Answer {index} holds the mask or end token {min(found)}. Take it out.", "answers")
    return tuple(given)


def _fit_canvas(config: EngineConfig, generation: Job, needed: int, block_length: int, index: int) -> RequestSettings:
    """Return the generation's settings, with a canvas of at least `needed` tokens."""
    settings, prompt = generation.settings, generation.prompt
    if needed <= settings.gen_length and not generation.open_ended:
        return settings
    taken, is_causal = len(prompt.ids) + len(prompt.suffix_ids), config.card.block_causal
    room = config.card.whole_blocks(config.context, taken, block_length) if is_causal else config.context - taken
    if needed > room:
        raise _too_long(config, f"The prompt leaves room for {room}, and answer {index} takes {needed} with its end")
    if config.card.canvas_length:
        return settings.model_copy(update={"gen_length": needed + -needed % block_length})
    lead = len(prompt.ids) if config.card.blocks_include_prompt else 0
    length = min(needed + -(lead + needed) % (block_length or USUAL_BLOCK_LENGTH), room)
    block_length = block_length if is_causal else min(block_length or length, length)
    steps = min(Schedule(length, block_length, settings.block_steps).steps, config.context)
    return settings.model_copy(update={"gen_length": length, "block_length": block_length, "steps": steps})


def _too_long(config: EngineConfig, cause: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {config.context} tokens (--max_model_len). {cause}. "
        "Shorten the prompt or the answer.",
        "answers",
        "context_length_exceeded",
    )
