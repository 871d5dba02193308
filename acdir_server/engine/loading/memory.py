"""Sizes the batches and the KV cache from the memory left after the weights."""

import logging
from dataclasses import dataclass

import psutil
import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.budget import BATCH_TOKENS, GIB, pass_bytes, room_on, scratch_slots
from acdir_server.engine.loading.models import Models
from acdir_server.errors import UsageError
from acdir_server.networks.card import PAGE_SIZE, pages_for
from acdir_server.networks.loader.footprint import Footprint
from acdir_server.planner import Planner
from acdir_server.settings import CACHED_MODES

log = logging.getLogger(__name__)

_STREAMED_BATCH_TOKENS = (32768, 16384, 8192)  # Only passes this long hide the transfer of offloaded weights.
_STREAMED_CACHE_TOKENS = 32768  # Caps an offloaded cache, since pinned memory is lost to the whole machine.
_LARGEST_BATCH = {"cuda": 256, "cpu": 64}
_TYPICAL_SEQUENCE = 512
_MAX_CACHE_SLOTS = 2**22  # The attention kernel addresses one head's keys in a layer with 32 bits.
_WINDOW_SHARE = 0.75  # Of the memory for caches, at most. A window costs more than most requests' other keys.
_ENOUGH_CACHE = 4096  # Tokens. The batch token budget shrinks only until this much cache fits.


@dataclass(frozen=True)
class Capacity:
    batch_size: int
    batch_tokens: int
    scratch_slots: int  # Also the most tokens that any pass can have.
    cache_slots: int
    context: int
    window_slots: int = 0  # Of the sliding layers' cache.


def plan_capacity(config: EngineConfig, models: Models) -> Capacity:
    """Reserve memory for the largest pass, and give the rest to the KV cache, up to what a full batch can use."""
    options, card, footprints = config.options, models.actor.card, _footprints(models)
    context_slots = pages_for(config.context) * PAGE_SIZE
    spare = {device: _spare_bytes(config, models, device) for device in footprints}
    largest = _LARGEST_BATCH.get(models.device.type, _LARGEST_BATCH["cpu"])
    for batch_tokens in _batch_sizes(config, models):
        left = {
            device: spare[device] - pass_bytes(own, card, config.context, batch_tokens, models.uses_graphs)
            for device, own in footprints.items()
        }
        window_slots = _window_slots(config, footprints, left, options.max_batch_size or largest, batch_tokens)
        left = {device: left[device] - window_slots * own.window_per_token for device, own in footprints.items()}
        affordable = min(
            (max(left[device], 0) // own.cache_per_token for device, own in footprints.items() if own.cache_per_token),
            default=0,
        )
        if min(left.values()) >= 0 and affordable >= min(config.context, _ENOUGH_CACHE) * card.supports_cache:
            break
    if options.max_memory_gib and (short := -min(left.values())) > 0:
        raise UsageError(
            f"The weights and one pass need {short / GIB:.1f} GiB more than --max_memory_gib "
            f"{options.max_memory_gib:g} and the free memory allow. Raise it, or lower --max_model_len and "
            "--max_batch_tokens."
        )
    affordable -= affordable % PAGE_SIZE
    if card.supports_cache and affordable < config.context:
        _report_small_cache(config, affordable)
    if "cache" in options.offload:
        affordable = min(affordable, max(_STREAMED_CACHE_TOKENS, 2 * context_slots))
    batch_size = options.max_batch_size or min(max(affordable // _TYPICAL_SEQUENCE, 16), largest)
    if window_slots:
        batch_size = min(batch_size, window_slots // card.window_slots())
    cache_slots = min(affordable, (batch_size + 1) * context_slots, _MAX_CACHE_SLOTS)
    if "weights" in options.offload and not options.max_batch_size:  # Enough uncached requests to fill a pass.
        batch_size = max(batch_size, min(batch_tokens // _TYPICAL_SEQUENCE, largest))
    scratch = scratch_slots(config.context, batch_tokens)
    return Capacity(batch_size, batch_tokens, scratch, cache_slots, config.context, window_slots)


def _window_slots(
    config: EngineConfig,
    footprints: dict[torch.device, Footprint],
    left: dict[torch.device, int],
    batch_size: int,
    batch_tokens: int,
) -> int:
    """Return the sliding layers' slots: at least one request's, and at most a full batch's and one long pass's."""
    if not (each := config.card.window_slots()):
        return 0
    sliding = {device: own.window_per_token for device, own in footprints.items() if own.window_per_token}
    affordable = min(int(_WINDOW_SHARE * left[device]) // size for device, size in sliding.items())
    slots = max(min(affordable, batch_size * each + max(batch_tokens, config.context)), each)
    return slots - slots % PAGE_SIZE


def _batch_sizes(config: EngineConfig, models: Models) -> tuple[int, ...]:
    """Return the token budgets to try. Without CUDA graphs, a budget below the default saves almost nothing."""
    if config.options.max_batch_tokens:
        return (config.options.max_batch_tokens,)
    streamed = _STREAMED_BATCH_TOKENS if "weights" in config.options.offload else ()
    return (*streamed, *(BATCH_TOKENS if models.uses_graphs else BATCH_TOKENS[:1]))


def _footprints(models: Models) -> dict[torch.device, Footprint]:
    actor = models.actor
    cache, work = actor.cache_bytes_per_token * actor.card.supports_cache, actor.activation_bytes_per_token
    return dict(models.footprints) or {models.device: Footprint(0, cache, work, work, cache // actor.card.layers)}


def _report_small_cache(config: EngineConfig, tokens: int) -> None:
    defaults = Planner(config).defaults
    if config.card.block_causal:
        refusing, remedy, always_cached = "the server refuses", "lower --max_batch_tokens", True
    else:
        refusing, remedy = "block_cache and dual_cache refuse", "use --llada_fast_mode full_window"
        always_cached = defaults.llada_fast_mode in CACHED_MODES
    problem = f"Memory holds a cache of only {tokens} tokens, so {refusing} longer requests."
    if always_cached and tokens <= defaults.block_length:
        raise UsageError(f"{problem} Give the server more memory, lower --max_model_len, or {remedy}.")
    log.warning("%s", problem)


def peak_memory_bytes(device: torch.device) -> int:
    """Return torch's peak reserved memory on a GPU, or the process's current RSS on a CPU."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def _spare_bytes(config: EngineConfig, models: Models, device: torch.device) -> int:
    return room_on(device, models.device, config.options.max_memory_gib).planned
