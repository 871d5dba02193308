"""The critic's training data: answers, with the order in which their tokens were committed."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.config.engine_config import EngineConfig
from acdir_server.jobs import Result
from acdir_server.metrics.datafile import Item
from acdir_server.training.problem_sets import reference_text, written_solution

NEVER = 2**30  # The `commit_pass` of a position that was still masked when the answer ended.
UNSCORED = -1  # The verdict of a trajectory that was made from a reference instead of decoded.
_HASTY_BELOW = 0.98
_Trajectory = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Trajectories:
    prompt: Tensor  # [answers, longest prompt], padded on the left with -1
    tokens: Tensor  # [answers, canvas]
    commit_pass: Tensor  # [answers, canvas]; from 0
    probability: Tensor  # [answers, canvas]; the actor's probability at the commit
    hasty: Tensor  # [answers, canvas]; below `_HASTY_BELOW`, and not the most confident commit of its pass
    # Version 1 of the training state lacks these two.
    verdict: Tensor | None = None  # [answers]; the scorer's 1 or 0, or UNSCORED
    reference: Tensor | None = None  # [answers, canvas]; the tokens of the reference, then end tokens
    gate_score: Tensor | None = None  # [answers, canvas]; 0 where no gate chose the commit
    # `label_tries` sets these three, and puts each try's target in `reference`.
    is_first: Tensor | None = None  # [answers]; whether it is its problem's first try
    has_target: Tensor | None = None  # [answers]
    blame: Tensor | None = None  # [answers, canvas]

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: tensor for field in fields(self) if (tensor := getattr(self, field.name)) is not None}

    def scored(self) -> "Trajectories":
        """Return the trajectories that were decoded and scored."""
        return self[self.tokens[:0, 0] if self.verdict is None else self.verdict != UNSCORED]

    def in_reply(self, ends: Sequence[int]) -> Tensor:
        """Return a [answers, canvas] mask of the reply's tokens, including its end token."""
        is_end = among(self.tokens, ends).int()
        return (self.commit_pass != NEVER) & (is_end.cumsum(1) - is_end == 0)

    def differs(self, ends: Sequence[int]) -> Tensor:
        """Return a [answers, canvas] mask of tokens that differ from the reference. All end tokens count as equal."""
        assert self.reference is not None
        return (self.tokens != self.reference) & ~(among(self.tokens, ends) & among(self.reference, ends))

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
        names = [name for name in padded[0] if all(name in part for part in padded)]
        return cls(**{name: torch.cat([part[name].to(device) for part in padded]) for name in names})

    @classmethod
    def of(
        cls, rollouts: Sequence[tuple[Item, Result, bool]], config: EngineConfig, seed: int | None = None
    ) -> "Trajectories":
        """Build trajectories from traced rollouts and verdicts. With a `seed`, each wrong one adds its reference."""
        generator = np.random.default_rng(seed)
        wrong = [(item, result) for item, result, right in rollouts if not right and seed is not None]
        built = [_traced(result, config) for _, result, _ in rollouts]
        built += [_reference(item, result, config, generator) for item, result in wrong]
        rows = [(item, result) for item, result, _ in rollouts] + wrong
        verdicts = [int(right) for _, _, right in rollouts] + [UNSCORED] * len(wrong)
        tokens, passes, probabilities, hasty, scores = (
            torch.from_numpy(np.stack(array)) for array in zip(*built, strict=True)
        )
        references = [_reference_tokens(item, result, config) for item, result in rows]
        return cls(
            *(padded_prompts([result.job.prompt.ids for _, result in rows]), tokens, passes, probabilities, hasty),
            verdict=torch.tensor(verdicts, dtype=torch.int8),
            reference=padded_canvases(references, tokens.shape[1], config),
            gate_score=scores,
        )


def among(tokens: Tensor, ids: Sequence[int]) -> Tensor:
    """Unlike `torch.isin`, this needs no upload of `ids`, which would wait for the device."""
    found = torch.zeros_like(tokens, dtype=torch.bool)
    for each in ids:
        found |= tokens == each
    return found


def padded_prompts(prompts: Sequence[Sequence[int]]) -> Tensor:
    longest = max(map(len, prompts))
    return torch.tensor([[-1] * (longest - len(ids)) + list(ids) for ids in prompts], dtype=torch.int32)


def padded_canvases(replies: Sequence[Sequence[int]], length: int, config: EngineConfig) -> Tensor:
    """Return each reply as a canvas of `length`, truncated or padded with end tokens."""
    ends = config.special.ends or (config.special.mask,)
    return torch.tensor([[*ids, *ends[::-1], *[ends[0]] * length][:length] for ids in replies], dtype=torch.int32)


def _reference_tokens(item: Item, result: Result, config: EngineConfig) -> list[int]:
    """Return the reference's tokens. If the answer has the same text, use the actor's own tokenization."""
    text = reference_text(item)
    return result.token_ids if result.text.strip() == text.strip() else config.tokenizer.encode_plain(text)


def _blank(result: Result, config: EngineConfig) -> _Trajectory:
    length, ends = result.job.settings.gen_length, config.special.ends
    filler = ends[0] if ends else config.special.mask
    tokens, passes = np.full(length, filler, np.int32), np.full(length, NEVER, np.int32)
    return tokens, passes, np.ones(length, np.float32), np.zeros(length, bool), np.zeros(length, np.float32)


def _traced(result: Result, config: EngineConfig) -> _Trajectory:
    tokens, passes, probabilities, hasty, scores = _blank(result, config)
    for record in result.trace:
        # A block-causal model finishes its last block, which may end beyond the answer.
        written = [entry for entry in (*record["commits"], *record.get("edits", ())) if entry["position"] < len(tokens)]
        for rank, commit in enumerate(sorted(written, key=lambda entry: -entry["confidence"])):
            at = commit["position"]
            hasty[at] = rank > 0 and commit["confidence"] < _HASTY_BELOW
            tokens[at], passes[at], probabilities[at] = commit["token_id"], record["pass"], commit["confidence"]
            scores[at] = commit.get("score", 0)
    done = passes != NEVER
    passes[done] = np.unique(passes[done], return_inverse=True)[1]  # Leave out passes whose commits were all remasked.
    return tokens, passes, probabilities, hasty, scores


def _reference(item: Item, result: Result, config: EngineConfig, generator: np.random.Generator) -> _Trajectory:
    """Return the reference with a made-up commit order: by blocks, roughly left to right, two tokens per pass."""
    tokens, passes, probabilities, hasty, scores = _blank(result, config)
    settings = result.job.settings
    written = [*config.tokenizer.encode_plain(written_solution(item)), *config.special.ends[::-1]][: len(tokens)]
    places = np.arange(len(written))
    order = np.lexsort((places + generator.normal(0, 4, len(places)), places // settings.block_length))
    tokens[places], passes[order] = written, places // 2
    probabilities[places] = 1 - 0.7 * generator.random(len(places)) ** 8
    return tokens, passes, probabilities, hasty, scores
