"""A request's canvas as a sampler sees it. Every change is checked, so that streamed text is never taken back."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from acdir_server.decoding.algorithms.base import Commit, DecodingContext
from acdir_server.decoding.canvas import Canvas
from acdir_server.decoding.sampler.queries import Predictions, indices
from acdir_server.decoding.schedule import schedule_of
from acdir_server.jobs import Job
from acdir_server.metrics.remask import RemaskCounters

_PASSES_PER_TOKEN = 16


class Snapshot(NamedTuple):
    canvas: Canvas
    state: dict[str, Any]


class SamplerCanvas:
    def __init__(self, canvas: Canvas, job: Job, context: DecodingContext, counters: RemaskCounters) -> None:
        settings, prompt = job.settings, job.prompt
        self.settings, self.prompt = settings, prompt.ids
        self.options: Any = deepcopy(context.sampler and context.sampler.options)
        self.mask_id, self.end_ids = context.special.mask, context.special.ends
        self.state: dict[str, Any] = {}  # The sampler's own. Snapshots hold a deep copy.
        self.random = np.random.default_rng((settings.seed or 0) % 2**64)
        self.step = 0  # The passes so far.
        self.max_passes = _PASSES_PER_TOKEN * max(len(canvas), settings.steps)  # The request fails beyond these.
        room = context.sequence_tokens - len(prompt.ids) - len(prompt.suffix_ids)
        self._max_length, self._settled = max(min(room, context.max_gen_length), len(canvas)), 0
        self._canvas, self._counters, self._vocab_size = canvas, counters, context.card.vocab_size
        self._schedule = schedule_of(settings, context.card, len(prompt.ids))

    def __len__(self) -> int:
        return len(self._canvas)

    @property
    def max_length(self) -> int:
        return self._max_length

    @property
    def settled(self) -> int:
        return self._settled

    @property
    def tokens(self) -> np.ndarray:
        """A copy of the token ids, with `mask_id` at the masks."""
        return self._canvas.tokens.astype(np.int64)

    @property
    def blocks(self) -> list[range]:
        """The canvas at its present length, cut by `block_length`."""
        size = self._schedule.block_length
        return [range(start, min(start + size, len(self))) for start in range(0, len(self), size)]

    def shares(self, block: range) -> list[int]:
        """Return how many tokens each step commits in one of `blocks`, under the request's schedule."""
        schedule, shares, left = replace(self._schedule, gen_length=len(self)), list[int](), len(block)
        while left:
            shares.append(min(max(schedule.share(block.start // schedule.block_length, len(shares)), 1), left))
            left -= shares[-1]
        return shares

    def masks(self, among: ArrayLike | None = None) -> np.ndarray:
        """Return the masked positions, of the whole canvas by default."""
        positions = np.arange(len(self)) if among is None else indices(among, len(self), "positions")
        return positions[~self._canvas.decided[positions]]

    def commit(self, predictions: Predictions) -> None:
        """Write each entry's token at its position, over a mask or another token."""
        self._write(predictions.commits.tolist())

    def write(self, positions: ArrayLike, tokens: ArrayLike) -> None:
        """Write tokens of the sampler's own choice. They are reported with probability 1."""
        places, ids = indices(positions, len(self), "positions"), indices(tokens, self._vocab_size, "tokens")
        if self.mask_id in ids:
            raise ValueError("write() got the mask token; use remask()")
        self._write(list(map(Commit.given, places.tolist(), np.broadcast_to(ids, places.shape).tolist())))

    def remask(self, positions: ArrayLike) -> None:
        """Mask these positions again. Masks among them stay as they are."""
        places = np.unique(self._unsettled(positions))
        places = places[self._canvas.decided[places]].tolist()
        self._counters.decision(places, [], int(self._canvas.decided[self._settled :].sum()), 0.0)
        for position in places:
            self._canvas.remask(position)

    def grow(self, count: int, at: int | None = None) -> None:
        """Insert masks before position `at`, or at the end."""
        (position,) = self._unsettled(len(self) if at is None else at, len(self) + 1).tolist()
        if not 0 <= count <= self._max_length - len(self):
            raise ValueError(f"a canvas of {len(self)} cannot grow by {count}, as max_length is {self._max_length}")
        self._canvas.insert(position, count)
        self.max_passes = max(self.max_passes, _PASSES_PER_TOKEN * len(self))

    def settle(self, stop: int | None = None) -> None:
        """Make the tokens before `stop` final, up to the first mask. They are streamed, and can end the reply."""
        first_mask = int(np.append(self._canvas.decided, False).argmin())
        self._settled = max(self._settled, first_mask if stop is None else min(int(stop), first_mask))

    def snapshot(self) -> Snapshot:
        return Snapshot(self._canvas.snapshot(), deepcopy(self.state))

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot's tokens, length and `state`. `step` and `random` go on."""
        canvas, settled = self._canvas, slice(self._settled)
        if not np.array_equal(snapshot.canvas.tokens[settled], canvas.tokens[settled]):
            raise ValueError(f"the snapshot would change some of the first {self._settled} tokens, which are settled")
        awaiting = canvas.remasked
        canvas.restore(snapshot.canvas)
        canvas.remasked = {position: token for position, token in awaiting.items() if position in canvas.remasked}
        self.state = deepcopy(snapshot.state)

    def _write(self, commits: list[Commit]) -> None:
        self._unsettled([commit.position for commit in commits])
        for commit in commits:
            self._canvas.write(commit, max(self.step - 1, 0))
            if (previous := self._canvas.remasked.pop(commit.position, None)) is not None:
                self._counters.refill(False, previous != commit.token)

    def _unsettled(self, positions: ArrayLike, size: int | None = None) -> np.ndarray:
        places = indices(positions, size or len(self), "positions")
        if places.size and places.min() < self._settled:
            raise ValueError(f"position {places.min()} is settled, and can no longer change")
        return places
