"""The training loop of an actor, with its validation and checkpoints."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from acdir_server.errors import GenerationError
from acdir_server.training.actor.drafter import DrafterObjective
from acdir_server.training.actor.examples import Batches, Examples, generator_for
from acdir_server.training.actor.lora import Lora
from acdir_server.training.actor.network import Network
from acdir_server.training.actor.objective import mean_loss
from acdir_server.training.actor.plan import Plan
from acdir_server.training.clock import Clock
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.schedule import Schedule
from acdir_server.training.workspace import Workspace

log = logging.getLogger(__name__)

_WARMUP_STEPS = 50
_SHARE_OF_TIME = 0.95  # The rest is for the last validation and for writing the result.


@dataclass(frozen=True)
class Learning:
    plan: Plan
    network: Network
    lora: Lora
    training: Examples
    validation: Examples
    at_once: int  # Examples in a pass.

    def run(self, optimizer: Optimizer, workspace: Workspace, clock: Clock, save_seconds: float) -> dict[str, Any]:
        """Train the LoRA, or resume its training. Return the run's figures."""
        plan, seed = self.plan, self.plan.config.options.seed
        state, batches = optimizer.tensors(), Batches(self.training, plan.batch_size, seed)
        notes = workspace.restore("training", state) or {"steps": 0, "share": 0, "seconds": 0}
        clock.resume(notes["seconds"])
        loss_sum, deadline = torch.zeros((), device=self.network.device), clock.deadline(_SHARE_OF_TIME)
        schedule = Schedule(plan.steps, deadline, _WARMUP_STEPS, loss_sum, notes["steps"], notes["share"])
        saved = time.monotonic()
        while not schedule.is_over:
            began = time.monotonic()
            loss_sum += self._loss(batches.of_step(schedule.step), generator_for(seed, "step", schedule.step))
            optimizer.step(plan.learning_rate * schedule.rate_share)
            schedule.advance()
            now = time.monotonic()
            if schedule.is_over or now + (now - began) >= saved + save_seconds:  # The next step would end too late.
                optimizer.check_finite()
                notes = {"steps": schedule.step, "share": schedule.share, "seconds": clock.seconds}
                workspace.write("training", state, notes)
                saved = now
                if not schedule.is_over:
                    log.info("validation: loss %.4f", self._validation_loss())
        figures = {"steps_taken": schedule.step, "examples": len(self.training)}
        return figures | {"validation_examples": len(self.validation), **self._validation_figures()}

    def _loss(self, batch: Examples, generator: torch.Generator) -> torch.Tensor:
        """Return the batch's loss. Unless gradients are off, add them to the LoRA's."""
        loss = torch.zeros((), device=self.network.device)
        for part in batch.split(self.at_once):
            updates, share = self.lora.updates(self.network.dtype), len(part) / len(batch)
            predictions = self.plan.objective.predict(self.network, updates, part, generator)
            loss += share * mean_loss(self.network, predictions, share)
        return loss

    @torch.no_grad()
    def _validation_loss(self) -> float:
        if not math.isfinite(loss := self._loss(self.validation, generator_for("validation")).item()):
            raise GenerationError("Training has diverged. Start anew, with a lower --learning_rate and a new --output.")
        return loss

    @torch.no_grad()
    def _validation_figures(self) -> dict[str, float]:
        figures = {"validation_loss": round(self._validation_loss(), 4)}
        if isinstance(objective := self.plan.objective, DrafterObjective):
            updates, parts = self.lora.updates(self.network.dtype), self.validation.split(self.at_once)
            counts = [objective.count_cycles(self.network, updates, part) for part in parts]
            tokens, cycles = map(sum, zip(*counts, strict=True))
            figures |= {"tokens_per_cycle": round(tokens / cycles, 3)} if cycles else {}
        return figures
