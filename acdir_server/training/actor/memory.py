"""How many examples fit into one pass, estimated from the model's config."""

import math
from typing import NamedTuple

import torch

from acdir_server.engine.loading.budget import GIB, room_on
from acdir_server.errors import UsageError
from acdir_server.training.actor.objective import logits_at_once
from acdir_server.training.actor.own_replies import INVENTED_TOKENS
from acdir_server.training.actor.plan import Plan
from acdir_server.training.actor.writing import PREFILL_TOKENS

REMEDY = "Lower --gen_length, --max_model_len or --lora_rank, stop what else runs there, or use a larger --device."
_BYTES_PER_PARAMETER = 24  # Of the LoRA: float32 weights, gradients and moments, and 16-bit copies.
_BYTES_PER_LOGIT = 20
_WRITTEN_BATCHES = {"cuda": 64, "cpu": 4}  # In a round of writing, which should take well under a minute.


class Rows(NamedTuple):
    trained: int
    written: int


def rows_that_fit(plan: Plan, device: torch.device, dtype: torch.dtype) -> Rows:
    """Raise if not even one example fits."""
    family, size, rank = plan.family, dtype.itemsize, plan.lora_rank
    width, qkv, inner = family.d_model, sum(family.qkv_widths), family.mlp_hidden_size
    layers = range(family.n_layers)
    lora = rank * sum(4 * width + qkv + family.qkv_widths[0] + 3 * family.dense_width(at) for at in layers)
    if experts := family.experts:
        inner = max(inner, experts.shared_width + experts.per_token * (experts.width + 2 * width))
    longest = plan.longest + plan.drafts * (INVENTED_TOKENS + plan.objective.gen_length)
    trained, frozen = plan.objective.tokens(longest)
    keys = sum(family.qkv_widths[1:])
    layer = trained * (6 * width + 3 * qkv + 5 * inner + 4 * rank) + frozen * (qkv + 2 * keys)
    masks = 4 * family.n_heads // family.n_kv_heads * trained * (trained + frozen)
    per_example = size * (family.n_layers * layer + masks + frozen * (4 * inner + 4 * width))
    logits = min(logits_at_once(device), plan.batch_size * (trained + frozen) * family.embedding_size)
    weights = size * sum(map(math.prod, family.tensor_shapes().values()))
    fixed = weights + _BYTES_PER_PARAMETER * lora + _BYTES_PER_LOGIT * logits

    room = room_on(device, device, plan.config.options.max_memory_gib)
    if fixed + per_example > room.most:
        raise UsageError(
            f"Training needs about {(fixed + per_example) / GIB:.2f} GiB on {device}, {weights / GIB:.2f} of them for "
            f"the weights, and only {max(room.most, 0) / GIB:.2f} GiB is free or within --max_memory_gib. {REMEDY}"
        )
    per_reply = size * family.n_layers * keys * longest + _BYTES_PER_LOGIT * family.embedding_size
    per_prefilled = size * (family.n_layers * (qkv + keys) + 4 * inner + 4 * width)
    spare = room.planned - fixed
    written = max((spare - PREFILL_TOKENS * per_prefilled) // per_reply, spare // (per_reply + longest * per_prefilled))
    most_written = _WRITTEN_BATCHES[device.type] * plan.batch_size
    return Rows(max(min(spare // per_example, plan.batch_size), 1), max(min(written, most_written), 1))
