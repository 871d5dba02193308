"""Answers, with the order in which their tokens were committed: what the supervised stage plants mistakes in."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.jobs import Result
from acdir_server.metrics.datafile import Item
from acdir_server.setup import Setup
from acdir_server.training.problem_sets import written_solution

NEVER = 2**30  # The pass of a position that was still masked when the answer ended.
_SURE = 0.98
_Course = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Trajectories:
    prompt: Tensor  # [answers, longest prompt], padded on the left with -1
    tokens: Tensor  # [answers, canvas]
    commit_pass: Tensor  # [answers, canvas]; from 0
    probability: Tensor  # [answers, canvas]; the actor's, at the commit
    hasty: Tensor  # [answers, canvas]; committed unsure, in the same pass as a surer token

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Tensor) -> "Trajectories":
        return Trajectories(**{name: tensor[rows] for name, tensor in self.tensors().items()})

    @classmethod
    def join(cls, parts: Sequence["Trajectories"], device: torch.device) -> "Trajectories":
        longest = max(part.prompt.shape[1] for part in parts)
        padded = [
            part.tensors() | {"prompt": functional.pad(part.prompt, (longest - part.prompt.shape[1], 0), value=-1)}
            for part in parts
        ]
        return cls(**{name: torch.cat([part[name] for part in padded]).to(device) for name in padded[0]})

    @classmethod
    def of(cls, rollouts: Sequence[tuple[Item, Result, bool]], setup: Setup, seed: int) -> "Trajectories":
        """From traced rollouts and whether they were right. A wrong one brings its reference solution along."""
        generator = np.random.default_rng(seed)
        wrong = [(item, result) for item, result, right in rollouts if not right]
        courses = [_traced(result, setup) for _, result, _ in rollouts]
        courses += [_reference(item, result, setup, generator) for item, result in wrong]
        prompts = [result.job.prompt.ids for _, result, _ in rollouts] + [result.job.prompt.ids for _, result in wrong]
        longest = max(map(len, prompts))
        return cls(
            torch.tensor([[-1] * (longest - len(ids)) + list(ids) for ids in prompts], dtype=torch.int32),
            *(torch.from_numpy(np.stack(column)) for column in zip(*courses, strict=True)),
        )


def _blank(result: Result, setup: Setup) -> _Course:
    length, ends = result.job.settings.gen_length, setup.special.ends
    filler = ends[0] if ends else setup.special.mask
    tokens, passes = np.full(length, filler, np.int32), np.full(length, NEVER, np.int32)
    return tokens, passes, np.ones(length, np.float32), np.zeros(length, bool)


def _traced(result: Result, setup: Setup) -> _Course:
    tokens, passes, probabilities, hasty = _blank(result, setup)
    for record in result.trace:
        for rank, commit in enumerate(sorted(record["commits"], key=lambda each: -each["confidence"])):
            at = commit["position"]
            hasty[at] = rank > 0 and commit["confidence"] < _SURE
            tokens[at], passes[at], probabilities[at] = commit["token_id"], record["pass"], commit["confidence"]
    done = passes != NEVER
    passes[done] = np.unique(passes[done], return_inverse=True)[1]  # Leave out passes whose commits were all remasked.
    return tokens, passes, probabilities, hasty


def _reference(item: Item, result: Result, setup: Setup, generator: np.random.Generator) -> _Course:
    """No decoder wrote it, so it gets a plausible course: by blocks, roughly left to right, two tokens a pass."""
    tokens, passes, probabilities, hasty = _blank(result, setup)
    settings = result.job.settings
    written = [*setup.tokenizer.encode_plain(written_solution(item)), *setup.special.ends[::-1]][: len(tokens)]
    places = np.arange(len(written))
    order = np.lexsort((places + generator.normal(0, 4, len(places)), places // settings.block_length))
    tokens[places], passes[order] = written, places // 2
    probabilities[places] = 1 - 0.7 * generator.random(len(places)) ** 8
    return tokens, passes, probabilities, hasty
