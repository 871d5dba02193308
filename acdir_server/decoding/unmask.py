"""Unmasking: choose a token for every row, and select the rows to commit. Nothing here synchronises with the device."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from acdir_server.decoding.blame import blamed_on
from acdir_server.decoding.penalties import PenaltyInputs, penalize
from acdir_server.decoding.policy import Candidates, rank
from acdir_server.decoding.processed_logprobs import processed_logprobs
from acdir_server.decoding.sampling_plan import RowInputs, SamplingPlan
from acdir_server.networks.card import ActorCard
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.kernels.sampling import DISTRIBUTION_SIZE, Draw
from acdir_server.networks.models.base import Model
from acdir_server.text.special_ids import SpecialIds

# The columns of what `unmask` returns. Pairs of token and log-probability follow, where a request asked for them.
# UNFORCED_PROBABILITY means nothing unless the plan is `unforced`, nor PROCESSED unless it is `processed`.
TOKEN, CONFIDENCE, LOGPROB, CURRENT_PROBABILITY, COMMITTED, PRIORITY, UNFORCED_PROBABILITY, PROCESSED, TOP = range(9)
# If the plan asks for the distribution, the last columns are what `kernels.distribution` gives.
_CHOSEN_PROBABILITY, ENTROPY, TOP_PROBABILITY, RUNNER_UP, RUNNER_UP_PROBABILITY, CURRENT_LOGPROB = range(
    -DISTRIBUTION_SIZE, 0
)
_LOWEST = torch.finfo(torch.float32).min


def unmask(
    features: Tensor,
    given: RowInputs[Tensor],
    needs: SamplingPlan,
    actor: Model,
    kernels: PlainKernels,
    special: SpecialIds,
    also_read: Callable[[slice, Tensor], None] | None = None,
) -> Tensor:
    """Sample every row and select the commits. Logits are computed in chunks of rows, to bound memory."""
    card, chunk = actor.card, kernels.rows_at_once(actor.card.vocab_size)
    choices, tops, distributions, unforced, processed = [], [], [], [], []
    for start in range(0, len(features), chunk):
        part = slice(start, start + chunk)
        logits = actor.compute_logits(features[part])
        _rule_out_eos(logits, start, needs, special)
        own_logits = logits.clone() if needs.unforced else None
        _edit_logits(logits, part, given, needs, kernels)
        temperature, floor, current = given["temperature"][part], given["floor"][part], given["current"][part]
        cut = _sampling_floor(logits, given, part, card, kernels, special.mask) if needs.truncated else floor
        if needs.min_p:
            cut = cut.maximum(_peak(logits, special.mask) - given["below_peak"][part])
        key, ends_last = given["key"][part], given["ends_last"][part]
        draw = Draw(temperature, key, cut, ends_last, current, special.mask, special.ends, needs.sampled)
        choices.append(kernels.choose(logits, draw))
        if own_logits is not None:
            asking = replace(draw, current=choices[-1][:, TOKEN].int(), sampled=False)
            unforced.append(kernels.choose(own_logits, asking)[:, CURRENT_PROBABILITY])
            del own_logits
        if needs.alternatives:
            tops.append(_top_logprobs(logits, needs.alternatives, special.mask))
        if needs.distribution:
            shaping = replace(
                draw,
                temperature=torch.zeros_like(temperature) if card.confidence == "plain" else temperature,
                floor=cut if card.confidence == "truncated" else floor,
            )
            distributions.append(kernels.distribution(logits, shaping, choices[-1][:, TOKEN].int()))
        if also_read:
            also_read(part, logits)
        if needs.processed:
            chosen, top, wanted = choices[-1][:, TOKEN], tops[-1] if tops else None, given["is_processed"][part]
            processed.append(processed_logprobs(logits, draw, chosen, top, wanted, kernels))
        del logits  # Free the memory before the next chunk.
    choice, distribution = _joined(choices), _joined(distributions) if distributions else None
    if distribution is not None and "reshaped" in given:
        reshaped = given["reshaped"] & ~_is_postponed_end(choice, given)
        choice[:, CONFIDENCE] = torch.where(reshaped, distribution[:, _CHOSEN_PROBABILITY], choice[:, CONFIDENCE])
    committed, priority = _apply_policies(choice, distribution, given, needs)
    optional = [_joined(parts) for parts in (tops, distributions) if parts]
    columns = (committed.float(), priority, *(_joined(each) if each else priority for each in (unforced, processed)))
    return torch.cat((choice, *(column[:, None] for column in columns), *optional), dim=1)


def select_commits(priority: Tensor, group: Tensor, in_share: Tensor, threshold: Tensor | None = None) -> Tensor:
    """Select each group's top rows, as many as it has `in_share`, and all rows that reach their threshold."""
    best = torch.empty_like(in_share).scatter_(0, rank(priority, group), in_share)
    return best if threshold is None else best | (priority >= threshold)


