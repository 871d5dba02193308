"""Sizing batches and the cache from the memory that is free."""

import logging
from dataclasses import dataclass

import psutil
import torch

from acdir_server.engine.loading.host_memory import free_host_bytes
from acdir_server.engine.loading.models import Models
from acdir_server.errors import UsageError
from acdir_server.planner import Planner
from acdir_server.settings import CACHED_MODES
from acdir_server.setup import Setup

log = logging.getLogger(__name__)

GIB = 2**30
_BATCH_TOKENS = 4096
_LARGEST_BATCH = {"cuda": 256, "cpu": 64}
_TYPICAL_SEQUENCE = 512
_GRAPH_STEPS = ((32, 16), (256, 32), (2048, 64), (4096, 128), (2**31, 512))  # Up to this many tokens, in these steps.
_BLOCK_CAUSAL_LOGITS = 4 * 768 * 2  # Bytes for each token of the vocabulary, in four graphs with more rows than others.
_CUDA_OVERHEAD = GIB  # The context, loaded kernels and graphs, which torch's allocator does not count.


@dataclass(frozen=True)
class Capacity:
    batch_size: int
    batch_tokens: int
    scratch_slots: int  # Also the most tokens that any pass can have.
    cache_slots: int


def graph_sizes(max_tokens: int) -> list[int]:
    """The sizes of pass, in tokens, that get a CUDA graph."""
    sizes = [0]
    for limit, step in _GRAPH_STEPS:
        while sizes[-1] < min(limit, max_tokens):
            sizes.append(sizes[-1] + step)
    return sizes[1:]


def plan_capacity(setup: Setup, models: Models) -> Capacity:
    """Set aside what the largest pass needs, and give the cache what is left, as far as a full batch could use it."""
    options, actor = setup.options, models.actor
    batch_tokens = options.max_batch_tokens or _BATCH_TOKENS
    graph_tokens = graph_sizes(batch_tokens)[-1]
    scratch = max(graph_tokens, 2 * setup.context)  # The longest sequence, twice for guidance.
    # Block-causal prompts go in chunks, so only a request with a huge block has a pass that long. It may fail, alone.
    largest_pass = min(scratch, 2 * graph_tokens) if actor.card.block_causal else scratch
    work = (largest_pass + graph_tokens * models.uses_graphs) * actor.work_bytes_per_token + 2**29
    work += _BLOCK_CAUSAL_LOGITS * actor.card.vocab_size * (actor.card.block_causal and models.uses_graphs)
    work += (scratch - largest_pass) * actor.cache_bytes_per_token // actor.card.layers
    spare = _spare_bytes(setup, models)
    if options.max_memory_gib and spare < work:
        raise UsageError(
            f"The weights and one pass need {(work - spare) / GIB:.1f} GiB more than --max_memory_gib "
            f"{options.max_memory_gib:g} and the free memory allow. Raise it, or lower --max_model_len and "
            "--max_batch_tokens."
        )
    affordable = max(spare - work, 0) // actor.cache_bytes_per_token if actor.card.supports_cache else 0
    if actor.card.supports_cache and affordable < setup.context:
        _note_small_cache(setup, affordable)
    largest = _LARGEST_BATCH.get(models.device.type, _LARGEST_BATCH["cpu"])
    batch_size = options.max_batch_size or min(max(affordable // _TYPICAL_SEQUENCE, 16), largest)
    return Capacity(batch_size, batch_tokens, scratch, min(affordable, (batch_size + 1) * setup.context))


def _note_small_cache(setup: Setup, tokens: int) -> None:
    defaults = Planner(setup).defaults
    if setup.card.block_causal:
        refusing, remedy, always_cached = "the server refuses", "lower --max_batch_tokens", True
    else:
        refusing, remedy = "block_cache and dual_cache refuse", "use --llada_fast_mode full_window"
        always_cached = defaults.llada_fast_mode in CACHED_MODES
    problem = f"Memory holds a cache of only {tokens} tokens, so {refusing} longer requests."
    if always_cached and tokens <= defaults.block_length:
        raise UsageError(f"{problem} Give the server more memory, or {remedy}.")
    log.warning("%s", problem)


def peak_memory_bytes(device: torch.device) -> int:
    """On a GPU, the most that torch has reserved there. On a CPU, what the process holds now."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def _spare_bytes(setup: Setup, models: Models) -> int:
    if models.device.type == "cuda":
        torch.cuda.empty_cache()
        free, held = torch.cuda.mem_get_info(models.device)[0], torch.cuda.memory_reserved(models.device)
        spare, held = max(int(0.9 * (free + held)) - held, 0), held + _CUDA_OVERHEAD
    else:
        free, held = free_host_bytes(), psutil.Process().memory_info().rss
        spare = free // 2
    limit = setup.options.max_memory_gib
    return min(int(limit * GIB) - held, free) if limit else spare
