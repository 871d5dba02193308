"""One pass on the device: run the model, finish the rows that get logits, then sample and check."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, NotRequired, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.algorithms.base import DecodingAlgorithm, Method
from acdir_server.decoding.check_groups import group_checks
from acdir_server.decoding.checks import CheckGroup
from acdir_server.decoding.drafts import Draft
from acdir_server.decoding.outputs import PendingOutputs
from acdir_server.decoding.rows import Array, LogitRows
from acdir_server.decoding.sampling_plan import RowInputs, SamplingPlan, row_settings
from acdir_server.decoding.unmask import TOP, unmask
from acdir_server.decoding.window import WindowInputs
from acdir_server.engine.loading.budget import graph_sizes
from acdir_server.engine.loading.memory import Capacity
from acdir_server.engine.loading.models import Models
from acdir_server.engine.model_runner.batch_builder import BatchBuilder
from acdir_server.engine.model_runner.canvas_draws import CanvasDraws, PendingDraws
from acdir_server.engine.model_runner.cuda_graphs import GraphCache
from acdir_server.engine.model_runner.forward_graphs import ForwardGraphs
from acdir_server.engine.model_runner.lookahead import (
    Guess,
    Prediction,
    adapter_slots,
    members_of,
    start_next_pass,
    start_next_step,
)
from acdir_server.engine.model_runner.next_ids import Decisions
from acdir_server.engine.model_runner.token_masks import TokenMasks
from acdir_server.engine.model_runner.upload import upload
from acdir_server.engine.request import Request
from acdir_server.networks.card import PAGE_SIZE
from acdir_server.networks.forward_batch import AttentionLayout, Span, tile_table
from acdir_server.networks.kernels.sampling import DISTRIBUTION_SIZE
from acdir_server.networks.models.base import CanvasModel, ModelOutput
from acdir_server.text.special_ids import SpecialIds

# The sizes that get a graph after `forward`. A larger pass takes so long that it hides the launches of the rest.
_UNMASKED_ROWS = (32, 64, 128, 256)
_MORE_UNMASKED_ROWS = (384, 512, 768, 1024)  # A block-causal pass has few tokens besides, and so is too short.
_CHECKED_ROWS = 768
CHECK_WIDTHS = (32, 64, 96)
_MAX_DRAFTS = 160  # In one pass.
_CHECKED_SEQUENCES = (1, 2, 4, 8, 16, 24)


class Locations(TypedDict, Generic[Array]):
    """The result of `BatchBuilder.locate`, with the spans as a table of tiles."""

    picked: Array
    tiles: Array
    key_limits: NotRequired[Array]


class ModelRunner:
    def __init__(
        self, models: Models, capacity: Capacity, special: SpecialIds, policies: Sequence[Method] = ()
    ) -> None:
        """`policies` are the unmask policies with their default options. The capturable ones get a graph."""
        self.models = models
        self._special = special
        self._batch_tokens = capacity.batch_tokens
        self._unmasked_rows = _UNMASKED_ROWS + _MORE_UNMASKED_ROWS * models.actor.card.block_causal
        self.looks_ahead = models.uses_graphs
        self.replayed = False  # Whether the last pass ran `forward` from a graph.
        self._lookahead: Prediction | Guess | None = None
        self._max_eager_rows = 0  # Of logits outside a graph, since memory was last given back.
        models.actor.allocate_cache(capacity.scratch_slots, capacity.cache_slots)
        if models.actor.card.canvas_length:
            cast(CanvasModel, models.actor).allocate_window_cache(capacity.scratch_slots, capacity.window_slots)
        # An uncached segment has no more pages than tokens. Each copy of a cached one may span the context.
        max_pages = capacity.scratch_slots + 2 * (capacity.batch_size + _MAX_DRAFTS) * (
            capacity.context // PAGE_SIZE + 1
        )
        self.forward_graphs = ForwardGraphs(
            models.actor, models.device, models.dtype, capacity.scratch_slots, max_pages
        )
        self.graphs = GraphCache(models.device)
        self._token_masks = TokenMasks(models.device, models.actor.card.vocab_size, capacity.batch_size + _MAX_DRAFTS)
        # A canvas's logits take so long that they hide their launches, and graphs would hold gigabytes of them.
        self._captured_plans = [] if models.actor.card.canvas_length else _plans_to_capture(models, policies)
        if models.uses_graphs:
            self.forward_graphs.capture(graph_sizes(capacity.batch_tokens))
        if models.fuses_checks:
            card = models.actor.card
            # Captured checks read these, wherever the pass's own tensors lie.
            self._choices = torch.zeros(_CHECKED_ROWS, TOP + DISTRIBUTION_SIZE, device=models.device)
            self._hidden = self._choices.new_zeros(
                _CHECKED_ROWS, models.hidden_layers.max_per_rule, card.width, dtype=models.dtype
            )

    def already_started(self, requests: Sequence[Request]) -> list[Request]:
        """Return the requests whose next pass the device has begun. That pass is lost unless they alone run next."""
        return list(filter(self._lookahead.holds, requests)) if self._lookahead else []

    def drop_guessed_drafts(self) -> None:
        """Forget a guessed pass that has drafts, since the rest of it would write to their pages."""
        if isinstance(self._lookahead, Guess) and self._lookahead.has_drafts:
            self._lookahead = None

    def launch(
        self, requests: Sequence[Request], look_ahead: bool = False, drafts: Sequence[Draft] = ()
    ) -> PendingOutputs:
        """Queue a pass. On a GPU, the host prepares sampling and checks while the device runs `forward`.

        `look_ahead` says that the same requests will probably make up the next pass too. The outputs of the `drafts`
        that have an `algorithm` follow the requests' own.
        """
        models, ahead, self._lookahead = self.models, self._lookahead, None
        if ahead and (builder := ahead.builder_of(requests, drafts)):
            states = ahead.states
            self.forward_graphs.resume()
        else:
            windows = [request.window_pages for request in requests]
            builder = BatchBuilder.of(members_of(requests, drafts), adapter_slots(requests, drafts), windows)
            states = self.forward_graphs.forward(builder)
        sequences = [request.algorithm for request in requests]
        if drafts:
            kept = {index: draft.algorithm for index, draft in enumerate(drafts, len(requests)) if draft.algorithm}
            builder, sequences = builder.only([*range(len(requests)), *kept]), [*sequences, *kept.values()]
            drafts = drafts[: len(kept)]  # No draft follows one without an algorithm.
        self.replayed = self.forward_graphs.replayed
        rows = LogitRows(sequences)
        groups = group_checks(rows, models.rules, CHECK_WIDTHS if models.fuses_checks else (), models.actor.embed)
        plan = SamplingPlan.of(rows, models.policies)
        if any(group.rule.needs_distribution for group in groups):
            plan = replace(plan, distribution=True)
        draws = CanvasDraws(rows, models) if any(request.tempering for request in rows.requests) else None
        with_hidden = any(group.rule.needs_hidden for group in groups)
        choices, hidden = self._unmask(states, builder, rows, plan, with_hidden, draws)
        decisions = Decisions(choices, groups, [self._check(group, choices, hidden) for group in groups])
        pending = PendingDraws(draws, rows, *decisions) if draws else PendingOutputs(rows, *decisions)
        if look_ahead and self.looks_ahead and draws:
            self._lookahead = start_next_step(self.forward_graphs, requests, draws)
        elif look_ahead and self.looks_ahead:
            self._lookahead = start_next_pass(
                self.forward_graphs, requests, drafts, rows, decisions, self._batch_tokens
            )
        return pending

    def read(self, sequences: Sequence[DecodingAlgorithm], with_hidden: bool) -> ModelOutput:
        """Run a pass without a cache that stops before the logits, for training. The result stays on the device."""
        self._lookahead = None
        models, builder = self.models, BatchBuilder.of([(sequence.segments, []) for sequence in sequences], ())
        states = self.forward_graphs.forward(builder)
        picked, spans, key_limits = self._locate(builder, LogitRows(sequences))
        given = upload(models.device, **cast(Mapping[str, np.ndarray], _locations(picked, spans, key_limits)))
        features, hidden = self._read(states, cast(Locations[Tensor], given), spans, with_hidden)
        if models.device.type == "cuda":  # The next pass overwrites this one's inputs.
            torch.cuda.current_stream(models.device).synchronize()
        return ModelOutput(features, None if hidden is None else models.hidden_layers.select(hidden))

    def recover(self) -> None:
        """Clean up after a failed pass. This raises if the device is beyond use."""
        self._lookahead = None
        self.models.synchronize()
        self.release_idle_memory()

    def release_idle_memory(self) -> None:
        self._max_eager_rows = 0
        if self.models.device.type == "cuda":
            torch.cuda.empty_cache()

    def _locate(self, builder: BatchBuilder, rows: LogitRows) -> tuple[np.ndarray, list[Span], np.ndarray | None]:
        card = self.models.actor.card
        return builder.locate(rows, card.logit_shift, card.block_causal)

    def _unmask(
        self,
        states: Sequence[Tensor],
        builder: BatchBuilder,
        rows: LogitRows,
        plan: SamplingPlan,
        with_hidden: bool,
        draws: CanvasDraws | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return what `unmask` does, and the hidden states of the same rows."""
        models, count = self.models, len(rows.owner)
        picked, read_spans, key_limits = self._locate(builder, rows)
        guided = len(picked) > count
        fits_graph = self.forward_graphs.replayed and not guided and count <= self._unmasked_rows[-1]
        captured = next((each for each in self._captured_plans if each.covers(plan)), None) if fits_graph else None
        plan = captured or plan

        def work(uploaded: Mapping[str, Tensor], spans: list[Span]) -> tuple[Tensor, Tensor | None]:
            features, hidden = self._read(states, cast(Locations[Tensor], uploaded), spans, with_hidden)
            given = cast(RowInputs[Tensor], {**uploaded, "allowed": self._token_masks.table})
            features = _guide(features, rows) if guided else features
            return unmask(features, given, plan, models.actor, models.kernels, self._special, draws), hidden

        inputs = {**_locations(picked, read_spans, key_limits), **row_settings(rows, plan)}
        if plan.restricted:
            inputs["token_mask"] = self._token_masks.send(rows)
        arrays, key = cast(Mapping[str, np.ndarray], inputs), (with_hidden, plan.distribution)
        replayed = self.graphs.run(key, self._unmasked_rows, partial(work, spans=[]), arrays) if captured else None
        if not replayed and count > self._max_eager_rows:
            self.release_idle_memory()  # Or torch keeps the room of every smaller size too, beyond the memory limit.
            self._max_eager_rows = count
        choices, hidden = replayed or work(upload(models.device, **arrays), read_spans)
        return choices[:count], None if hidden is None else hidden[:count]

    def _read(
        self, states: Sequence[Tensor], given: Locations[Tensor], spans: list[Span], with_hidden: bool
    ) -> ModelOutput:
        own_states = [state.index_select(0, given["picked"]) for state in states]
        layout = AttentionLayout(
            spans, given["tiles"].view(-1), self.forward_graphs.page_table, given.get("key_limits")
        )
        return self.models.actor.finish(own_states, layout, with_hidden)

    def _check(self, group: CheckGroup, choices: Tensor, hidden: Tensor | None) -> Tensor:
        """Run a group's checks. They use the same kernels with or without a graph, so the batch changes no verdict."""
        arrays, (sequences, width) = cast(Mapping[str, np.ndarray], group.arrays()), group.row.shape
        hidden = None if hidden is None else self.models.hidden_layers.select(hidden, group.method.name)
        if not (self.models.fuses_checks and group.capturable and width in CHECK_WIDTHS):
            return group.judge(choices, hidden, cast(WindowInputs[Tensor], upload(choices.device, **arrays)))
        if len(choices) <= _CHECKED_ROWS:
            self._choices[: len(choices), :TOP] = choices[:, :TOP]
            if group.rule.needs_distribution:
                self._choices[: len(choices), TOP:] = choices[:, -DISTRIBUTION_SIZE:]
            static_hidden = None
            if hidden is not None and group.rule.needs_hidden:
                static_hidden = self._hidden[:, : hidden.shape[1]]
                static_hidden[: len(hidden)] = hidden
            sizes = [size for size in _CHECKED_SEQUENCES if size * width <= _CHECKED_ROWS]
            work = partial(_fused_check, group, self._choices, static_hidden)
            answers = self.graphs.run((group.kind, group.method, width), sizes, work, arrays, shares_memory=True)
            if answers is not None:
                return answers[:sequences].clone()
        return _fused_check(group, choices, hidden, upload(choices.device, **arrays))


