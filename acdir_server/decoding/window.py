"""Builds a rule's `Window`: first the input arrays on the host, then the tensors on the device."""

from typing import Generic, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import Method
from acdir_server.decoding.algorithms.masked_diffusion import MaskedDiffusion
from acdir_server.decoding.noise import Use, gumbel, uniform
from acdir_server.decoding.remask import Controls, Rule, Window
from acdir_server.decoding.rows import Array
from acdir_server.decoding.unmask import CURRENT_PROBABILITY, ENTROPY, LOGPROB, RUNNER_UP, RUNNER_UP_PROBABILITY, TOKEN
from acdir_server.networks.critic.inputs import COUNTS, WINDOWS, VisibleSet


class WindowInputs(TypedDict, Generic[Array]):
    """One row for each sequence. Uncommented fields are as in `Window`, `VisibleSet` and `Controls`."""

    row: Array  # [sequences, width]; each token's index among the logit rows of the pass.
    token: Array  # [sequences, width]
    eligible: Array  # [sequences, width]; `allowed` before the two gates.
    disagree_only: Array  # [sequences, 1]; the first gate.
    below: Array  # [sequences, 1]; the second gate, or infinity if both are off.
    is_drafted: Array  # [sequences, width]; a drafted token is committed in this same pass.
    commit_row: Array  # [sequences, width]; that commit's row, where the device reads `commit_probability`.
    present: Array
    commit_probability: Array
    age: Array
    distance: Array
    time: Array
    room: Array
    window: Array
    joint: Array
    count_bias: Array
    count_noise: Array
    window_noise: Array
    token_noise: Array
    noise: Array
    chance: Array
    threshold: Array
    rate: Array
    gate_score: NotRequired[Array]


def window_inputs(
    sequences: list[MaskedDiffusion],
    keys: np.ndarray,
    row: np.ndarray,
    positions: np.ndarray,
    tokens: np.ndarray,
    present: np.ndarray,
) -> WindowInputs[np.ndarray]:
    commit_probability, age, distance = np.empty((3, *row.shape), np.float32)
    eligible = present.copy()
    for index, (sequence, own) in enumerate(zip(sequences, positions, strict=True)):
        commit_probability[index] = sequence.canvas.commit_probability[own]
        age[index] = sequence.passes - sequence.canvas.commit_pass[own]
        distance[index] = sequence.checks.block - sequence.schedule.block_of(own)
        eligible[index] &= sequence.canvas.times_remasked[own] < sequence.settings.max_remasks_per_position
        if sequence.detokenizer.end:  # Do not spend a pass on tokens after the end of the reply.
            eligible[index] &= own < sequence.detokenizer.end.reach

    settings = [sequence.settings for sequence in sequences]
    joint = np.array([each.deterministic_joint_argmax for each in settings])
    sampled = (~joint & np.array([each.temperature > 0 for each in settings]))[:, None]
    heads = uniform(keys, np.arange(COUNTS + WINDOWS + 1), Use.REMASK_HEADS)
    head_noise = sampled * gumbel(heads[:, 1:])
    disagree_only = np.array([each.remask_candidate_disagree_only for each in settings])
    below = np.array([each.remask_candidate_max_confidence for each in settings])
    return WindowInputs[np.ndarray](
        row=row,
        token=tokens,
        eligible=eligible,
        disagree_only=disagree_only[:, None],
        below=np.where(disagree_only | (below > 0), below, np.inf)[:, None],
        is_drafted=np.zeros_like(present),
        commit_row=np.zeros_like(row),
        present=present,
        commit_probability=commit_probability,
        age=age,
        distance=distance,
        time=np.array([sequence.masked_share for sequence in sequences]),
        room=np.array([min(sequence.remask_room, COUNTS - 1) for sequence in sequences]),
        window=np.array([max(each.force_remask_window, 0) for each in settings]),
        joint=joint.astype(np.float32),
        count_bias=np.array([each.count_logit_bias or (0.0,) * COUNTS for each in settings]),
        count_noise=head_noise[:, :COUNTS],
        window_noise=head_noise[:, COUNTS:],
        token_noise=sampled * gumbel(uniform(keys, positions, Use.REMASK_SET)),
        noise=uniform(keys, positions, Use.RULE),
        chance=heads[:, 0],
        threshold=np.array([each.remask_threshold for each in settings]),
        rate=np.array([each.remask_rate for each in settings]),
    )


def build_window(
    rule: Rule,
    method: Method,
    sequences: list[MaskedDiffusion],
    positions: np.ndarray,
    tokens: np.ndarray,
    choices: Tensor,
    hidden: Tensor | None,
    given: WindowInputs[Tensor],
) -> Window:
    """Build the window from `choices`, the result of `unmask`, and `hidden`, which has the same rows."""
    own = choices[given["row"]]
    probability, agrees = own[..., CURRENT_PROBABILITY], own[..., TOKEN] == given["token"]
    # With both gates on, either admits a token.
    admitted = (probability < given["below"]) | (given["disagree_only"] & ~agrees)
    in_this_pass = choices[given["commit_row"], LOGPROB].exp()
    visible = VisibleSet(
        present=given["present"],
        hidden=hidden[given["row"]] if hidden is not None and rule.needs_hidden else choices[:0],
        probability=probability,
        commit_probability=torch.where(given["is_drafted"], in_this_pass, given["commit_probability"]),
        agrees=agrees,
        age=given["age"],
        distance=given["distance"],
        time=given["time"],
    )
    noises = (given["count_noise"], given["window_noise"], given["token_noise"])
    return Window(
        visible=visible,
        allowed=given["eligible"] & admitted,
        noise=given["noise"],
        chance=given["chance"],
        threshold=given["threshold"],
        rate=given["rate"],
        controls=Controls(given["window"], given["room"], given["joint"], given["count_bias"], *noises),
        jobs=[sequence.job for sequence in sequences],
        passes=[sequence.passes for sequence in sequences],
        positions=positions,
        tokens=tokens,
        entropy=own[..., ENTROPY] if rule.needs_distribution else choices[:0],
        runner_up=own[..., RUNNER_UP].long() if rule.needs_distribution else choices[:0],
        runner_up_probability=own[..., RUNNER_UP_PROBABILITY] if rule.needs_distribution else choices[:0],
        options=method.options,
    )
