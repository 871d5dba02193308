"""Tokenised examples, kept on the host, and their order in training."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 8  # Of a batch's width. The fused attention kernel would otherwise pad its mask in every layer.
_SORTED_BATCHES = 4  # So many batches are sorted by length together, which saves padding and keeps them mixed.


def aligned(width: int) -> int:
    return width + -width % _ALIGNMENT


@dataclass(frozen=True, eq=False)
class Examples:
    """Each example is a prompt and then a reply. They lie end to end in `tokens`."""

    tokens: Tensor
    prompt_lengths: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]] = ()) -> "Examples":
        rows = [[*prompt, *reply] for prompt, reply in itertools.zip_longest(prompts, replies, fillvalue=())]
        tokens = torch.from_numpy(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
        return cls(tokens, torch.tensor([len(each) for each in prompts]), torch.tensor([len(each) for each in rows]))

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(**{name: torch.cat([part.tensors()[name] for part in parts]) for name in parts[0].tensors()})

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, numbers: Tensor) -> "Examples":
        lengths = self.lengths[numbers]
        shifts = (self._starts[numbers] - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
        return Examples(self.tokens[torch.arange(len(shifts)) + shifts], self.prompt_lengths[numbers], lengths)

    def tensors(self) -> dict[str, Tensor]:
        return {"tokens": self.tokens, "prompt_lengths": self.prompt_lengths, "lengths": self.lengths}

    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(each.numpy().tobytes() for each in self.tensors().values())).hexdigest()[:16]

    def split(self, size: int) -> list["Examples"]:
        return [self[numbers] for numbers in torch.arange(len(self)).split(size)]

    def padded(self, fill: int, least_width: int = 0) -> Tensor:
        """Return the tokens as [examples, width], padded on the right."""
        columns = torch.arange(aligned(max(int(self.lengths.max()), least_width)))
        places = (self._starts[:, None] + columns).clamp(max=len(self.tokens) - 1)
        return torch.where(columns < self.lengths[:, None], self.tokens[places].long(), fill)

    @functools.cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths


class Batches:
    """A step's batch depends only on the seed and the step, so a resumed run goes on with the same batches."""

    def __init__(self, examples: Examples, size: int, seed: int) -> None:
        self._examples, self._size, self._seed = examples, size, seed
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    def of_step(self, step: int) -> Examples:
        pool, place = divmod(step, _SORTED_BATCHES)
        count, pool_size = len(self._examples), _SORTED_BATCHES * self._size
        first_epoch, first = divmod(pool * pool_size, count)
        orders = [self._order(first_epoch + epoch) for epoch in range((first + pool_size - 1) // count + 1)]
        numbers = torch.cat(orders)[first : first + pool_size]
        if count >= pool_size:  # In a smaller set, sorting would fill a batch with copies of a few examples.
            numbers = numbers[self._examples.lengths[numbers].argsort(stable=True)]
        return self._examples[numbers.split(self._size)[place]]

    def _shuffled(self, epoch: int) -> Tensor:
        return torch.randperm(len(self._examples), generator=generator_for(self._seed, "epoch", epoch))


def generator_for(*parts: object, device: torch.device | None = None) -> torch.Generator:
    return torch.Generator(device).manual_seed(int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7]))
