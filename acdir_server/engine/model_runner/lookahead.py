"""Look-ahead: start the next pass before the host has read this pass's result, so the device does not wait for Python.

The device writes the commits into the next pass's ids. Where the result can change nothing else, as under a fixed
schedule with a KV cache, that pass is *predicted*, and runs whole. Under a threshold or a check it is *guessed*: only
its first layers run, in time that would be idle, and the rest follows if the host then plans the same pass. A pass that
is dropped has written only keys that the request's next pass writes again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.cache import Segment
from acdir_server.decoding.drafts import Draft
from acdir_server.decoding.rows import LogitRows
from acdir_server.engine.model_runner.batch_builder import BatchBuilder, Member
from acdir_server.engine.model_runner.canvas_draws import CanvasDraws
from acdir_server.engine.model_runner.forward_graphs import ForwardGraphs
from acdir_server.engine.model_runner.next_ids import Decisions, write_commits, write_drafts, write_draws
from acdir_server.engine.request import Request

_shape = attrgetter(*(name for name in Segment._fields if name not in ("tokens", "conditioning")))


@dataclass(frozen=True)
class Prediction:
    builder: BatchBuilder
    states: Sequence[Tensor]
    members: dict[Request, tuple[int, int]]  # Each request's place in the batch, and its `allocations`.

    def holds(self, request: Request) -> bool:
        """Return whether the request's next pass is the one that was started."""
        place, allocations = self.members.get(request, (0, None))
        if allocations != request.allocations:
            return False
        return _shape(self.builder.segments[place]) == _shape(request.algorithm.segments[0])

    def builder_of(self, requests: Sequence[Request], drafts: Sequence[Draft]) -> BatchBuilder | None:
        """Return the started batch with these members first, or None if it does not serve them."""
        if drafts or not all(map(self.holds, requests)):
            return None
        return self.builder.only([self.members[request][0] for request in requests])


class Guess:
    def __init__(
        self, requests: Sequence[Request], builder: BatchBuilder, graphs: ForwardGraphs, write: Callable[[Tensor], None]
    ) -> None:
        """Begin the pass. `write` edits its ids on the device."""
        self._builder, self._places = builder, {request: place for place, request in enumerate(requests)}
        self.has_drafts = len(builder.segments) > len(requests)
        self._window_pages = {request: dict(request.window_pages) for request in requests}
        self.states = graphs.begin(builder, partial(self._write_and_remember, write))

    def _write_and_remember(self, write: Callable[[Tensor], None], ids: Tensor) -> None:
        write(ids)
        self._ids = ids.to("cpu", non_blocking=True, copy=True)
        self._copied = torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None

    def holds(self, request: Request) -> bool:
        """Return False: a guess costs too little to make other requests wait."""
        return False

    def builder_of(self, requests: Sequence[Request], drafts: Sequence[Draft]) -> BatchBuilder | None:
        # If a request has left the batch, the remaining layers would write to pages that another may hold by now.
        if set(requests) != self._places.keys() or len(requests) + len(drafts) > len(self._builder.segments):
            return None
        if any(request.window_pages != pages for request, pages in self._window_pages.items()):
            return None
        if self._copied:
            self._copied.synchronize()
        places = [*map(self._places.__getitem__, requests), *range(len(requests), len(requests) + len(drafts))]
        return self._builder.only(places) if all(map(self._serves, places, members_of(requests, drafts))) else None

    def _serves(self, place: int, member: Member) -> bool:
        (segment, *others), tables = member
        guessed, span = self._builder.segments[place], self._builder.spans[place]
        # Under block-causal attention, an extra block at the end changes no earlier row.
        if guessed.block_length and not guessed.denoising and guessed.stop > segment.stop:
            guessed = guessed._replace(stop=segment.stop, seen=segment.stop)
        ids = self._ids.numpy()[span.first_row :][: segment.stop - segment.start]
        return (
            not others
            and _shape(guessed) == _shape(segment)
            and (segment.page_table is None or tables[0][: len(span.pages)] == span.pages)
            and np.array_equal(ids, segment.tokens[segment.start : segment.stop])
        )


def members_of(requests: Sequence[Request], drafts: Sequence[Draft]) -> list[Member]:
    own = [(request.algorithm.segments, request.page_tables) for request in requests]
    return own + [(draft.segments, draft.page_tables) for draft in drafts]


def adapter_slots(requests: Sequence[Request], drafts: Sequence[Draft]) -> list[int]:
    return [request.adapter_slot for request in requests] + [draft.adapter_slot for draft in drafts]


def start_next_step(graphs: ForwardGraphs, requests: Sequence[Request], draws: CanvasDraws) -> Guess | None:
    """As `start_next_pass`, for a canvas that is alone in its pass."""
    request, *others = requests
    if others or (segment := request.algorithm.guess_next_segment(0)) is None:
        return None
    tokens, entropy, conditioning = draws.of_owner(0)
    member = [segment._replace(conditioning=conditioning)], request.page_tables
    builder = BatchBuilder.of([member], [request.adapter_slot], [request.window_pages])
    bound = request.algorithm.settings.entropy_bound
    return Guess(requests, builder, graphs, lambda ids: write_draws(ids, tokens, entropy, bound))


def start_next_pass(
    graphs: ForwardGraphs,
    requests: Sequence[Request],
    drafts: Sequence[Draft],
    rows: LogitRows,
    decisions: Decisions,
    max_tokens: int,
) -> Prediction | Guess | None:
    """Start the next pass if it can be predicted or guessed. `drafts` are this pass's drafts that get logits."""
    members: list[Member] = []
    is_certain = not drafts
    for request, wanted in zip(requests, rows.requests, strict=False):
        if (segment := request.algorithm.predict_next_segment(wanted.share)) is None:
            segment, is_certain = request.algorithm.guess_next_segment(wanted.share), False
        if segment is None or not (is_certain or graphs.can_guess(len(requests) * (segment.stop - segment.start))):
            return None
        members.append(([segment], request.page_tables))
    if drafts and (len(requests) > 1 or _shape(members[0][0][0]) != _shape(drafts[0].segments[0])):
        return None
    builder = BatchBuilder.of(members + members_of((), drafts), adapter_slots(requests, drafts))
    if builder.tokens > max_tokens or not (is_certain or graphs.can_guess(builder.tokens)):
        return None
    places = builder.rows_of(rows)
    if is_certain:
        states = graphs.forward(builder, lambda ids: write_commits(ids, places, rows, decisions))
        return Prediction(builder, states, {each: (place, each.allocations) for place, each in enumerate(requests)})
    if not drafts:
        return Guess(requests, builder, graphs, lambda ids: write_commits(ids, places, rows, decisions))
    copies, share = 1 + len(drafts), len(drafts[0].commits)
    return Guess(
        requests, builder, graphs, lambda ids: write_drafts(ids.view(copies, -1), places, rows, decisions, share)
    )
