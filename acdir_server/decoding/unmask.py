"""Unmasking: a token for every row, and which of them to commit. Nothing here waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.noise import Use, noise_bits, uniform
from acdir_server.decoding.rows import Rows
from acdir_server.decoding.upload import upload
from acdir_server.networks.actor import Actor
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.kernels.sampling import Draw
from acdir_server.settings import RequestSettings
from acdir_server.setup import SpecialIds

# The columns of what `unmask` returns. Pairs of token and log-probability follow, where a request asked for them.
TOKEN, CONFIDENCE, LOGPROB, CURRENT_PROBABILITY, COMMITTED, TOP = range(6)


@dataclass(frozen=True)
class Needs:
    """The optional work that some request of a pass asks for. Passes with equal needs run the same operations."""

    sampled: bool
    truncated: bool  # By `top_k` or `top_p`.
    shuffled: bool
    alternatives: int
    edits: tuple[tuple[int, int, RequestSettings], ...]  # The rows, from and to, whose logits these settings change.

    @classmethod
    def of(cls, rows: Rows) -> "Needs":
        settings = [sequence.settings for sequence in rows.sequences]
        places = zip(rows.starts.tolist(), rows.stops.tolist(), settings, strict=True)
        return cls(
            sampled=any(each.temperature for each in settings),
            truncated=any(each.temperature and (each.top_k > 0 or each.top_p < 1) for each in settings),
            shuffled=any(each.unmask_policy == "random" for each in settings),
            alternatives=max(each.top_logprobs or 0 for each in settings),
            edits=tuple(place for place in places if place[2].logit_bias or place[2].logits_eos_inf),
        )


def row_settings(rows: Rows, needs: Needs) -> dict[str, np.ndarray]:
    """What `unmask` is given, with an entry for each row. Rows of zeros may follow, and change nothing."""
    keys = rows.keys[rows.owner]
    threshold = rows.setting(lambda each: each.confidence_threshold if each.unmask_policy == "threshold" else np.inf)
    arrays = {
        # A visible row is only asked for the actor's first choice.
        "temperature": np.where(rows.is_visible, 0.0, rows.setting(lambda each: each.temperature)),
        "key": noise_bits(keys, rows.position, Use.TOKEN),
        "floor": np.full(len(keys), -np.inf),
        "ends_last": rows.setting(lambda each: each.confidence_eos_eot_inf).astype(np.int32),
        "current": rows.token,
        "group": (2 * (rows.owner.astype(np.int64) - len(rows.sequences)) + ~rows.is_open) << 32,
        "in_share": rows.place_in_turn < np.array([turn.share for turn in rows.turns])[rows.owner],
        "threshold": np.where(rows.is_open, threshold, np.where(rows.is_refill, -np.inf, np.inf)),
    }
    if needs.truncated:
        arrays["top_k"] = rows.setting(lambda each: min(each.top_k, 2**31 - 1)).astype(np.int32)
        arrays["top_p"] = rows.setting(lambda each: float(each.top_p))
    if needs.shuffled:
        arrays["shuffled"] = rows.setting(lambda each: each.unmask_policy == "random")
        arrays["order"] = uniform(keys, rows.position, Use.UNMASK_ORDER)
    return arrays


def unmask(
    features: Tensor,
    given: Mapping[str, Tensor],
    needs: Needs,
    actor: Actor,
    kernels: PlainKernels,
    special: SpecialIds,
) -> Tensor:
    """Decide every row. The logits exist for a bounded number of rows at a time."""
    chunk = kernels.rows_at_once(actor.card.vocab_size)
    choices, tops = [], []
    for start in range(0, len(features), chunk):
        part = slice(start, start + chunk)
        logits = actor.logits(features[part])
        for first, stop, settings in needs.edits:
            if first < part.stop and stop > start:
                _edit_logits(logits[max(first - start, 0) : stop - start], settings, special)
        fields = {name: given[name][part] for name in ("temperature", "key", "floor", "ends_last", "current")}
        if needs.truncated:
            limits = (fields["temperature"], given["top_k"][part], given["top_p"][part])
            fields["floor"] = kernels.sampling_floor(logits, *limits, special.mask)
        draw = Draw(**fields, mask_id=special.mask, end_ids=special.ends, sampled=needs.sampled)
        choices.append(kernels.choose(logits, draw))
        if needs.alternatives:
            tops.append(_top_logprobs(logits, needs.alternatives, special.mask))
    choice = choices[0] if len(choices) == 1 else torch.cat(choices)

    priority = choice[:, CONFIDENCE]
    if needs.shuffled:
        priority = torch.where(given["shuffled"], given["order"], priority)
    committed = select_commits(priority, given["group"], given["in_share"], given["threshold"])
    return torch.cat((choice, committed[:, None].float(), *([torch.cat(tops)] if tops else [])), dim=1)


def select_commits(priority: Tensor, group: Tensor, in_share: Tensor, threshold: Tensor) -> Tensor:
    """Which rows to commit: the best of each group, as many as it has `in_share`, and all that reach their threshold.

    Groups are runs of rows, numbered upwards in the high half of an int64. The bits of a float32 that is not negative
    are ordered like its value, so one sort ranks every group. Of equals, the earlier position goes first.
    """
    ranking = (group - priority.view(torch.int32)).argsort(stable=True)
    return torch.empty_like(in_share).scatter_(0, ranking, in_share) | (priority >= threshold)


def _edit_logits(logits: Tensor, settings: RequestSettings, special: SpecialIds) -> None:
    if settings.logit_bias:
        bias = settings.logit_bias
        on_device = upload(logits.device, ids=np.array(list(bias), np.int64), values=np.array(list(bias.values())))
        logits[:, on_device["ids"]] += on_device["values"].to(logits.dtype)
    if settings.logits_eos_inf and special.eos is not None:
        logits[:, special.eos].fill_(-torch.inf)


def _top_logprobs(logits: Tensor, count: int, mask_id: int) -> Tensor:
    """[rows, 2 * count]: the likeliest tokens, each followed by its log-probability."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    logprobs[:, mask_id].fill_(-torch.inf)
    values, tokens = logprobs.topk(min(count, logits.shape[1]))
    return torch.stack((tokens.float(), values), dim=-1).flatten(1)
