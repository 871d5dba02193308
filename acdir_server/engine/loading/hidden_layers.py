"""Which hidden states the actor keeps for the remask rules, and which of them each rule gets."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from acdir_server.decoding.remask import Rule
from acdir_server.errors import UsageError
from acdir_server.networks.card import ActorCard


class HiddenLayers:
    """A pass keeps the card's `hidden_layers` and then `extra`. Layers are numbered from 0, the embedding."""

    def __init__(self, card: ActorCard, rules: Mapping[str, Rule]) -> None:
        self._standard = card.hidden_layers
        self._by_rule = {
            name: _layer_numbers(name, rule.needs_hidden, card)
            for name, rule in rules.items()
            if rule.needs_hidden and rule.needs_hidden is not True
        }
        self.requested = sorted({layer for layers in self._by_rule.values() for layer in layers})
        self.extra = tuple(layer for layer in self.requested if layer not in self._standard)
        self.max_per_rule = max(map(len, (self._standard, *self._by_rule.values())))

    def select(self, hidden: Tensor, method: str = "") -> Tensor:
        """Return a rule's layers of `ModelOutput.hidden`, in the rule's order. The default is the card's layers."""
        if method not in self._by_rule:
            return hidden[:, : len(self._standard)]
        kept = self._standard + self.extra
        # Indexing with a list would copy the list to the device, and wait for the copy.
        return torch.stack([hidden[:, kept.index(layer)] for layer in self._by_rule[method]], dim=1)


def _layer_numbers(name: str, indices: object, card: ActorCard) -> tuple[int, ...]:
    """Check a rule's indices into transformers' `hidden_states`, and resolve the negative ones."""
    if not (isinstance(indices, Sequence) and all(type(index) is int for index in indices)):
        raise UsageError(
            f"needs_hidden of the rule {name} is {indices!r:.80}. Give True, or a tuple of layers such as (4, -1)."
        )
    states = card.layers + 1
    for index in indices:
        if not -states <= index < states:
            raise UsageError(
                f"The rule {name} needs hidden layer {index}, and this actor has {card.layers} layers. In "
                f"needs_hidden, use 0 (the embedding) to {card.layers}, or -1 (the last) to {-states}."
            )
    return tuple(index % states for index in indices)
