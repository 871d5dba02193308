"""The host's inputs for `unmask`: one plan for the whole pass, and the sampling parameters of each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NotRequired, TypedDict, cast

import numpy as np

from acdir_server.decoding.algorithms.base import Method
from acdir_server.decoding.limited_rows import limit_masks
from acdir_server.decoding.noise import Use, noise_bits, uniform
from acdir_server.decoding.penalties import penalty_inputs
from acdir_server.decoding.policy import Policy, built_in_policy
from acdir_server.decoding.rows import Array, Kind, LogitRows
from acdir_server.settings import RequestSettings

_OPTIONS = (
    *("sampled", "truncated", "shuffled", "distribution", "min_p", "restricted"),
    *("limited", "penalized", "unforced", "processed"),
)


@dataclass(frozen=True)
class SamplingPlan:
    """The optional operations that any request in a pass needs. Passes with equal plans run the same kernels."""

    sampled: bool
    truncated: bool  # By `top_k` or `top_p`.
    shuffled: bool  # Whether a policy reads noise.
    alternatives: int
    edits: tuple[tuple[int, int, RequestSettings], ...]  # The start and stop of rows whose logits the settings change.
    distribution: bool = False  # Whether entropy, the runner-up or a reshaped confidence is needed.
    policies: tuple[tuple[Method, Policy], ...] = ()
    min_p: bool = False
    restricted: bool = False  # Whether any row may take only some tokens.
    limited: bool = False  # By `allowed_token_ids` or `bad_words`.
    penalized: bool = False
    unforced: bool = False  # Whether a judge needs the probabilities from before the settings changed the logits.
    processed: bool = False  # Whether a request wants log-probabilities after the temperature and the filters.

    @classmethod
    def of(cls, rows: LogitRows, policies: Mapping[str, Policy] | None = None) -> "SamplingPlan":
        """Return the plan for these rows. `policies` defaults to the built-in ones."""
        card = rows.sequences[0].context.card
        settings = [sequence.settings for sequence in rows.sequences]
        places = zip(rows.starts.tolist(), rows.stops.tolist(), settings, strict=True)
        methods = dict.fromkeys(sequence.context.policy for sequence in rows.sequences)
        used = {each: policies[each.name] if policies else built_in_policy(each.name) for each in methods}
        sampled = any(each.temperature for each in settings)
        truncated = any((each.temperature or card.top_p_first) and _is_filtered(each) for each in settings)
        return cls(
            sampled=sampled,
            truncated=truncated,
            shuffled=any(policy.needs_noise for policy in used.values()),
            alternatives=max(each.top_logprobs or 0 for each in settings),
            edits=tuple(place for place in places if place[2].logit_bias or place[2].logits_eos_inf),
            distribution=any(policy.needs_distribution for policy in used.values())
            or any(sequence.needs_distribution for sequence in rows.sequences)
            or (card.confidence != "plain" and (sampled or truncated)),
            policies=tuple(used.items()),
            min_p=any(each.temperature and each.min_p for each in settings),
            restricted=any(request.allowed is not None for request in rows.requests),
            limited=any(sequence.job.token_limits for sequence in rows.sequences),
            penalized=any(each.has_penalties for each in settings),
            unforced=any(rows.needs_unforced),
            processed=any(each.wants_processed_logprobs for each in settings),
        )

    def covers(self, other: "SamplingPlan") -> bool:
        """Return whether this plan computes everything that `other` needs."""
        return (
            all(getattr(self, name) >= getattr(other, name) for name in _OPTIONS)
            and (self.alternatives, self.edits) == (other.alternatives, other.edits)
            and all(policy in self.policies for policy in other.policies)
        )


class RowInputs(TypedDict, Generic[Array]):
    """One entry for each row, unless noted. Rows of zeros may follow, and change nothing.

    If the plan is `penalized`, the `PenaltyInputs` are here too.
    """

    temperature: Array
    key: Array
    floor: Array
    ends_last: Array
    current: Array
    policy: Array  # An index into `SamplingPlan.policies`.
    position: Array
    first_row: Array
    group: Array
    in_share: Array  # Indexed by rank: whether the row with this rank is committed.
    forced: Array
    competes: Array
    threshold: Array
    entropy_bound: Array
    top_k: NotRequired[Array]
    top_p: NotRequired[Array]
    filter_temperature: NotRequired[Array]  # 0 turns both filters off.
    below_peak: NotRequired[Array]  # How far below the highest logit `min_p` cuts.
    token_mask: NotRequired[Array]  # An index into `allowed`; 0 is unrestricted.
    allowed: NotRequired[Array]
    order: NotRequired[Array]
    reshaped: NotRequired[Array]  # Whether confidence comes from the distribution after temperature or filters.
    bias_ids: NotRequired[Array]  # The `logit_bias` of each of the plan's edits, end to end.
    bias_values: NotRequired[Array]
    is_biased: NotRequired[Array]  # False for the rows that a judge reads.
    limit_mask: NotRequired[Array]  # An index into `limits`; 0 is unrestricted.
    limits: NotRequired[Array]  # Bitmasks, as in `allowed`.
    is_processed: NotRequired[Array]


def row_settings(rows: LogitRows, needs: SamplingPlan) -> RowInputs[np.ndarray]:
    card, keys, owner = rows.sequences[0].context.card, rows.row_keys(), rows.owner
    writes = rows.writes
    table = np.array([_numbers(sequence.settings) for sequence in rows.sequences])
    temperature, ends_last, threshold, entropy_bound, top_k, top_p = table[owner].T
    temperature, threshold = temperature * writes, threshold.astype(np.float32)
    if card.block_causal and not card.seeded_blocks:  # SDAR and LLaDA2 compare with >, and the others with >=.
        threshold = np.nextafter(threshold, np.float32(2))
    indices = {method: index for index, (method, _) in enumerate(needs.policies)}
    own_policy = [indices[sequence.context.policy] for sequence in rows.sequences]
    shares = [
        needs.policies[at][1].share(request.share, card) for at, request in zip(own_policy, rows.requests, strict=True)
    ]
    inputs = RowInputs[np.ndarray](
        temperature=temperature,
        key=noise_bits(keys, rows.position, Use.TOKEN),
        floor=np.full(len(keys), -np.inf),
        ends_last=ends_last.astype(np.int32),
        current=rows.token,
        policy=np.array(own_policy)[owner],
        position=rows.position,
        first_row=rows.starts[owner],
        # Within each sequence, the open rows rank before all other rows.
        group=(2 * (owner.astype(np.int64) - len(rows.sequences)) + ~rows.is_open) << 32,
        in_share=rows.is_open & (rows.place_in_request < np.maximum(shares, 1)[owner]),
        forced=rows.is_refill,
        competes=rows.is_open,
        threshold=threshold,
        entropy_bound=entropy_bound,
    )
    if needs.truncated:
        inputs["top_k"], inputs["top_p"] = top_k.astype(np.int32), top_p
        inputs["filter_temperature"] = np.where(temperature > 0, temperature, writes & card.top_p_first)
    if needs.min_p:
        min_p = rows.setting(lambda each: each.min_p) * (temperature > 0)
        inputs["below_peak"] = np.where(min_p > 0, -temperature * np.log(np.maximum(min_p, 1e-300)), np.inf)
    if needs.shuffled:
        inputs["order"] = uniform(keys, rows.position, Use.UNMASK_ORDER)
    if needs.distribution and card.confidence != "plain":
        inputs["reshaped"] = (temperature > 0) | (writes & card.top_p_first & ((top_k > 0) | (top_p < 1)))
    if biases := [bias for _, _, settings in needs.edits for bias in settings.logit_bias.items()]:
        inputs["bias_ids"] = np.array([token for token, _ in biases], np.int64)
        inputs["bias_values"] = np.array([value for _, value in biases], np.float32)
        inputs["is_biased"] = rows.kind != Kind.JUDGED
    if needs.processed:
        inputs["is_processed"] = rows.setting(lambda each: each.wants_processed_logprobs)
    if needs.limited:
        inputs["limit_mask"], inputs["limits"] = limit_masks(rows)
    return cast(RowInputs[np.ndarray], inputs | penalty_inputs(rows)) if needs.penalized else inputs


def _is_filtered(settings: RequestSettings) -> bool:
    return settings.top_k > 0 or settings.top_p < 1


def _numbers(each: RequestSettings) -> tuple[float, ...]:
    policy = (each.confidence_eos_eot_inf, each.confidence_threshold, each.entropy_bound)
    return each.temperature, *policy, each.top_k, each.top_p
