"""A request's blocks and steps, from whichever of `steps`, `block_steps` and `tokens_per_step` is set."""

import functools
import logging
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.schedule import Schedule, divide_up, steps_per_block
from acdir_server.errors import RequestError
from acdir_server.settings import CACHED_MODES, STEPLESS_POLICIES, RequestSettings
from acdir_server.settings.algorithms import SCHEDULE_SETTINGS

log = logging.getLogger(__name__)


def schedule_settings(
    config: EngineConfig, request: RequestSettings, settings: RequestSettings, length: int, default_length: int
) -> dict[str, Any]:
    """Return the settings that fix the blocks and steps of a canvas of this length."""
    card, context, block_length = config.card, config.context, settings.block_length or length
    if card.canvas_length:  # `renoise` has no schedule. A request may also call that algorithm `diffusion`.
        return {"gen_length": length, "algorithm": "renoise"}
    if card.schedule == "dream":  # Dream's commits per step depend on the block's true length.
        block_length = min(block_length, length)
    block_steps = resolve_block_steps(config, request, length, block_length, default_length)
    steps = Schedule(length, block_length, block_steps).steps
    if block_steps > context:  # Restate one huge block with values that pass validation if sent again.
        block_length, block_steps = (block_length, block_length) if card.block_causal else (length, min(steps, length))
    cached_dream = card.schedule == "dream" and settings.llada_fast_mode in CACHED_MODES
    if cached_dream and block_steps == 1 < block_length and settings.unmask_policy not in STEPLESS_POLICIES:
        raise RequestError(
            "With a cache, Dream's first step in a block commits one token. Give each block two steps or more.",
            "block_steps",
        )
    sizes = {"gen_length": length, "block_length": block_length}
    return sizes | {"block_steps": block_steps, "steps": min(steps, context), "tokens_per_step": 0}


def resolve_block_steps(
    config: EngineConfig, request: RequestSettings, length: int, block_length: int, default_length: int
) -> int:
    """Return the steps per block, from the highest source that sets any. Only a request's `steps` use `length`."""
    sources = [
        (request.named(), length),
        *((layer, default_length) for layer in config.layers_under(request.named().get("algorithm"))[::-1]),
    ]
    per_block = config.card.steps_per_block
    for source, canvas in sources:
        steps, block_steps, tokens = (source.get(name, 0) for name in SCHEDULE_SETTINGS)
        if block_steps:
            total = Schedule(canvas, block_length, block_steps).steps
            agree = steps_per_block(steps, canvas, block_length) == block_steps or (per_block and steps == block_steps)
            if steps not in (0, total) and not agree:
                _warn_of_step_mismatch(steps, block_steps, total)
            return block_steps
        if steps:
            return min(steps, block_length) if per_block else steps_per_block(steps, canvas, block_length)
        if tokens:
            return divide_up(block_length, tokens)
    return block_length


@functools.lru_cache(maxsize=64)
def _warn_of_step_mismatch(steps: int, block_steps: int, total: int) -> None:
    log.warning("steps %d disagrees with block_steps %d, which wins and gives %d steps.", steps, block_steps, total)
