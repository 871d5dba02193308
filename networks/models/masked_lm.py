"""A masked language model from transformers as a `Model`.

These models take padded batches, not packed tokens, so a pass is regrouped by similar lengths. Trial passes at load
detect the differences between architectures, so no list of architectures is needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from ..card import ActorCard
from ..forward_batch import AttentionLayout, ForwardBatch, Span
from ..kernels.plain import ATTENTION_BACKENDS
from ..loader.checkpoint import CheckpointError, first_line
from ..loader.footprint import HIDDEN_STATE_COPIES
from .base import ModelOutput

_MIN_FILL = 0.8  # A padded batch takes no sequence shorter than this share of its longest.
_TRIAL_TOKENS = 16


class MaskedLMActor:
    capturable = False
    cache_bytes_per_token = 0

    def __init__(self, model: Any, card: ActorCard, extra_layers: Sequence[int] = ()) -> None:
        self.model = model.eval().requires_grad_(False)
        self.card = card
        self._extra_layers = extra_layers  # Kept besides `card.hidden_layers`.
        # The output layer and a bias added after it. Without a head, the features are the logits.
        self._head: nn.Linear | None = None
        self._offset: Tensor | None = None
        trial = torch.arange(_TRIAL_TOKENS, device=model.device)[None, : card.context] % card.vocab_size
        try:
            self._find_head(trial)
            self.pads = self._ignores_padding(trial)
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise CheckpointError(
                f"This {card.architecture} model does not run on token ids alone ({first_line(error)}). "
                "Use another model, or another --actor_forward_dtype."
            ) from error
        numbers = (card.layers + 32) * card.width + (0 if self._head else 3 * card.vocab_size)
        numbers += HIDDEN_STATE_COPIES * len(extra_layers) * card.width
        self.activation_bytes_per_token = int(numbers * model.dtype.itemsize / _MIN_FILL)

    def allocate_cache(self, scratch_slots: int, cache_slots: int) -> None:
        """Do nothing: a masked LM has no KV cache."""

    def copy_cache(self, source: int, target: int, length: int) -> None:
        raise NotImplementedError("A masked language model has no cache.")

    def forward(self, batch: ForwardBatch) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        for group in self._groups(batch.layout.spans):
            ids = nn.utils.rnn.pad_sequence([batch.ids.narrow(0, span.first_row, span.rows) for span in group], True)
            lengths = torch.tensor([span.rows for span in group], device=ids.device)
            states = self._forward(ids.long(), torch.arange(ids.shape[1], device=ids.device) < lengths[:, None])
            outputs = outputs or [state.new_empty(len(batch.ids), *state.shape[2:]) for state in states]
            for output, state in zip(outputs, states, strict=True):
                for span, own in zip(group, state, strict=True):
                    output.narrow(0, span.first_row, span.rows).copy_(own[: span.rows])
        return tuple(outputs)

    def finish(self, states: Sequence[Tensor], layout: AttentionLayout, with_hidden: bool) -> ModelOutput:
        features, hidden = states
        return ModelOutput(features, hidden if with_hidden else None)

    def compute_logits(self, features: Tensor) -> Tensor:
        if self._head is None:
            return features.clone()  # Callers edit logits in place.
        logits = self._head(features)
        return logits if self._offset is None else logits + self._offset

    def embed(self, ids: Tensor) -> Tensor:
        """Some models, such as ALBERT, have a table of another width, which is padded or cut."""
        rows = self.model.get_input_embeddings()(ids.long())
        return nn.functional.pad(rows, (0, self.card.width - rows.shape[-1]))

    def available_layers(self) -> list[int]:
        """Return the layers whose states have a row of the model's width for each token. Some models pool or narrow."""
        ids = torch.arange(_TRIAL_TOKENS, device=self.model.device)[None, : self.card.context] % self.card.vocab_size
        states = self.model(ids, output_hidden_states=True, return_dict=True).hidden_states
        if len(states) != self.card.layers + 1:
            return []
        return [layer for layer, state in enumerate(states) if self._is_per_token(state, ids.shape[1])]

    def _is_per_token(self, state: Tensor, length: int) -> bool:
        return state.shape[1] >= length and state.shape[2] == self.card.width

    def _groups(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        group: list[Span] = []
        for span in sorted(spans, key=lambda span: -span.rows):
            if group and span.rows < group[0].rows * (_MIN_FILL if self.pads else 1):
                yield group
                group = []
            group.append(span)
        yield group

    def _forward(self, ids: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Return features [batch, length, any] and hidden states [batch, length, 3 + extra layers, width]."""
        taken: list[Tensor] = []

        def take_features(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            """Record the head's input and pass on zero rows, since the head is costly and few rows need logits."""
            taken.append(inputs[0])
            return inputs[0][:, :0]

        hook = self._head.register_forward_pre_hook(take_features) if self._head else None
        try:
            with sdpa_kernel(ATTENTION_BACKENDS):
                output = self.model(ids, attention_mask=present.long(), output_hidden_states=True, return_dict=True)
        finally:
            if hook:
                hook.remove()
        length, states = ids.shape[1], output.hidden_states
        # Some models pad internally. If a state is pooled or has another width, use the last state instead.
        picked = [states[0], states[(len(states) - 1) // 2], states[-1]]
        picked = [each if self._is_per_token(each, length) else states[-1] for each in picked]
        picked += [states[layer] for layer in self._extra_layers]
        features = taken[0] if taken else output.logits
        return features[:, :length], torch.stack([each[:, :length] for each in picked], dim=2)

    def _find_head(self, ids: Tensor) -> None:
        """Split off the output embedding, if applying it separately reproduces the model's logits."""
        present = torch.ones_like(ids)
        expected, hidden = self._forward(ids, present)
        if (expected.shape[2], hidden.shape[3]) != (self.card.vocab_size, self.card.width):
            raise ValueError("its outputs do not have the sizes in its config")
        head = self.model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            return
        self._head = head
        with suppress(RuntimeError):
            features = self._forward(ids, present)[0]
            # ESM and others keep the bias beside the layer, not in it.
            holder = next(module for module in self.model.modules() if head in module.children())
            for self._offset in (None, getattr(holder, "bias", None)):
                if torch.equal(self.compute_logits(features), expected):
                    return
        self._head = self._offset = None

    def _ignores_padding(self, ids: Tensor) -> bool:
        """Return whether padding leaves the outputs unchanged. Convolutions, pooling and FFTs ignore the mask."""
        kept = (ids.shape[1] + 1) // 2 | 1
        present = torch.arange(ids.shape[1], device=ids.device)[None] < kept
        first, second = (self._forward(each, present)[0][:, :kept] for each in (ids, ids * present))
        return torch.equal(first, second)
