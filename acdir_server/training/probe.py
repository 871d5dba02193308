"""Single passes of the frozen actor over made-up canvases. They take the runner's path, as a likelihood's masks do."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import DecodingAlgorithm, DecodingContext, LogitsRequest, Method, StepOutput
from acdir_server.decoding.cache import Segment
from acdir_server.engine.engine import Engine
from acdir_server.jobs import Job
from acdir_server.networks.kernels.sampling import Draw
from acdir_server.settings import RequestSettings


class Opinion(NamedTuple):
    """The actor's view of the wanted positions, [canvases, canvas]. Elsewhere everything is 0."""

    choice: Tensor
    choice_probability: Tensor
    asked_probability: Tensor
    hidden: Tensor | None  # [wanted positions, states, actor width], in reading order


class Canvases(DecodingAlgorithm):
    """Whole sequences, and rows to read from them. Their prompts differ, so positions count from the first token."""

    def __init__(self, job: Job, context: DecodingContext, segments: list[Segment], asked: np.ndarray) -> None:
        super().__init__(job, context)
        self.segments, self._asked = segments, asked

    @property
    def finished(self) -> bool:
        return self.passes > 0

    def plan(self) -> None:
        self.segments = []

    def _logits_request(self) -> LogitsRequest:
        return LogitsRequest([], [], [], 0, asked=self._asked)

    def _update(self, output: StepOutput) -> None:
        """Training keeps the output on the device."""


class Probe:
    """It borrows the engine's runner, so the engine must be idle."""

    def __init__(self, engine: Engine) -> None:
        self.models, self.special = engine.models, engine.config.special
        self._runner, capacity = engine.engine_thread.core.runner, engine.engine_thread.core.capacity
        causal = engine.config.card.block_causal  # Then memory is set aside for chunks, not for the whole context.
        self.max_tokens = min(capacity.scratch_slots, 2 * capacity.batch_tokens) if causal else capacity.scratch_slots
        job = engine.planner.jobs(["?"], RequestSettings(seed=0, cfg_scale=0))[0]
        # What serving puts after the canvas, such as a masked LM's closing separator.
        self.suffix = torch.tensor([job.prompt.suffix_ids], dtype=torch.int32, device=self.models.device)
        self._job = replace(job, prompt=replace(job.prompt, ids=()))
        self._context = DecodingContext(engine.config.card, self.special, engine.config.tokenizer, Method("confidence"))
        self.block_length = job.settings.block_length
        self._block_length = self.block_length if causal else 0

    def blocks(self, prompt: Tensor, length: int, block_length: int) -> Tensor:
        """[canvases, length]: each position's block. A block-causal first block begins in the prompt."""
        lead = (prompt >= 0).sum(1, keepdim=True) % (self._block_length or 1)
        return (lead + torch.arange(length, device=prompt.device)) // block_length

    def __call__(
        self,
        prompt: Tensor,
        canvas: Tensor,
        wanted: Tensor,
        asked: Tensor,
        *,
        temperature: Tensor | None = None,
        with_hidden: bool = False,
    ) -> Opinion:
        """`asked` holds the tokens whose probabilities are of interest. Canvases with nothing wanted are skipped."""
        ids = torch.cat((prompt, canvas, self.suffix.expand(len(canvas), -1)), dim=1).cpu().numpy()
        picked = np.pad(wanted.cpu().numpy(), ((0, 0), (prompt.shape[1], self.suffix.shape[1])))
        table = canvas.new_zeros((*canvas.shape, 4), dtype=torch.float32)
        hidden = None
        if picked.any():
            with torch.inference_mode():
                readings = [self._runner.read([work], with_hidden) for work in self._passes(ids, picked)]
                heat = None if temperature is None else temperature[:, None].expand_as(canvas)[wanted]
                choices = self._choose(torch.cat([each.features for each in readings]), asked[wanted], heat)
            table[wanted] = choices
            hidden = torch.cat([each.hidden for each in readings if each.hidden is not None]) if with_hidden else None
        return Opinion(table[..., 0].int(), table[..., 1], table[..., 3], hidden)

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        return self.models.actor.embed(tokens).bfloat16()

    def _passes(self, ids: np.ndarray, picked: np.ndarray) -> Iterator[Canvases]:
        """Runs of canvases that fit in one pass. An id below 0 is padding."""
        ids, picked = ids[picked.any(axis=1)], picked[picked.any(axis=1)]
        present = ids >= 0
        positions, ends = present.cumsum(axis=1) - 1, present.sum(axis=1).cumsum()
        start = 0
        while start < len(ids):
            taken = ends[start - 1] if start else 0
            stop = max(int(np.searchsorted(ends, taken + self.max_tokens, side="right")), start + 1)
            sequences = [ids[index, present[index]] for index in range(start, stop)]
            segments = [Segment(0, len(each), len(each), each, block_length=self._block_length) for each in sequences]
            owners = picked[start:stop].nonzero()[0]
            rows = (owners, positions[start:stop][picked[start:stop]], np.zeros_like(owners))
            yield Canvases(self._job, self._context, segments, np.stack(rows, axis=1))
            start = stop

    def _choose(self, features: Tensor, asked: Tensor, temperature: Tensor | None) -> Tensor:
        actor, kernels = self.models.actor, self.models.kernels
        chunk = kernels.rows_at_once(actor.card.vocab_size)
        sampled, choices = temperature is not None, []
        temperature = torch.zeros_like(asked, dtype=torch.float32) if temperature is None else temperature
        for own, current, heat in zip(features.split(chunk), asked.split(chunk), temperature.split(chunk), strict=True):
            key = torch.randint_like(current, 2**31 - 1)
            floor, ends_last = torch.full_like(heat, -torch.inf), torch.zeros_like(current)
            draw = Draw(heat, key, floor, ends_last, current, self.special.mask, self.special.ends, sampled)
            choices.append(kernels.choose(actor.compute_logits(own), draw))
        return torch.cat(choices)