def _fused_check(group: CheckGroup, choices: Tensor, hidden: Tensor | None, uploaded: Mapping[str, Tensor]) -> Tensor:
    from acdir_server.decoding.fused_remask import fused_answer  # It needs Triton.

    return group.judge(choices, hidden, cast(WindowInputs[Tensor], uploaded), fused_answer)


def _locations(picked: np.ndarray, spans: list[Span], key_limits: np.ndarray | None) -> Locations[np.ndarray]:
    locations = Locations[np.ndarray](picked=picked, tiles=np.array(tile_table(spans), np.int32).reshape(-1, 4))
    if key_limits is not None:
        locations["key_limits"] = key_limits
    return locations


def _plans_to_capture(models: Models, methods: Sequence[Method]) -> list[SamplingPlan]:
    """Return a lean plan for the policies that read only confidence, and one for all policies."""
    every = tuple((method, policy) for method in methods if (policy := models.policies[method.name]).capturable)
    lean = tuple((method, policy) for method, policy in every if method.name in ("confidence", "threshold", "critic"))
    base = SamplingPlan(sampled=True, truncated=True, shuffled=False, alternatives=0, edits=(), restricted=True)
    return [replace(base, policies=lean), replace(base, shuffled=True, distribution=True, min_p=True, policies=every)]


def _guide(features: Tensor, rows: LogitRows) -> Tensor:
    """Push the guided rows away from their twins without a prompt, which follow all other rows."""
    scale = rows.setting(lambda each: each.cfg_scale)
    guided = np.flatnonzero(scale)
    indices, scales = upload(features.device, indices=guided, scales=scale[guided, None]).values()
    with_prompt, without = features[indices].float(), features[len(scale) :].float()
    mixed = with_prompt + scales * (with_prompt - without)
    return features[: len(scale)].index_copy(0, indices, mixed.to(features.dtype))
