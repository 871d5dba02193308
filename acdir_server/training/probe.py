"""Single passes of the frozen actor over made-up canvases, through the interface that serving uses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.engine.engine import Engine
from acdir_server.engine.running.upload import upload
from acdir_server.networks.actor import Layout, PackedBatch, Span, tile_table
from acdir_server.networks.kernels.sampling import Draw
from acdir_server.settings import RequestSettings


class Opinion(NamedTuple):
    """The actor's view of the wanted positions, [canvases, canvas]. Elsewhere everything is 0."""

    choice: Tensor
    choice_probability: Tensor
    asked_probability: Tensor
    hidden: Tensor | None  # [wanted positions, states, actor width], in reading order


class Probe:
    """It borrows the engine's actor and scratch slots, so the engine must be idle."""

    def __init__(self, engine: Engine) -> None:
        self.models, self.special = engine.models, engine.setup.special
        self.max_tokens = engine.worker.core.capacity.scratch_slots
        # What serving puts after the canvas, such as a masked LM's closing separator.
        suffix = engine.planner.jobs(["?"], RequestSettings(seed=0))[0].prompt.suffix_ids
        self.suffix = torch.tensor([suffix], dtype=torch.int32, device=self.models.device)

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
        ids = torch.cat((prompt, canvas, self.suffix.expand(len(canvas), -1)), dim=1)
        present = (ids >= 0) & wanted.any(1, keepdim=True)
        picked = functional.pad(wanted, (prompt.shape[1], self.suffix.shape[1]))
        lengths, counts = torch.stack((present.sum(1), picked.sum(1))).tolist()
        table = canvas.new_zeros((*canvas.shape, 4), dtype=torch.float32)
        hidden = None
        if any(counts):
            with torch.inference_mode():
                readings = [
                    self._read(ids[part], present[part], picked[part], lengths[part], counts[part], with_hidden)
                    for part in self._parts(lengths)
                ]
                heat = None if temperature is None else temperature[:, None].expand_as(canvas)[wanted]
                choices = self._choose(torch.cat([each[0] for each in readings]), asked[wanted], heat)
            table[wanted] = choices
            hidden = torch.cat([each[1] for each in readings if each[1] is not None]) if with_hidden else None
        return Opinion(table[..., 0].int(), table[..., 1], table[..., 3], hidden)

    def _parts(self, lengths: list[int]) -> list[slice]:
        """Runs of canvases that fit in one pass."""
        parts, start, tokens = [], 0, 0
        for index, length in enumerate(lengths):
            if tokens + length > self.max_tokens:
                parts.append(slice(start, index))
                start, tokens = index, 0
            tokens += length
        return [*parts, slice(start, len(lengths))]

    def _read(
        self, ids: Tensor, present: Tensor, picked: Tensor, lengths: list[int], counts: list[int], with_hidden: bool
    ) -> tuple[Tensor, Tensor | None]:
        spans, read_spans, tokens, rows = [], [], 0, 0
        for length, count in zip(lengths, counts, strict=True):
            if count:
                spans.append(Span(tokens, length, tokens, length))
                read_spans.append(Span(rows, count, tokens, length))
                tokens, rows = tokens + length, rows + count
        tiles = upload(
            ids.device, all=np.array(tile_table(spans), np.int32), read=np.array(tile_table(read_spans), np.int32)
        )
        places = present.flatten().nonzero()[:, 0]
        positions = (present.cumsum(1, dtype=torch.int32) - 1).flatten()[places]
        slots = torch.arange(tokens, dtype=torch.int32, device=ids.device)
        actor = self.models.actor
        states = actor.encode(PackedBatch(ids.flatten()[places], positions, slots, Layout(spans, tiles["all"])))
        read_rows = picked.flatten()[places].nonzero()[:, 0]
        return actor.read([state[read_rows] for state in states], Layout(read_spans, tiles["read"]), with_hidden)

    def _choose(self, features: Tensor, asked: Tensor, temperature: Tensor | None) -> Tensor:
        actor, kernels = self.models.actor, self.models.kernels
        chunk = kernels.rows_at_once(actor.card.vocab_size)
        sampled, choices = temperature is not None, []
        temperature = torch.zeros_like(asked, dtype=torch.float32) if temperature is None else temperature
        for own, current, heat in zip(features.split(chunk), asked.split(chunk), temperature.split(chunk), strict=True):
            key = torch.randint_like(current, 2**31 - 1)
            floor, ends_last = torch.full_like(heat, -torch.inf), torch.zeros_like(current)
            draw = Draw(heat, key, floor, ends_last, current, self.special.mask, self.special.ends, sampled)
            choices.append(kernels.choose(actor.logits(own), draw))
        return torch.cat(choices)