def _apply_policies(
    choice: Tensor, distribution: Tensor | None, given: RowInputs[Tensor], plan: SamplingPlan
) -> tuple[Tensor, Tensor]:
    """Return the commit mask and the priorities. Each policy sees all rows, but decides only its own sequences."""
    nothing = choice[:0, 0]
    candidates = Candidates(
        position=given["position"],
        token=choice[:, TOKEN].long(),
        confidence=choice[:, CONFIDENCE],
        entropy=nothing if distribution is None else distribution[:, ENTROPY],
        top_probability=nothing if distribution is None else distribution[:, TOP_PROBABILITY],
        runner_up=nothing if distribution is None else distribution[:, RUNNER_UP].long(),
        runner_up_probability=nothing if distribution is None else distribution[:, RUNNER_UP_PROBABILITY],
        noise=given.get("order", nothing),
        threshold=given["threshold"],
        entropy_bound=given["entropy_bound"],
        group=given["group"],
        first_row=given["first_row"],
    )
    priority, committed = candidates.confidence, given["forced"]
    postponed = (
        _is_postponed_end(choice, given) if any(each.postpones_end_tokens for _, each in plan.policies) else None
    )
    for index, (method, policy) in enumerate(plan.policies):
        shown = candidates if method.options is None else replace(candidates, options=method.options)
        with blamed_on("unmask policy", method.name):
            own, added = policy.priority(shown), policy.also_commit(shown)
            if postponed is not None and policy.postpones_end_tokens:
                own = own.float().nan_to_num(_LOWEST).masked_fill(postponed, -torch.inf)
                added = None if added is None else added & ~postponed
            if own is not candidates.confidence:
                priority = torch.where(given["policy"] == index, own.float(), priority)
            if added is not None:
                committed = committed | (added & given["competes"] & (given["policy"] == index))
    return committed | select_commits(priority, given["group"], given["in_share"]), priority


def _is_postponed_end(choice: Tensor, given: RowInputs[Tensor]) -> Tensor:
    return (given["ends_last"] != 0) & (choice[:, CONFIDENCE] == 0)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _sampling_floor(
    logits: Tensor, given: RowInputs[Tensor], part: slice, card: ActorCard, kernels: PlainKernels, mask_id: int
) -> Tensor:
    temperature, top_k, top_p = given["filter_temperature"][part], given["top_k"][part], given["top_p"][part]
    if not card.top_p_first:
        return kernels.sampling_floor(logits, temperature, top_k, top_p, mask_id)
    by_count = kernels.sampling_floor(logits, temperature, top_k, torch.ones_like(top_p), mask_id)
    return by_count.maximum(kernels.sampling_floor(logits, temperature, torch.zeros_like(top_k), top_p, mask_id))


def _peak(logits: Tensor, mask_id: int) -> Tensor:
    """Return each row's highest logit, leaving out the mask token."""
    sides = [side.amax(-1) for side in (logits[:, :mask_id], logits[:, mask_id + 1 :]) if side.shape[1]]
    return sides[0].maximum(sides[-1]).float()


def _rule_out_eos(logits: Tensor, start: int, plan: SamplingPlan, special: SpecialIds) -> None:
    """Apply `logits_eos_inf` in place. `logits` begins at row `start`."""
    for first, stop, settings in plan.edits:
        if settings.logits_eos_inf and special.eos is not None:
            logits[max(first - start, 0) : max(stop - start, 0), special.eos].fill_(-torch.inf)


def _edit_logits(
    logits: Tensor, part: slice, given: RowInputs[Tensor], plan: SamplingPlan, kernels: PlainKernels
) -> None:
    """Apply `logit_bias`, then the penalties, and every restriction, in place. `logits` holds the rows `part`."""
    biases = slice(0, 0)
    for first, stop, settings in plan.edits:
        own = slice(max(first - part.start, 0), min(max(stop - part.start, 0), len(logits)))
        biases = slice(biases.stop, biases.stop + len(settings.logit_bias))
        if own.start < own.stop and settings.logit_bias:
            added = given["is_biased"][part][own, None] * given["bias_values"][biases]
            logits[own, given["bias_ids"][biases]] += added.to(logits.dtype)
    if plan.penalized:
        penalize(logits, cast(PenaltyInputs[Tensor], given), part)
    if plan.limited:
        kernels.restrict(logits, given["limit_mask"][part], given["limits"])
    if plan.restricted:
        kernels.restrict(logits, given["token_mask"][part], given["allowed"])


def _top_logprobs(logits: Tensor, count: int, mask_id: int) -> Tensor:
    """Return [rows, 2 * count]: the likeliest tokens, each followed by its log-probability."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    logprobs[:, mask_id : mask_id + 1].fill_(-torch.inf)
    values, tokens = logprobs.topk(min(count, logits.shape[1]))
    return torch.stack((tokens.float(), values), dim=-1).flatten(1)
