"""Trains the gate and the judge, each on tries that the engine decoded with the critic as it then stood."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.remask import Window
from acdir_server.decoding.rules.count_set import CountSet
from acdir_server.jobs import Job
from acdir_server.metrics.datafile import Item
from acdir_server.networks.critic.inputs import AnswerVerdict
from acdir_server.settings import RequestSettings
from acdir_server.training.answers import AnswerExamples, answer_examples, answer_loss, fit_calibration
from acdir_server.training.candidates import CandidateExamples, candidate_examples, candidate_loss, moments_on_course
from acdir_server.training.fitting import Plan, fit
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.parts import Decoded, Part
from acdir_server.training.planted_mistakes import MistakePlanter
from acdir_server.training.problem_sets import reference_text
from acdir_server.training.rollouts import Labelled, collect_rollouts, plan_rollouts
from acdir_server.training.run import Settings, TrainingRun
from acdir_server.training.trajectories import Trajectories
from acdir_server.training.tries import label_tries, split_tries
from acdir_server.training.validation import search

_LEARNING_RATE = 1e-3
_WEIGHT_DECAY = 0.3
_EXPLORING_TRIES = 3
_SERVED_TRIES = 5
_SERVED_ACCEPT = 0.9
_PROBLEMS_PER_REPLAY = 3


class Exploring(CountSet):
    """The critic's rule, with Gumbel noise of this scale on the blame."""

    noise = 0.0

    def judge_answer(self, window: Window) -> AnswerVerdict:
        verdict = super().judge_answer(window)
        if verdict.blame is None or not self.noise:
            return verdict
        return verdict._replace(blame=verdict.blame - self.noise * (-window.noise.log()).log())


