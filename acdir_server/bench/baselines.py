"""What the server is compared with, measured in this process before any server starts."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from acdir_server.bench.load import Run, Timing
from acdir_server.bench.passes import job_of
from acdir_server.bench.plain_loop import sample, score
from acdir_server.bench.workloads import Call, demo_problems
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.models import load_models
from acdir_server.errors import UsageError
from acdir_server.jobs import Job
from acdir_server.networks.forward_batch import single_sequence
from acdir_server.networks.models.transformer import Transformer
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import ScoringSettings


class Baselines:
    """It holds a copy of the model: drop it before a server needs the memory."""

    def __init__(self, options: EngineOptions, quantization: str = "none") -> None:
        plain: dict[str, Any] = {"actor_forward_backend": "hf", "offload": [], "devices": ()}
        plain |= {"quantization": quantization, "device": options.first_device}
        self._config = EngineConfig(options.model_copy(update=plain))
        self._planner = Planner(self._config)
        self._models = load_models(self._config)
        if not isinstance(self._models.actor, Transformer):
            raise UsageError("A masked LM has no plain loop. Compare settings with --ab.")
        self._actor = self._models.actor

    def plain_loop(self, calls: list[Call]) -> Run:
        if calls[0].options:
            return self._score_plainly(calls)
        jobs = [job_of(call, self._planner) for call in calls]
        self.sample(jobs[0], last_step=2)
        timings = []
        for job in jobs:
            began = time.perf_counter()
            canvas = self.sample(job)[: job.settings.gen_length]
            seconds = time.perf_counter() - began
            ends = () if job.settings.ignore_eos else self._config.special.ends
            length = next((index for index, token in enumerate(canvas) if token in ends), len(canvas))
            timings.append(Timing(seconds, seconds, len(job.prompt.ids), length))
        return Run(sum(timing.latency_s for timing in timings), timings)

    def score(self, call: Call) -> list[float]:
        prompt, mask = self._planner.scoring_jobs(call.items, ScoringSettings())[0].prompt, self._config.special.mask
        return [score(self._actor, list(prompt.ids), option, mask, prompt.suffix_ids) for option in call.options]

    def _score_plainly(self, calls: list[Call]) -> Run:
        """Every length is run once beforehand, since attention and the products choose their kernels by it."""
        for call in {len(call.prompt): call for call in calls}.values():
            self.score(replace(call, options=call.options[:1]))
        timings = []
        for call in calls:
            began = time.perf_counter()
            scored, seconds = len(self.score(call)), time.perf_counter() - began
            timings.append(Timing(seconds, seconds, len(call.prompt), scored))
        return Run(sum(timing.latency_s for timing in timings), timings)

    def sample(self, job: Job, last_step: int | None = None) -> list[int]:
        return sample(self._actor, job, self._config.special.mask, last_step)

    @torch.no_grad()
    def probe_logits(self) -> Tensor:
        """Return the logits of the 64 masks after each of some questions."""
        actor, rows = self._actor, []
        actor.allocate_cache(self._config.context, 0)
        for call in demo_problems(8):
            ids = [*job_of(call, self._planner).prompt.ids, *[self._config.special.mask] * 64]
            block_length = self._planner.defaults.block_length if actor.card.block_causal else 0
            batch = single_sequence(torch.tensor(ids, device=self._models.device), block_length)
            features = actor.finish(actor.forward(batch), batch.layout, with_hidden=False).features
            rows.append(actor.compute_logits(features[-64:]).float().cpu())
        return torch.cat(rows)


def logit_error(exact: Tensor, rounded: Tensor) -> dict[str, float]:
    return {
        "relative_l2": ((rounded - exact).norm() / exact.norm()).item(),
        "same_argmax": (rounded.argmax(-1) == exact.argmax(-1)).float().mean().item(),
    }
