"""One step of each critic training stage. A step depends only on its number and the seed, so it can be redone."""

import dataclasses
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch

from acdir_server.engine.engine import Engine
from acdir_server.jobs import Job, Result
from acdir_server.metrics.datafile import Item
from acdir_server.networks.critic.inputs import WINDOWS
from acdir_server.settings import RequestSettings
from acdir_server.training.batch_cycle import BatchCycle
from acdir_server.training.mistakes import Examples, MistakeMaker, supervised_loss
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.probe import Probe
from acdir_server.training.problem_sets import ProblemSets
from acdir_server.training.ranks import Ranks
from acdir_server.training.recipes import CriticRecipe
from acdir_server.training.references import ReferenceMistakes
from acdir_server.training.reward import Explorer, add_policy_gradient
from acdir_server.training.rollouts import split_tries
from acdir_server.training.trajectories import Trajectories

EXPLORE = "explore"  # The explorer's remask method.
_WARMUP_STEPS = 50
_DROPOUT = 0.2  # On the hidden states, which are so wide that reused examples would be memorised.
_WIDE_EVERY = 3  # Every third supervised step and reward problem trains the window head.


class Stages:
    def __init__(
        self, engine: Engine, explorer: Explorer, sets: ProblemSets, recipe: CriticRecipe, ranks: Ranks
    ) -> None:
        self.engine, self.explorer, self.sets, self.recipe, self.ranks = engine, explorer, sets, recipe, ranks
        self.critic = critic = explorer.critic
        self.probe = Probe(engine)
        self.mistakes = MistakeMaker(self.probe, self.probe.block_length, recipe.late_share)
        self.references = ReferenceMistakes(self.probe, engine, recipe.late_share)
        self.labels: str = "rejection" if recipe.labels == "auto" else recipe.labels  # Rollouts resolve `auto`.
        self._batches = self.batch_cycle(recipe.supervised_steps, recipe.example_reuse, recipe.supervised_batch)
        matrices = [critic.from_hidden.weight, *(weight for weight in critic.layers.parameters() if weight.dim() == 2)]
        self.optimizers = {"supervised": Optimizer(critic, matrices), "reward": Optimizer(critic)}
        self.schedules: list[dict[str, Any]] = [{}] + [
            {"unmask_policy": "threshold", "confidence_threshold": threshold} for threshold in recipe.thresholds
        ]

    def roll_out(
        self, numbers: range, decode: Callable[[Engine, list[Job]], list[Result]]
    ) -> tuple[Trajectories, list[bool]]:
        """Return training rollouts and which were right. A previously trained token network remasks in the rollouts."""
        method = "count_set" if self.critic.config.training and self.recipe.supervised_steps else "actor_only"
        items = self.sets.training(numbers.start, len(numbers))
        return self.answer(items, numbers, decode, remask_method=method)

    def answer(
        self, items: list[Item], numbers: range, decode: Callable[[Engine, list[Job]], list[Result]], **settings: Any
    ) -> tuple[Trajectories, list[bool]]:
        """Decode the problems, cycling through the schedules. Return a trajectory and a verdict for every try."""
        jobs = [self._job(item, number, **settings, trace=True) for number, item in zip(numbers, items, strict=True)]
        judged = [
            (item, one_try, self.sets.is_right(item, one_try))
            for item, result in zip(items, decode(self.engine, jobs), strict=True)
            for one_try in split_tries(result, self.engine.config)
        ]
        trajectories = Trajectories.of(judged, self.engine.config, self.seed("references", numbers.start))
        return trajectories, [right for _, _, right in judged]

    def batch_cycle(self, steps: int, reuse: int, batch: int) -> BatchCycle[Any]:
        card, length = self.engine.config.card, self.engine.planner.defaults.gen_length
        return BatchCycle(steps, reuse, batch * length * len(card.hidden_layers) * card.width * torch.bfloat16.itemsize)

    def supervised_step(self, step: int, trajectories: Trajectories) -> float:
        """Take a supervised optimizer step, and return the mean loss per example."""
        recipe, loss = self.recipe, torch.zeros(())
        if rank_batch := len(self.ranks.share(recipe.supervised_batch)):
            examples = self._batches.batch(step, lambda number: self._examples(number, trajectories))
            torch.manual_seed(self.seed("loss", step, self.ranks.index))
            loss = supervised_loss(self.critic(examples.seen, dropout=_DROPOUT), examples)
            (loss / recipe.supervised_batch).backward()
        self.ranks.sum_gradients(self.critic)
        self.optimizers["supervised"].step(recipe.supervised_learning_rate * rate_share(step, recipe.supervised_steps))
        return loss.item() / max(rank_batch, 1)

    def _examples(self, number: int, trajectories: Trajectories) -> Examples:
        torch.manual_seed(self.seed("supervised", number, self.ranks.index))
        rank_rows = self.ranks.share(self.recipe.supervised_batch)
        window = WINDOWS if number % _WIDE_EVERY == _WIDE_EVERY - 1 else 1
        if self.labels == "reference":
            items = self.sets.training(number * self.recipe.supervised_batch + rank_rows.start, len(rank_rows))
            return self.references.examples(trajectories, items, window)
        rows = torch.randint(len(trajectories), (len(rank_rows),), device=trajectories.tokens.device)
        return self.mistakes.examples(trajectories[rows], window)

    def reward_step(self, step: int) -> tuple[float, float]:
        """Take a policy gradient step, and return the rollouts' accuracy and mean passes."""
        recipe, rank_rows = self.recipe, self.ranks.share(self.recipe.reward_batch)
        first = recipe.rollouts + step * recipe.reward_batch + rank_rows.start
        items, groups = self.sets.training(first, len(rank_rows)), []
        for number, item in enumerate(items, first):
            window = {"force_remask_window": 0} if number // len(self.schedules) % _WIDE_EVERY == 0 else {}
            job = self._job(item, number, remask_method=EXPLORE, deterministic_joint_argmax=False, **window)
            groups.append([dataclasses.replace(job, item_index=index) for index in range(recipe.reward_group)])
        results = iter(self.engine.run([job for group in groups for job in group]))
        advantages: dict[Job, float] = {}
        outcomes: list[tuple[bool, int]] = []
        for item, group in zip(items, groups, strict=True):
            answers = [next(results) for _ in group]
            right = [self.sets.is_right(item, answer) for answer in answers]
            passes = [answer.stats["forward_passes"] for answer in answers]
            weights = group_advantages(right, passes, recipe.pass_cost)
            advantages |= {job: value / recipe.reward_batch for job, value in zip(group, weights, strict=True)}
            outcomes += zip(right, passes, strict=True)
        add_policy_gradient(self.critic, self.explorer.take_decisions(), advantages)
        self.ranks.sum_gradients(self.critic)
        self.optimizers["reward"].step(recipe.reward_learning_rate)
        gathered = self.ranks.gather(outcomes)
        return statistics.fmean(right for right, _ in gathered), statistics.fmean(passes for _, passes in gathered)

    def _job(self, item: Item, number: int, **settings: Any) -> Job:
        request = RequestSettings(
            **self.schedules[number % len(self.schedules)], **settings, seed=self.seed("job", number)
        )
        return self.engine.planner.jobs([item.messages], request)[0]

    def seed(self, *parts: object) -> int:
        return random.Random(repr((self.engine.config.options.seed, *parts))).getrandbits(31)


def rate_share(step: int, steps: int) -> float:
    """Return the learning rate's multiplier: warm-up, a plateau, then linear decay over the last two thirds."""
    return min((step + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - step / steps))


def group_advantages(right: list[bool], passes: list[int], pass_cost: float) -> list[float]:
    """Return each reward minus the group's mean. A reward is 1 for a right answer, minus a cost for its passes."""
    mean_passes = statistics.fmean(passes)
    rewards = [correct - pass_cost * spent / mean_passes for correct, spent in zip(right, passes, strict=True)]
    mean_reward = statistics.fmean(rewards)
    return [reward - mean_reward for reward in rewards]
