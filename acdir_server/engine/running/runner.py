"""One pass on the device: encode all tokens, read the rows being decided, unmask and check."""

from collections.abc import Sequence as Many
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from acdir_server.decoding.checks import CheckGroup, group_checks
from acdir_server.decoding.decision import Decision
from acdir_server.decoding.rows import Rows
from acdir_server.decoding.sequence import Sequence
from acdir_server.decoding.unmask import TOP, Needs, row_settings, unmask
from acdir_server.decoding.upload import upload
from acdir_server.engine.loading.memory import Capacity
from acdir_server.engine.loading.models import Models
from acdir_server.engine.running.cuda_graphs import Replays
from acdir_server.engine.running.encoder import Encoder, graph_sizes
from acdir_server.engine.running.packing import Packing
from acdir_server.networks.actor import Layout, Span, tile_table
from acdir_server.setup import SpecialIds

# What gets a graph after `encode`. A larger pass takes so long that launching the rest one by one hides behind it.
_UNMASKED_ROWS = (32, 64, 128, 256)
_CHECKED_ROWS = 768
CHECK_WIDTHS = (32, 64, 96)
_CHECKED_SEQUENCES = (1, 2, 4, 8, 16, 24)


class Runner:
    def __init__(self, models: Models, capacity: Capacity, special: SpecialIds) -> None:
        self.models = models
        self._scratch_slots = capacity.scratch_slots
        self._special = special
        models.actor.reserve(capacity.scratch_slots, capacity.cache_slots)
        self.encoder = Encoder(models.actor, models.device, capacity.scratch_slots)
        self.replays = Replays(models.device)
        if models.uses_graphs:
            self.encoder.capture(graph_sizes(capacity.batch_tokens))
            card = models.actor.card
            # Captured checks read these, wherever the pass's own tensors lie.
            self._choices = torch.zeros(_CHECKED_ROWS, TOP, device=models.device)
            self._hidden = self._choices.new_zeros(
                _CHECKED_ROWS, len(card.hidden_layers), card.width, dtype=models.dtype
            )

    def launch(self, sequences: list[Sequence], cache_starts: list[int]) -> Decision:
        """Queue a pass. On a GPU, all that follows `encode` is prepared while the device works on that."""
        models = self.models
        packing = Packing.of(sequences, [self._scratch_slots + start for start in cache_starts])
        states = self.encoder.encode(packing)
        rows = Rows(sequences)
        groups = group_checks(rows, models.rules, CHECK_WIDTHS if models.uses_graphs else ())
        choices, hidden = self._unmask(states, packing.spans, rows, any(group.rule.needs_hidden for group in groups))
        return Decision(rows, choices, groups, [self._check(group, choices, hidden) for group in groups])

    def recover(self) -> None:
        """Clean up after a failed pass. This raises if the device is beyond use."""
        if self.models.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _unmask(
        self, states: Many[Tensor], spans: list[Span], rows: Rows, with_hidden: bool
    ) -> tuple[Tensor, Tensor | None]:
        """What `unmask` returns, and the hidden states of the same rows."""
        models, needs, count = self.models, Needs.of(rows), len(rows.owner)
        picked, read_spans = _rows_to_read(spans, rows)
        guided = len(picked) > count
        usual = self.encoder.replayed and not (guided or needs.shuffled or needs.alternatives or needs.edits)
        if usual:
            needs = replace(needs, sampled=True, truncated=True)  # The kernels skip both for a row that has no use.

        def work(given: dict[str, Tensor], spans: list[Span]) -> tuple[Tensor, Tensor | None]:
            own_states = [state.index_select(0, given["picked"]) for state in states]
            features, hidden = models.actor.read(own_states, Layout(spans, given["tiles"].view(-1)), with_hidden)
            features = _guide(features, rows) if guided else features
            return unmask(features, given, needs, models.actor, models.kernels, self._special), hidden

        tiles = np.array(tile_table(read_spans), np.int32).reshape(-1, 4)
        arrays = {"picked": picked, "tiles": tiles, **row_settings(rows, needs)}
        replayed = self.replays.run(with_hidden, _UNMASKED_ROWS, partial(work, spans=[]), arrays) if usual else None
        choices, hidden = replayed or work(upload(models.device, **arrays), read_spans)
        return choices[:count], None if hidden is None else hidden[:count]

    def _check(self, group: CheckGroup, choices: Tensor, hidden: Tensor | None) -> Tensor:
        arrays, (sequences, width) = group.arrays(), group.row.shape
        if (
            self.models.uses_graphs
            and group.rule.capturable
            and width in CHECK_WIDTHS
            and len(choices) <= _CHECKED_ROWS
        ):
            self._choices[: len(choices)] = choices[:, :TOP]
            if hidden is not None and group.rule.needs_hidden:
                self._hidden[: len(hidden)] = hidden
            sizes = [size for size in _CHECKED_SEQUENCES if size * width <= _CHECKED_ROWS]
            work = partial(self._captured_check, group)
            if (answers := self.replays.run((group.method, width), sizes, work, arrays)) is not None:
                return answers[:sequences]
        return group.judge(choices, hidden, upload(choices.device, **arrays))

    def _captured_check(self, group: CheckGroup, given: dict[str, Tensor]) -> Tensor:
        from acdir_server.decoding.fused_remask import fused_answer  # It needs Triton.

        precision = torch.get_float32_matmul_precision()
        if self.models.dtype != torch.float32:  # TF32 rounds no more than the hidden states have been rounded already.
            torch.set_float32_matmul_precision("high")
        try:
            return group.judge(self._choices, self._hidden, given, fused_answer)
        finally:
            torch.set_float32_matmul_precision(precision)


def _rows_to_read(spans: list[Span], rows: Rows) -> tuple[np.ndarray, list[Span]]:
    """Where the rows lie among the packed tokens, and their own spans. Guided rows come again, without a prompt."""
    guided = [index for index, sequence in enumerate(rows.sequences) if sequence.copies > 1]
    picked, read_spans, count = [], [], 0
    for index, span in zip([*range(len(rows.sequences)), *guided], spans, strict=True):
        sequence, positions = rows.sequences[index], rows.positions_by_turn[index]
        picked.append(positions + (span.first_row + sequence.offset - sequence.feed.start))
        read_spans.append(span._replace(first_row=count, rows=len(positions)))
        count += len(positions)
    return np.concatenate(picked), read_spans


def _guide(features: Tensor, rows: Rows) -> Tensor:
    """Push the guided rows away from their twins without a prompt, which follow all other rows."""
    scale = rows.setting(lambda each: each.cfg_scale)
    guided = np.flatnonzero(scale)
    given = upload(features.device, rows=guided, scale=scale[guided, None])
    with_prompt, without = features[given["rows"]].float(), features[len(scale) :].float()
    mixed = with_prompt + given["scale"] * (with_prompt - without)
    return features[: len(scale)].index_copy(0, given["rows"], mixed.to(features.dtype))
