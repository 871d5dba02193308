"""Remasking: a rule's inputs, and how its verdict selects tokens. Nothing here synchronises with the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.retry import Retry
from acdir_server.jobs import Job
from acdir_server.networks.critic.inputs import COUNTS, WINDOWS, AnswerVerdict, Verdict, VisibleSet
from acdir_server.networks.critic.judge import BlockView

RULED_OUT = -1e30  # Finite, so that a row without candidates produces no NaN.
ANSWER_SIZE = 7  # Count, candidates, log-probability, two picks and their scores.


@dataclass(frozen=True)
class Controls:
    """The requests' settings for one check. Gumbel noise is 0 where a request takes the argmax."""

    window: Tensor  # [sequences]; 0 lets the window head choose.
    room: Tensor  # [sequences]; the remaining remask budget, capped at 2.
    joint: Tensor  # [sequences]; 1 where count and set are chosen together.
    count_bias: Tensor  # [sequences, COUNTS]
    count_noise: Tensor  # [sequences, COUNTS]
    window_noise: Tensor  # [sequences, WINDOWS]
    token_noise: Tensor  # [sequences, width]


@dataclass(frozen=True)
class Window:
    """A rule's input for a batch of sequences. Tensors are [sequences, width] unless noted."""

    visible: VisibleSet  # `visible.hidden` is empty unless the rule sets `needs_hidden`.
    allowed: Tensor  # The remask candidates under the widest window.
    noise: Tensor  # Uniform between 0 and 1, from the request's seed.
    chance: Tensor  # [sequences]; uniform like `noise`.
    threshold: Tensor  # [sequences]; the setting `remask_threshold`.
    rate: Tensor  # [sequences]; the setting `remask_rate`.
    controls: Controls
    # Host-side data, for rules that record their inputs:
    jobs: list[Job]
    passes: list[int]
    positions: np.ndarray
    tokens: np.ndarray
    # From the actor's distribution at each token. Empty unless the rule sets `needs_distribution`.
    entropy: Tensor = field(default_factory=lambda: torch.empty(0))  # In nats.
    runner_up: Tensor = field(default_factory=lambda: torch.empty(0))  # The second likeliest token.
    runner_up_probability: Tensor = field(default_factory=lambda: torch.empty(0))
    options: Any = None  # The plug-in's `Options`, from `plugin_options`; the same for all sequences here.


class Rule(ABC):
    """A remask method. All rules share the handling of windows, gates, bias, budget, refills and stats."""

    needs_hidden: bool | Sequence[int] = False  # True for the card's layers, or indices into HF's `hidden_states`.
    needs_distribution = True
    capturable = False  # True if `judge` is safe in a CUDA graph: it reads only tensors and never synchronises.
    safe_confidence: float | None = None  # Skip the closing pass if all the last commits were this confident.
    # If `max_remasks_per_step` exceeds two, a count of two also remasks every candidate that scores above this.
    remask_above = 0.0
    judges_answers = False  # True if the rule defines `judge_answer`.
    accept_score = 0.5  # Under `max_tries`, an answer that scores below this is decoded again.
    retry = Retry()

    @abstractmethod
    def judge(self, window: Window) -> Verdict: ...

    def judge_in_graph(self, window: Window) -> Verdict:
        """Return `judge`'s verdict during CUDA graph capture, where an override may use Triton."""
        return self.judge(window)

    def judge_answer(self, window: Window) -> AnswerVerdict:
        """Score a finished reply. `window` holds the reply and end token from an exact pass, with `distance` all 0."""
        raise NotImplementedError("A rule that sets judges_answers must define judge_answer.")

    def judge_candidates(self, block: BlockView) -> Tensor:
        """Return the log-odds that each candidate is right. `unmask_policy: critic` asks the rule `count_set`."""
        raise NotImplementedError("This rule has no gate.")


class CertainVerdict(Verdict):
    wanted: Tensor  # [sequences]; the requested count, which may exceed two.


class Action(NamedTuple):
    count: Tensor  # type: ignore[assignment]  # [sequences]; the first `count` of `picked` are remasked.
    picked: Tensor  # [sequences, 2]
    window: Tensor  # [sequences]
    candidates: Tensor  # [sequences]
    log_probability: Tensor  # [sequences]


def certain_verdict(token_scores: Tensor, count: Tensor) -> Verdict:
    """Return a verdict that remasks the widest window's top `count` candidates, within the budget. Needs no heads."""
    counts, windows = (torch.arange(size, device=count.device) for size in (COUNTS, WINDOWS))
    count_logits = -50.0 * (counts - count.clamp(max=COUNTS - 1)[:, None]).abs()
    verdict = CertainVerdict(token_scores, count_logits, (50.0 * windows).expand(len(count), -1))
    verdict.wanted = count
    return verdict


def select_remasks(verdict: Verdict, allowed: Tensor, distance: Tensor, controls: Controls) -> Action:
    """Choose a window, a count and a token set. A set's probability is that of drawing its tokens in any order."""
    head_chooses = controls.window == 0
    chosen_window = (verdict.window_logits + controls.window_noise).argmax(-1, keepdim=True)
    window = torch.where(head_chooses, chosen_window[:, 0] + 1, controls.window)
    window_logprob = verdict.window_logits.log_softmax(-1).gather(1, chosen_window)[:, 0] * head_chooses
    is_candidate = allowed & (distance < window[:, None])
    candidates = is_candidate.sum(-1)

    token_logprobs = torch.where(is_candidate, verdict.token_scores, RULED_OUT).log_softmax(-1)
    picked = (token_logprobs + controls.token_noise).argsort(dim=-1, descending=True, stable=True)[:, :2]
    picked_logprobs = token_logprobs.gather(1, picked)
    # Get the chance of not drawing a token by summing the other tokens: 1 - p rounds to 0 when p is near 1.
    others = token_logprobs[:, None].expand(-1, 2, -1).scatter(2, picked[..., None], RULED_OUT).logsumexp(-1)
    pair = picked_logprobs.sum(-1) + torch.logaddexp(*(-others).unbind(-1))
    set_logprobs = torch.stack((torch.zeros_like(pair), picked_logprobs[:, 0], pair), dim=-1)

    possible = torch.arange(COUNTS, device=allowed.device) <= candidates.minimum(controls.room)[:, None]
    count_logprobs = torch.where(possible, verdict.count_logits + controls.count_bias, -torch.inf).log_softmax(-1)
    count_scores = torch.addcmul(count_logprobs + controls.count_noise, controls.joint[:, None], set_logprobs)
    count = count_scores.argmax(-1, keepdim=True)
    log_probability = (count_logprobs + set_logprobs).gather(1, count)[:, 0] + window_logprob
    return Action(count[:, 0], picked, window, candidates, log_probability)


def answer(verdict: Verdict, allowed: Tensor, distance: Tensor, controls: Controls) -> Tensor:
    """Select the remasks, and pack the result for the host as [sequences, ANSWER_SIZE] in float32."""
    action = select_remasks(verdict, allowed, distance, controls)
    figures = (action.count[:, None], action.candidates[:, None], action.log_probability[:, None])
    return torch.cat((*figures, action.picked, verdict.token_scores.gather(1, action.picked)), dim=1)
