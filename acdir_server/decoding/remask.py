"""Remasking: what a rule sees, and how its verdict becomes a set of tokens. Nothing here waits for the device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.retry import Retry
from acdir_server.jobs import Job
from acdir_server.networks.critic.network import COUNTS, WINDOWS, AnswerVerdict, Verdict, VisibleSet

RULED_OUT = -1e30  # Finite, so that a row without candidates stays free of NaN.
ANSWER_SIZE = 7  # Count, candidates, log-probability, two picks and their scores.


@dataclass(frozen=True)
class Controls:
    """The requests' settings for one check. Gumbel noise is 0 where a request takes the argmax."""

    window: Tensor  # [sequences]; 0 leaves it to the window head.
    room: Tensor  # [sequences]; what is left of the budget, up to 2.
    joint: Tensor  # [sequences]; 1 where count and set are chosen together.
    count_bias: Tensor  # [sequences, COUNTS]
    count_noise: Tensor  # [sequences, COUNTS]
    window_noise: Tensor  # [sequences, WINDOWS]
    token_noise: Tensor  # [sequences, width]


@dataclass(frozen=True)
class Window:
    """What a rule is shown of some sequences. Tensors are [sequences, width] unless noted."""

    visible: VisibleSet  # Its `hidden` is empty unless the rule `needs_hidden`.
    allowed: Tensor  # The candidates, if the widest window is taken.
    noise: Tensor  # Uniform between 0 and 1, from the request's seed.
    chance: Tensor  # [sequences]; the same.
    threshold: Tensor  # [sequences]; the setting `remask_threshold`.
    rate: Tensor  # [sequences]; the setting `remask_rate`.
    controls: Controls
    # On the host, for rules that record what they see:
    jobs: list[Job]
    passes: list[int]
    positions: np.ndarray
    tokens: np.ndarray
    # Of the actor's distribution at each token. They are empty unless the rule `needs_distribution`.
    entropy: Tensor = field(default_factory=lambda: torch.empty(0))  # In nats.
    runner_up: Tensor = field(default_factory=lambda: torch.empty(0))  # The second likeliest token.
    runner_up_probability: Tensor = field(default_factory=lambda: torch.empty(0))
    options: Any = None  # The plug-in's `Options`, from `plugin_options`. All sequences of a window share them.


class Rule(ABC):
    """A remask method. The window, gates, bias, budget, refills and stats around it are the same for all."""

    needs_hidden = False
    needs_distribution = True
    capturable = False  # Whether `judge` may be replayed as a CUDA graph: it reads only tensors, and never waits.
    safe_confidence: float | None = None  # No closing pass is spent on last commits that were all this confident.
    # Where `max_remasks_per_step` allows more than two, a count of two also takes the candidates that score above this.
    remask_above = 0.0
    judges_answers = False  # Whether it has `judge_answer`.
    accept_score = 0.5  # Under `max_tries`, an answer that is judged below this is decoded again.
    retry = Retry()

    @abstractmethod
    def judge(self, window: Window) -> Verdict: ...

    def judge_in_graph(self, window: Window) -> Verdict:
        """The same, as it is captured in a CUDA graph, where Triton is at hand."""
        return self.judge(window)

    def judge_answer(self, window: Window) -> AnswerVerdict:
        """The window holds a finished reply with its end token, from an exact pass. Every `distance` is 0."""
        raise NotImplementedError("A rule that sets judges_answers must define judge_answer.")


class CertainVerdict(Verdict):
    wanted: Tensor  # [sequences]; its count, which may be above two.


class Action(NamedTuple):
    count: Tensor  # type: ignore[assignment]  # [sequences]; the first `count` of `picked` are remasked.
    picked: Tensor  # [sequences, 2]
    window: Tensor  # [sequences]
    candidates: Tensor  # [sequences]
    log_probability: Tensor  # [sequences]


def certain_verdict(token_scores: Tensor, count: Tensor) -> Verdict:
    """For a rule without heads: remask the `count` best candidates of the widest window, or as many as may go."""
    counts, windows = (torch.arange(size, device=count.device) for size in (COUNTS, WINDOWS))
    count_logits = -50.0 * (counts - count.clamp(max=COUNTS - 1)[:, None]).abs()
    verdict = CertainVerdict(token_scores, count_logits, (50.0 * windows).expand(len(count), -1))
    verdict.wanted = count
    return verdict


def select_remasks(verdict: Verdict, allowed: Tensor, distance: Tensor, controls: Controls) -> Action:
    """Take a window, a count and a set. A set's probability is that of drawing its tokens, in any order."""
    own_choice = controls.window == 0
    chosen_window = (verdict.window_logits + controls.window_noise).argmax(-1, keepdim=True)
    window = torch.where(own_choice, chosen_window[:, 0] + 1, controls.window)
    window_logprob = verdict.window_logits.log_softmax(-1).gather(1, chosen_window)[:, 0] * own_choice
    is_candidate = allowed & (distance < window[:, None])
    candidates = is_candidate.sum(-1)

    token_logprobs = torch.where(is_candidate, verdict.token_scores, RULED_OUT).log_softmax(-1)
    picked = (token_logprobs + controls.token_noise).argsort(dim=-1, descending=True, stable=True)[:, :2]
    each = token_logprobs.gather(1, picked)
    # The chance of not drawing a token is summed over the others: 1 - p rounds to 0 when the critic is sure.
    others = token_logprobs[:, None].expand(-1, 2, -1).scatter(2, picked[..., None], RULED_OUT).logsumexp(-1)
    pair = each.sum(-1) + torch.logaddexp(*(-others).unbind(-1))
    set_logprobs = torch.stack((torch.zeros_like(pair), each[:, 0], pair), dim=-1)

    possible = torch.arange(COUNTS, device=allowed.device) <= candidates.minimum(controls.room)[:, None]
    count_logprobs = torch.where(possible, verdict.count_logits + controls.count_bias, -torch.inf).log_softmax(-1)
    merit = torch.addcmul(count_logprobs + controls.count_noise, controls.joint[:, None], set_logprobs)
    count = merit.argmax(-1, keepdim=True)
    log_probability = (count_logprobs + set_logprobs).gather(1, count)[:, 0] + window_logprob
    return Action(count[:, 0], picked, window, candidates, log_probability)


def answer(verdict: Verdict, allowed: Tensor, distance: Tensor, controls: Controls) -> Tensor:
    """What the host needs of the action, as [sequences, ANSWER_SIZE] in float32."""
    action = select_remasks(verdict, allowed, distance, controls)
    figures = (action.count[:, None], action.candidates[:, None], action.log_probability[:, None])
    return torch.cat((*figures, action.picked, verdict.token_scores.gather(1, action.picked)), dim=1)
