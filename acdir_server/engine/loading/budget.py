"""Estimates the memory that passes need, and measures a device's free memory."""

from typing import NamedTuple

import psutil
import torch

from acdir_server.engine.loading.host_memory import free_host_bytes
from acdir_server.networks.card import ActorCard
from acdir_server.networks.loader.footprint import Footprint
from acdir_server.networks.models.pipeline_stage import PIECE_ROWS

GIB = 2**30
BATCH_TOKENS = (4096, 2048, 1024)  # The default, then the fallbacks for when memory is short.
_GRAPH_STEPS = ((32, 16), (256, 32), (2048, 64), (4096, 128), (2**31, 512))  # (Token limit, step) pairs.
_BLOCK_CAUSAL_LOGITS = 4 * 768 * 2  # Bytes for each token of the vocabulary, in four graphs with more rows than others.
LOGITS_AND_CRITIC = 2**29  # A generous allowance.
_CANVAS_DRAWS = 2**30  # A chunk of logits in float32, and its noise or its softmax.
_SMALL_GRAPHS = 3400  # Bytes for each token of the vocabulary, in the graphs that follow `forward`.
_CUDA_OVERHEAD = GIB  # The context, loaded kernels and graphs, which torch's allocator does not count.


class Room(NamedTuple):
    """A device's free memory in bytes, beyond what the process holds."""

    planned: int  # The part that the engine may plan with.
    most: int  # The hard limit.


def graph_sizes(max_tokens: int) -> list[int]:
    """Return the pass sizes, in tokens, that get a CUDA graph."""
    sizes = [0]
    for limit, step in _GRAPH_STEPS:
        while sizes[-1] < min(limit, max_tokens):
            sizes.append(sizes[-1] + step)
    return sizes[1:]


def scratch_slots(context: int, batch_tokens: int) -> int:
    """Return enough slots for a full batch, or for two copies of the longest sequence under guidance."""
    return max(graph_sizes(batch_tokens)[-1], 2 * context)


def pass_bytes(footprint: Footprint, card: ActorCard, context: int, batch_tokens: int, graphs: bool) -> int:
    """Return the bytes that the largest pass and the CUDA graphs need on a device."""
    if not footprint.activation_per_token:
        return 0
    graph_tokens, scratch = graph_sizes(batch_tokens)[-1], scratch_slots(context, batch_tokens)
    # Block-causal prompts are prefilled in chunks. Only a huge block needs more, and then only its request fails.
    largest = min(scratch, 2 * graph_tokens) if card.block_causal else scratch
    piece, logit_graphs = min(largest, PIECE_ROWS), graphs and not card.canvas_length
    return (
        (piece + graph_tokens * graphs) * footprint.activation_per_token
        + (largest - piece) * footprint.state_per_token
        + (scratch - largest) * footprint.scratch_per_token
        + _BLOCK_CAUSAL_LOGITS * card.vocab_size * (card.block_causal and logit_graphs)
        + LOGITS_AND_CRITIC
        + _CANVAS_DRAWS * bool(card.canvas_length)
        + _SMALL_GRAPHS * card.vocab_size * logit_graphs
        + footprint.expanded * (1 + graphs)
    )


def room_on(device: torch.device, home: torch.device, limit_gib: float | None) -> Room:
    """Return the free memory. `limit_gib` applies to each GPU, and to host memory only if `home` is a CPU."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, held = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
        planned, held = max(int(0.9 * (free + held)) - held, 0), held + _CUDA_OVERHEAD
    elif home.type == "cuda":
        free = free_host_bytes()
        return Room(int(0.8 * free), free)
    else:
        free, held = free_host_bytes(), psutil.Process().memory_info().rss
        planned = free // 2
    if limit_gib:
        planned = free = min(int(limit_gib * GIB) - held, free)
    return Room(planned, free)
