"""The device's part of a denoising step: a tempered sample, its entropy, and the next step's self-conditioning."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import Draws, StepOutput
from acdir_server.decoding.outputs import PendingOutputs
from acdir_server.decoding.rows import LogitRows
from acdir_server.engine.model_runner.upload import upload
from acdir_server.networks.kernels.sampling import gumbel_noise
from acdir_server.networks.models.base import CanvasModel

_LOWEST_TEMPERATURE = 1e-6


class CanvasDraws:
    """`unmask` calls this with each chunk of a pass's logits. No shape depends on the values, and nothing waits."""

    def __init__(self, rows: LogitRows, actor: CanvasModel, device: torch.device) -> None:
        self._actor, count = actor, len(rows.owner)
        temperature, key, pinned = np.ones(count), np.zeros(count, np.int32), np.zeros(count, bool)
        self._rows_by_owner: dict[int, slice] = {}
        for owner, request in enumerate(rows.requests):
            if request.tempering:
                own = self._rows_by_owner[owner] = slice(rows.stops[owner] - len(request.asked), rows.stops[owner])
                temperature[own], key[own], pinned[own] = request.tempering
        temperature = temperature.clip(_LOWEST_TEMPERATURE)
        self._given = upload(device, temperature=temperature, key=key, pinned=pinned, token=rows.token)
        self._figures: list[Tensor] = []
        self._expected: list[Tensor] = []

    def __call__(self, part: slice, logits: Tensor) -> None:
        temperature, key, pinned, token = (each[part] for each in self._given.values())
        tempered = logits / temperature[:, None]
        drawn = gumbel_noise(key, logits.shape[1]).add_(tempered).argmax(-1, keepdim=True)
        logprob = logits.gather(1, drawn)[:, 0] - logits.logsumexp(-1)
        probabilities = tempered.softmax(-1)
        self._figures.append(torch.stack((drawn[:, 0].float(), logprob, torch.special.entr(probabilities).sum(-1))))
        expected = self._actor.expected_embedding(probabilities)
        self._expected.append(torch.where(pinned[:, None], self._actor.embed(token), expected))

    def deliver(self, outputs: list[StepOutput]) -> None:
        tokens, logprobs, entropy = torch.cat(self._figures, dim=1).cpu().numpy()
        expected = torch.cat(self._expected)
        for owner, own in self._rows_by_owner.items():  # A view would keep the whole pass's rows for a paused request.
            outputs[owner].draws = Draws(tokens[own].astype(int), logprobs[own], entropy[own], expected[own].clone())


class PendingDraws(PendingOutputs):
    def __init__(self, draws: CanvasDraws, *others: Any) -> None:
        super().__init__(*others)
        self._draws = draws

    def wait(self) -> list[StepOutput]:
        outputs = super().wait()
        self._draws.deliver(outputs)
        return outputs
