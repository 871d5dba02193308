"""How long a request's canvas is."""

import functools
import logging

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.schedule import divide_up
from acdir_server.errors import RequestError
from acdir_server.jobs import Hole
from acdir_server.planner.holes import hole_ceiling, own_suffix
from acdir_server.settings import (
    USUAL_BLOCK_LENGTH,
    RequestSettings,
)
from acdir_server.text.prompts import Prompt

log = logging.getLogger(__name__)


def is_open_ended(config: EngineConfig, request: RequestSettings, settings: RequestSettings) -> bool:
    """Return whether the reply may fill the context: the model is block-causal, and no setting gives a length."""
    counts_over_canvas = request.steps and not (request.block_steps or config.card.steps_per_block)
    is_sized = "gen_length" in settings.model_fields_set or settings.max_tokens or counts_over_canvas
    return config.card.block_causal and not (is_sized or settings.ignore_eos)


def reply_length(
    config: EngineConfig,
    prompt: Prompt,
    hole: Hole | None,
    open_ended: bool,
    request: RequestSettings,
    settings: RequestSettings,
    given_length: int | None,
) -> int:
    """Return the canvas length. A closing token such as BERT's [SEP] takes room, but does not set `has_suffix`."""
    has_suffix = bool(own_suffix(config, prompt))
    taken = len(prompt.ids) + len(prompt.suffix_ids)
    room = config.context - taken
    if config.card.block_causal:
        room = config.card.whole_blocks(config.context, taken, 1 if settings.in_order else settings.block_length)
    if has_suffix and settings.llada_fast_mode == "truncate_future":
        raise RequestError("truncate_future would hide the suffix. Use another llada_fast_mode.", "suffix")
    if given_length:
        length = given_length
    elif hole:
        length = hole_ceiling(config, hole, settings)
    elif "gen_length" in request.model_fields_set:
        length = settings.gen_length
    elif open_ended:
        length = min(config.max_gen_length, room)
    elif settings.max_tokens and has_suffix:
        length = settings.max_tokens
    elif settings.max_tokens:
        block_length = 1 if settings.in_order else settings.block_length or USUAL_BLOCK_LENGTH
        whole_blocks = divide_up(settings.max_tokens, block_length) * block_length
        length = min(whole_blocks, config.max_gen_length, room)
    else:
        length = min(settings.gen_length, room)
        if 0 < room < settings.gen_length < config.context:
            _warn_of_short_canvas(settings.gen_length)
    if not 1 <= length <= room:
        raise RequestError(
            f"This model's maximum context length is {config.context} tokens (--max_model_len). The prompt "
            f"takes {taken}, which leaves no room for {max(length, 1)} more. Shorten the prompt or the answer.",
            "gen_length" if room > 0 and "gen_length" in request.model_fields_set else None,
            "context_length_exceeded",
        )
    return length


@functools.cache
def _warn_of_short_canvas(gen_length: int) -> None:
    log.warning(
        "A prompt leaves less than gen_length %d in the context. Such prompts get a shorter canvas.", gen_length
    )
