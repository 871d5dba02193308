"""Trains the token network: rollouts, then the supervised and reward stages, each followed by a calibration."""

import copy
import dataclasses
import logging
import statistics
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from acdir_server.errors import GenerationError
from acdir_server.networks.critic.inputs import COUNTS
from acdir_server.networks.critic.network import Critic
from acdir_server.training.critic_stages import Stages
from acdir_server.training.progress import Progress
from acdir_server.training.recipes import NEVER_REMASK
from acdir_server.training.references import choose_labels
from acdir_server.training.rollouts import collect_rollouts
from acdir_server.training.trajectories import Trajectories
from acdir_server.training.validation import Trial, report, run_trials, summary
from acdir_server.training.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass
class RunState:
    """A run's progress, saved in the same checkpoint as the weights."""

    steps: dict[str, int] = field(default_factory=lambda: {"supervised": 0, "reward": 0})
    trials: dict[str, Any] = field(default_factory=dict)  # `actor_only`, and each calibrated stage.
    offsets: dict[str, float] = field(default_factory=dict)
    kept: str = ""  # The stage whose critic is the best so far.
    seconds: dict[str, float] = field(default_factory=dict)
    labels: str = ""


class CriticRun:
    def __init__(self, stages: Stages, workspace: Workspace, save_seconds: float) -> None:
        self.stages, self.workspace, self.save_seconds = stages, workspace, save_seconds
        self.recipe, self.ranks, self.critic = stages.recipe, stages.ranks, stages.critic
        self.best, self.state = copy.deepcopy(stages.critic), RunState()
        self._saved = self._timed_until = time.monotonic()
        if stored := workspace.read("checkpoint"):
            self.state = RunState(**stored[1])
            for name, tensor in self._tensors().items():
                tensor.copy_(stored[0][name])

    def train(self) -> Critic:
        """Run or resume the stages, and return the better of the two stages' critics, calibrated."""
        if self.state.steps["supervised"] < self.recipe.supervised_steps:
            self._supervise(self.trajectories)
        self._calibrate("supervised")
        if self.recipe.reward_steps:
            self._reinforce()
            self._calibrate("reward")
        return self.best

    def record(self) -> dict[str, Any]:
        state = self.state
        return {
            "chosen_labels": state.labels,
            "kept_stage": state.kept,
            "calibration": state.offsets,
            "validation": summary(self._trial("actor_only"), self._trial(state.kept)),
            "seconds": {stage: round(seconds, 1) for stage, seconds in state.seconds.items()},
        }

    def report(self) -> str:
        trials = {stage: self._trial(stage) for stage in self.state.offsets}
        text = report(self._trial("actor_only"), trials, self.state.kept)
        return text + " Calibration has turned that off." * (self.state.offsets[self.state.kept] <= NEVER_REMASK)

    @cached_property
    def trajectories(self) -> Trajectories:
        """The rollouts. Collecting them also chooses the kind of labels."""
        stages = self.stages
        found = collect_rollouts("rollouts", self.recipe.rollouts, stages.roll_out, self.workspace, self.ranks)
        if self.recipe.labels == "auto":
            stages.labels = choose_labels(found, stages.engine.config.special.ends)
        self.state.labels = stages.labels
        self._add_elapsed("rollouts")
        return Trajectories.join([found], self.critic.summary.device)

    def _supervise(self, trajectories: Trajectories) -> None:
        first, total = self.state.steps["supervised"], self.recipe.supervised_steps
        progress, losses = Progress("supervised", first, total), []
        for step in range(first, total):
            losses.append(self.stages.supervised_step(step, trajectories))
            self._count_step("supervised", total)
            if progress.due(step + 1):
                progress.show(step + 1, f"loss {statistics.fmean(losses):.3f}")
                losses.clear()

    def _reinforce(self) -> None:
        first, total = self.state.steps["reward"], self.recipe.reward_steps
        progress, figures = Progress("reward", first, total), []
        for step in range(first, total):
            figures.append(self.stages.reward_step(step))
            self._count_step("reward", total)
            if progress.due(step + 1):
                accuracy, passes = map(statistics.fmean, zip(*figures, strict=True))
                progress.show(step + 1, f"{accuracy:.1%} right in {passes:.1f} passes while exploring")
                figures.clear()

    def _count_step(self, stage: str, total: int) -> None:
        self.state.steps[stage] += 1
        self._add_elapsed(stage)
        if self.state.steps[stage] == total or time.monotonic() - self._saved >= self.save_seconds:
            self._save()

    def _calibrate(self, stage: str) -> None:
        """Add the best offset to the count head's bias, and keep the critic if it is the best so far."""
        state, offsets = self.state, self.recipe.calibration_offsets
        if stage in state.offsets:
            return
        settings: list[dict[str, Any]] = [
            {"remask_method": "count_set", "count_logit_bias": [count * offset for count in range(COUNTS)]}
            for offset in offsets
        ]
        settings += [] if state.trials else [{"remask_method": "actor_only"}]
        trials = run_trials(self.stages.engine, self.stages.sets, self.ranks, settings)
        baseline = Trial(*state.trials.setdefault("actor_only", trials[-1]))
        by_offset = dict(zip(offsets, trials, strict=False))
        for name, trial in {"actor_only": baseline, **{f"offset {o:+g}": t for o, t in by_offset.items()}}.items():
            log.info("calibration: %s: %s", name, trial)

        def merit(trial: Trial) -> float:
            return trial.merit(baseline, self.recipe.pass_cost)

        offset = max(offsets, key=lambda value: (merit(by_offset[value]), -abs(value)))
        self.critic.shift_counts(offset)
        state.offsets[stage], state.trials[stage] = offset, by_offset[offset]
        if not state.kept or merit(by_offset[offset]) >= merit(self._trial(state.kept)):
            state.kept = stage
            self.best.load_state_dict(self.critic.state_dict())
        self._add_elapsed("calibration")
        self._save()

    def _trial(self, name: str) -> Trial:
        return Trial(*self.state.trials[name])

    def _add_elapsed(self, stage: str) -> None:
        now = time.monotonic()
        self.state.seconds[stage] = self.state.seconds.get(stage, 0) + now - self._timed_until
        self._timed_until = now

    def _tensors(self) -> dict[str, Tensor]:
        parts = {"critic": self.critic.state_dict(), "best": self.best.state_dict()}
        parts |= {stage: optimizer.tensors() for stage, optimizer in self.stages.optimizers.items()}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def _save(self) -> None:
        if not all(torch.isfinite(weight).all() for weight in self.critic.parameters()):
            raise GenerationError("The critic's weights are no longer finite. Start anew with a lower learning rate.")
        if self.ranks.leads:
            self.workspace.write("checkpoint", self._tensors(), dataclasses.asdict(self.state))
        self._saved = time.monotonic()
