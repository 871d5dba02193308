"""The device's part of a denoising step: a tempered sample, its entropy, and the next step's self-conditioning."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import Draws, StepOutput
from acdir_server.decoding.outputs import PendingOutputs
from acdir_server.decoding.rows import LogitRows
from acdir_server.engine.loading.models import Models
from acdir_server.engine.model_runner.upload import upload
from acdir_server.networks.models.base import CanvasModel

_LOWEST_TEMPERATURE = 1e-6


class CanvasDraws:
    """`unmask` calls this with each chunk of a pass's logits. No shape depends on the values, and nothing waits."""

    def __init__(self, rows: LogitRows, models: Models) -> None:
        self._models, self._count = models, len(rows.owner)
        temperature, key, pinned = np.ones(self._count), np.zeros(self._count, np.int32), np.zeros(self._count, bool)
        self._rows_by_owner: dict[int, slice] = {}
        for owner, request in enumerate(rows.requests):
            if request.tempering:
                own = self._rows_by_owner[owner] = slice(rows.stops[owner] - len(request.asked), rows.stops[owner])
                temperature[own], key[own], pinned[own] = request.tempering
        temperature = temperature.clip(_LOWEST_TEMPERATURE)
        self._given = upload(models.device, temperature=temperature, key=key, pinned=pinned, token=rows.token)
        self._drawn: list[Tensor] = []
        self._expected: list[Tensor] = []
        self._last_chunk: list[tuple[slice, Tensor]] = []

    def __call__(self, part: slice, logits: Tensor) -> None:
        temperature, key = self._given["temperature"][part], self._given["key"][part]
        self._drawn.append(self._models.kernels.draw_tempered(logits, temperature, key))
        if part.stop < self._count:
            self._add_conditioning(part, logits)
        else:
            self._last_chunk.append((part, logits))

    def send_to_host(self) -> Tensor:
        return torch.cat(self._drawn).to("cpu", non_blocking=True)

    def finish_conditioning(self) -> None:
        """The host reads none of this, so it can take its step meanwhile."""
        self._add_conditioning(*self._last_chunk.pop())

    def of_owner(self, owner: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a request's sampled tokens, their entropies and its conditioning, on the device."""
        own = self._rows_by_owner[owner]
        drawn, expected = (each[0] if len(each) == 1 else torch.cat(each) for each in (self._drawn, self._expected))
        return drawn[own, 0], drawn[own, 2], expected[own]

    def deliver(self, drawn: Tensor, outputs: list[StepOutput]) -> None:
        (tokens, logprobs, entropy, *_), expected = drawn.numpy().T, torch.cat(self._expected)
        for owner, own in self._rows_by_owner.items():  # A view would keep the whole pass's rows for a paused request.
            outputs[owner].draws = Draws(tokens[own].astype(int), logprobs[own], entropy[own], expected[own].clone())

    def _add_conditioning(self, part: slice, logits: Tensor) -> None:
        models, (temperature, _, pinned, token) = self._models, (each[part] for each in self._given.values())
        probabilities = models.kernels.tempered_softmax(logits, temperature, self._drawn[-1], models.dtype)
        expected = cast(CanvasModel, models.actor).expected_embedding(probabilities)
        self._expected.append(torch.where(pinned[:, None], models.actor.embed(token), expected))


class PendingDraws(PendingOutputs):
    def __init__(self, draws: CanvasDraws, *others: Any) -> None:
        # Start this copy first, so that the wait for the other results covers the draws too.
        self._draws, self._drawn = draws, draws.send_to_host()
        super().__init__(*others)
        draws.finish_conditioning()

    def wait(self) -> list[StepOutput]:
        outputs = super().wait()
        self._draws.deliver(self._drawn, outputs)
        return outputs
