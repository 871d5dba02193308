"""The reward stage: a policy gradient over the engine's rollouts, with the critic's actions sampled.

The actor decodes as it is served. Rollouts of one problem differ only in the critic's actions, so those actions get
the rollout's advantage: its reward minus the group's mean.
"""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.decoding.noise import Use, gumbel, uniform
from acdir_server.decoding.remask import Controls, Rule, Window, select_remasks
from acdir_server.jobs import Job
from acdir_server.networks.critic.inputs import COUNTS, WINDOWS, Verdict, VisibleSet
from acdir_server.networks.critic.network import Critic

_NEAR_CERTAIN = -0.02  # An action with a log-probability above this has almost no gradient, and is dropped.
_FORCE = 1e4  # Noise this large forces `select_remasks` to repeat a recorded action.
_TOKENS_AT_ONCE = 2**14
_KEPT_BYTES = 4 * 2**30  # Beyond this many bytes of hidden states, a step subsamples its checks evenly.


@dataclass(frozen=True)
class Decisions:
    """The inputs of checks and the actions taken, with one row per job in each tensor."""

    jobs: list[Job]
    tensors: dict[str, Tensor]


class Explorer(Rule):
    """The critic's rule with a sampled window, count and tokens. Jobs must turn `deterministic_joint_argmax` off."""

    needs_hidden = True
    needs_distribution = False

    def __init__(self, critic: Critic) -> None:
        self.critic = critic
        self.safe_confidence = critic.config.safe_confidence
        self._decisions: list[Decisions] = []
        self._bytes, self._checks, self._stride = 0, 0, 1

    def judge(self, window: Window) -> Verdict:
        verdict, controls = self.critic(window.visible, window.allowed), window.controls
        given = (controls.token_noise, controls.count_noise, controls.window_noise)
        # At a temperature above 0 the engine adds its own Gumbel noise, which the returned verdict cancels out.
        noise = _exploration_noise(window)
        controls = dataclasses.replace(controls, token_noise=noise[0], count_noise=noise[1], window_noise=noise[2])
        action = select_remasks(verdict, window.allowed, window.visible.distance, controls)
        rows = (action.log_probability < _NEAR_CERTAIN).nonzero()[:, 0]
        self._checks += 1
        if len(rows) and self._checks % self._stride == 0:
            tensors = {
                **vars(window.visible),
                "allowed": window.allowed,
                **{name: getattr(controls, name) for name in ("window", "room", "count_bias")},
                **{"count": action.count, "picked": action.picked, "taken_window": action.window},
            }
            jobs = [window.jobs[row] for row in rows.tolist()]
            # Store on the host: a large actor's hidden states would fill the GPU.
            self._keep(Decisions(jobs, {name: tensor[rows].cpu() for name, tensor in tensors.items()}))
        parts = zip(verdict, noise, given, strict=True)
        return Verdict(*(logits + exploration - engine_noise for logits, exploration, engine_noise in parts))

    def _keep(self, decisions: Decisions) -> None:
        self._decisions.append(decisions)
        self._bytes += decisions.tensors["hidden"].nbytes
        if self._bytes > _KEPT_BYTES:
            self._decisions, self._stride = self._decisions[::2], 2 * self._stride
            self._bytes = sum(kept.tensors["hidden"].nbytes for kept in self._decisions)

    def take_decisions(self) -> list[Decisions]:
        decisions, self._decisions = self._decisions, []
        self._bytes, self._checks, self._stride = 0, 0, 1
        return decisions


def _exploration_noise(window: Window) -> list[Tensor]:
    """Return Gumbel noise for tokens, counts and windows: distinct per rollout, and independent of the batch."""
    names = [f"{job.settings.seed}:{job.item_index}:{at}" for job, at in zip(window.jobs, window.passes, strict=True)]
    keys = np.array([[random.Random(name).getrandbits(64)] for name in names], np.uint64)
    heads = uniform(keys, np.arange(COUNTS + WINDOWS), Use.REMASK_HEADS)
    parts = uniform(keys, window.positions, Use.REMASK_SET), heads[:, :COUNTS], heads[:, COUNTS:]
    return [torch.from_numpy(gumbel(part)).to(window.allowed.device) for part in parts]


def log_probabilities(critic: Critic, tensors: Mapping[str, Tensor]) -> Tensor:
    """Return the differentiable log-probability of each recorded action."""
    seen = VisibleSet(**{field.name: tensors[field.name] for field in dataclasses.fields(VisibleSet)})
    first, second = functional.one_hot(tensors["picked"], seen.present.shape[1]).unbind(1)
    controls = Controls(
        **{name: tensors[name] for name in ("window", "room", "count_bias")},
        joint=torch.zeros_like(seen.time),
        count_noise=_FORCE * functional.one_hot(tensors["count"], COUNTS),
        window_noise=_FORCE * functional.one_hot(tensors["taken_window"].long() - 1, WINDOWS),
        token_noise=_FORCE * (2 * first + second),
    )
    verdict = critic(seen, tensors["allowed"])
    return select_remasks(verdict, tensors["allowed"], seen.distance, controls).log_probability


def add_policy_gradient(critic: Critic, decisions: list[Decisions], advantages: Mapping[Job, float]) -> None:
    """Accumulate the gradient of minus the sum of advantage times log-probability."""
    device = critic.summary.device
    for batch in _merged(decisions):
        weights = torch.tensor([advantages[job] for job in batch.jobs], device=device)
        tensors = {name: tensor.to(device) for name, tensor in batch.tensors.items()}
        (-(weights * log_probabilities(critic, tensors)).sum()).backward()


def _merged(decisions: list[Decisions]) -> Iterator[Decisions]:
    """Yield the decisions regrouped into fewer, larger batches of similar width."""

    def width(part: Decisions) -> int:
        return part.tensors["present"].shape[1]

    batches: list[list[Decisions]] = []
    rows = 0
    for part in sorted(decisions, key=width):
        rows += len(part.jobs)
        if not batches or rows * width(part) > _TOKENS_AT_ONCE:
            batches.append([])
            rows = len(part.jobs)
        batches[-1].append(part)
    for batch in batches:
        padded = [_padded(part.tensors, width(batch[-1]) - width(part)) for part in batch]
        jobs = [job for part in batch for job in part.jobs]
        yield Decisions(jobs, {name: torch.cat([part[name] for part in padded]) for name in padded[0]})


def _padded(tensors: dict[str, Tensor], columns: int) -> dict[str, Tensor]:
    padded = dict(tensors)
    for name in ("present", "allowed", "hidden", "probability", "commit_probability", "agrees", "age", "distance"):
        tensor = tensors[name]
        filler = tensor.new_full((len(tensor), columns, *tensor.shape[2:]), name == "age")  # No token has age 0.
        padded[name] = torch.cat((tensor, filler), dim=1)
    return padded