class JudgeTraining:
    def __init__(self, run: TrainingRun, rule: Exploring, labels: str, retry: str = "backtrack") -> None:
        assert run.critic.judge is not None
        self.run, self.rule, self.judge, self._by_reference = run, rule, run.critic.judge, labels == "reference"
        self.judge.calibration.copy_(torch.tensor([1.0, 0.0]))
        self._first_weights = copy.deepcopy(self.judge.state_dict())
        self._tries: list[Trajectories] = []
        self._retry = retry

    def explore(self, schedules: Sequence[Settings]) -> None:
        """Collect retries of every answer, right or wrong, and replays. Fit the gate and a first judge to them."""
        run, recipe = self.run, self.run.recipe
        self._collect("exploration", 0, schedules, _EXPLORING_TRIES, accept_score=float("inf"), noise=1.0)
        if run.critic.gate and recipe.gate_steps:
            self._fit_gate(Trajectories.join(self._tries, run.device))
        if run.probe.special.ends and (replays := recipe.answer_rollouts // _PROBLEMS_PER_REPLAY):
            self._add_tries("replays", replays, self._plan_replays, by_reference=True)
        self._fit_judge("first judge", -(-recipe.answer_steps // 2))

    def refine(self, schedules: Sequence[Settings]) -> None:
        """Collect the retries that the first judge asks for, and fit the judge anew to all tries."""
        self._collect(
            "served retries", self.run.recipe.answer_rollouts, schedules, _SERVED_TRIES, _SERVED_ACCEPT, noise=0.3
        )
        self.judge.load_state_dict(self._first_weights)  # Going on would fit the earlier tries twice over.
        self._fit_judge("judge", self.run.recipe.answer_steps)

    def calibrate(self, schedules: Sequence[Settings]) -> None:
        """Scale the scores to probabilities, on the validation problems' first tries and their first retries."""
        settings = [each | {"max_tries": 2, "retry": self._retry} for each in schedules]
        found = search(self.run, "judge calibration", settings, _SERVED_ACCEPT)
        tries = [each for own in found for problem in own.tries for each in problem]
        scores = np.clip([each.score for each in tries], 1e-7, 1 - 1e-7)
        line = fit_calibration(np.log(scores / (1 - scores)), np.array([each.right for each in tries]))
        self.judge.calibration.copy_(torch.tensor(line))

    def _collect(
        self, stage: str, first: int, schedules: Sequence[Settings], tries: int, accept_score: float, noise: float
    ) -> None:
        run, own = self.run, {"max_tries": tries, "retry": self._retry, "trace": True}
        plan = partial(plan_rollouts, run, stage, [each | own for each in schedules], first=first)
        self.rule.accept_score, self.rule.noise = accept_score, noise
        self._add_tries(stage, run.recipe.answer_rollouts, plan, self._by_reference)
        self.rule.noise = 0.0

    def _add_tries(self, stage: str, total: int, plan: Callable[[range], Part], by_reference: bool) -> None:
        self._tries.append(
            collect_rollouts(self.run, stage, total, plan, lambda _, decoded: self._labelled(decoded, by_reference))
        )

    def _plan_replays(self, numbers: range) -> Part:
        """Return jobs that replay references, as they are and with a mistake, as `/v1/judge` would."""
        run, config = self.run, self.run.engine.config
        items, jobs = run.sets.training(numbers.start, len(numbers)), list[tuple[Item, Job]]()
        room, special = run.engine.planner.defaults.gen_length - 1, {config.special.mask, *config.special.ends}
        texts = [config.tokenizer.encode_plain(reference_text(item)) for item in items]
        references = [[token for token in text if token not in special][:room] for text in texts]
        planter = MistakePlanter(references, run.seed("replays", numbers.start))

        def is_right(item: Item, ids: list[int]) -> bool:
            return run.sets.is_right(item, config.tokenizer.decode(ids))

        for item, reference in zip(items, references, strict=True):
            planted = planter.plant(reference, partial(is_right, item))
            request = RequestSettings(trace=True, seed=0, remask_method="count_set")
            own = run.engine.planner.judging_jobs(item.messages, [reference, *filter(None, [planted])], request)
            jobs += [(item, job) for job in own]
        return jobs

    def _labelled(self, decoded: Decoded, by_reference: bool) -> Labelled:
        run, config = self.run, self.run.engine.config
        parts, first_right = [], []
        for item, result in decoded:
            tries = [(item, own, run.sets.is_right(item, own.text)) for own, *_ in split_tries(result, config)]
            parts.append(label_tries(Trajectories.of(tries, config), by_reference, config.special.ends))
            first_right.append(tries[0][2])
        return Trajectories.join(parts, torch.device("cpu")), first_right

    def _fit_gate(self, tries: Trajectories) -> None:
        assert tries.is_first is not None
        assert tries.has_target is not None
        run, gate, answers = self.run, self.run.critic.gate, tries[tries.is_first & tries.has_target]
        moments = moments_on_course(answers, run.probe.special.ends)
        if gate is None or not len(moments):
            return
        moments = moments[self._shuffled("gate", len(moments))]

        def examples(numbers: range) -> CandidateExamples:
            rows, at = moments[torch.tensor(numbers) % len(moments)].T
            return candidate_examples(run.probe, answers[rows], at)

        plan, optimizer = self._plan("gate", run.recipe.gate_steps, len(moments)), Optimizer(gate, (), _WEIGHT_DECAY)
        fit(run, plan, optimizer, examples, lambda batch: candidate_loss(gate(batch.block), batch))

    def _fit_judge(self, stage: str, steps: int) -> None:
        run, tries = self.run, Trajectories.join(self._tries, self.run.device)
        order = self._shuffled(stage, len(tries))

        def examples(numbers: range) -> AnswerExamples:
            return answer_examples(run.probe, tries[order[torch.tensor(numbers) % len(order)]])

        plan, optimizer = self._plan(stage, steps, len(tries)), Optimizer(self.judge, (), _WEIGHT_DECAY)
        fit(run, plan, optimizer, examples, lambda batch: answer_loss(self.judge(batch.seen), batch))

    def _plan(self, stage: str, steps: int, examples: int) -> Plan:
        batch = self.run.recipe.answer_batch
        return Plan(stage, steps, batch, max(steps * batch // examples, 1), _LEARNING_RATE)

    def _shuffled(self, stage: str, count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(self.run.seed(stage))).to(self.run.device)
