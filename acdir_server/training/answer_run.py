"""Trains the answer head: collects first tries and retries with the trained token network, fits, and calibrates."""

import statistics
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.rules.count_set import CountSet
from acdir_server.errors import GenerationError
from acdir_server.networks.critic.network import AnswerHead, Critic
from acdir_server.training.answers import (
    AnswerExamples,
    answer_examples,
    answer_loss,
    choose_accept_score,
    fit_calibration,
)
from acdir_server.training.critic_stages import Stages, rate_share
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.progress import Progress
from acdir_server.training.rollouts import Decode, collect_rollouts
from acdir_server.training.trajectories import Trajectories
from acdir_server.training.workspace import Workspace

ALWAYS_RETRY = "always_retry"  # The remask method of these rollouts.
_CHECKPOINT = "answer-checkpoint"


class AlwaysRetry(CountSet):
    """The critic's rule, modified to accept no answer."""

    def __init__(self, critic: Critic) -> None:
        super().__init__(critic)
        self.accept_score = float("inf")


class AnswerFacts(NamedTuple):
    """How the calibrated head judged the validation problems' first tries and retries."""

    tries: int
    wrong: int
    agreed: int  # Tries on which the head agreed with the scorer, at a cut-off of 0.5.
    accept_score: float
    wrong_retried: int
    right_retried: int

    def __str__(self) -> str:
        return (
            f"answer_score agrees with the scorer on {self.agreed} of {self.tries} validation tries. An answer below "
            f"{self.accept_score:.3f} is retried: {self.wrong_retried} of the {self.wrong} wrong ones, and "
            f"{self.right_retried} of the {self.tries - self.wrong} right ones."
        )


class AnswerRun:
    def __init__(self, stages: Stages, head: AnswerHead, workspace: Workspace, save_seconds: float) -> None:
        self.stages, self.head, self.workspace, self.save_seconds = stages, head, workspace, save_seconds
        self.recipe, self.ranks, self.device = stages.recipe, stages.ranks, head.calibration.device
        matrices = [head.from_hidden.weight, *(weight for weight in head.layers.parameters() if weight.dim() == 2)]
        self.optimizer = Optimizer(head, matrices)
        self.steps = 0
        head.calibration.copy_(torch.tensor([1.0, 0.0]))
        if stored := workspace.read(_CHECKPOINT):
            self.steps = stored[1]["steps"]
            for name, tensor in self._tensors().items():
                tensor.copy_(stored[0][name])

    def train(self, first_rollouts: Trajectories) -> AnswerFacts:
        """Run or resume the rollouts, the training steps and the calibration."""
        parts = [first_rollouts]
        if total := self.recipe.answer_rollouts:
            parts.append(collect_rollouts("retries", total, self._training_tries, self.workspace, self.ranks))
        self._fit(Trajectories.join(parts, self.device).scored())
        return self._calibrate()

    def _training_tries(self, numbers: range, decode: Decode) -> tuple[Trajectories, list[bool]]:
        recipe = self.recipe
        first = recipe.rollouts + recipe.reward_steps * recipe.reward_batch + numbers.start
        items, offset_numbers = self.stages.sets.training(first, len(numbers)), range(first, first + len(numbers))
        return self.stages.answer(items, offset_numbers, decode, remask_method=ALWAYS_RETRY, max_tries=2)

    def _validation_tries(self, numbers: range, decode: Decode) -> tuple[Trajectories, list[bool]]:
        items = self.stages.sets.validation[numbers.start : numbers.stop]
        return self.stages.answer(items, numbers, decode, remask_method=ALWAYS_RETRY, max_tries=2)

    def _fit(self, answers: Trajectories) -> None:
        total, size = self.recipe.answer_steps, self.recipe.answer_batch
        rank_rows = torch.tensor(self.ranks.share(size), dtype=torch.long)
        order = torch.randperm(len(answers), generator=torch.Generator().manual_seed(self.stages.seed("answers")))
        cycle = self.stages.batch_cycle(total, max(total * size // len(answers), 1), size)

        def examples(number: int) -> AnswerExamples:
            return self._examples(answers[order[(number * size + rank_rows) % len(order)].to(self.device)])

        progress, losses, saved = Progress("answer head", self.steps, total), [], time.monotonic()
        for step in range(self.steps, total):
            losses.append(self.step(step, cycle.batch(step, examples) if len(rank_rows) else None))
            self.steps = step + 1
            if self.steps == total or time.monotonic() - saved >= self.save_seconds:
                self._save()
                saved = time.monotonic()
            if progress.due(self.steps):
                progress.show(self.steps, f"loss {statistics.fmean(losses):.3f}")
                losses.clear()

    def step(self, step: int, examples: AnswerExamples | None) -> float:
        """Take an optimizer step and return the mean loss per answer. `examples` is None if this rank has none."""
        recipe, loss = self.recipe, torch.zeros(())
        if examples is not None:
            loss = answer_loss(self.head(examples.seen), examples)
            (loss / recipe.answer_batch).backward()
            loss = loss / len(examples.right)
        self.ranks.sum_gradients(self.head)
        self.optimizer.step(recipe.supervised_learning_rate * rate_share(step, recipe.answer_steps))
        return loss.item()

    @torch.no_grad()
    def _calibrate(self) -> AnswerFacts:
        total = len(self.stages.sets.validation)
        tries = collect_rollouts("validation", total, self._validation_tries, self.workspace, self.ranks)
        answers = Trajectories.join([tries], self.device).scored()
        assert answers.verdict is not None
        rank_rows = torch.tensor(self.ranks.share(len(answers)), dtype=torch.long, device=self.device)
        batches = (self._examples(answers[rows]) for rows in rank_rows.split(self.recipe.answer_batch) if len(rows))
        logits = np.array(
            self.ranks.gather([logit for batch in batches for logit in self.head(batch.seen).logit.tolist()])
        )
        right = (answers.verdict == 1).cpu().numpy()
        slope, offset = fit_calibration(logits, right)
        self.head.calibration.copy_(torch.tensor([slope, offset]))
        scores = torch.from_numpy(slope * logits + offset).sigmoid().numpy()
        accept = choose_accept_score(scores, right) if self.recipe.accept_score is None else self.recipe.accept_score
        return AnswerFacts(
            tries=len(right),
            wrong=int((~right).sum()),
            agreed=int(((scores > 0.5) == right).sum()),
            accept_score=accept,
            wrong_retried=int((scores[~right] < accept).sum()),
            right_retried=int((scores[right] < accept).sum()),
        )

    def _examples(self, answers: Trajectories) -> AnswerExamples:
        return answer_examples(self.stages.probe, answers, self.stages.labels == "reference")

    def _tensors(self) -> dict[str, Tensor]:
        parts = {"head": self.head.state_dict(), "optimizer": self.optimizer.tensors()}
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def _save(self) -> None:
        if not all(torch.isfinite(weight).all() for weight in self.head.parameters()):
            raise GenerationError("The critic's weights are no longer finite. Start anew with a lower learning rate.")
        if self.ranks.leads:
            self.workspace.write(_CHECKPOINT, self._tensors(), {"steps": self.steps})
