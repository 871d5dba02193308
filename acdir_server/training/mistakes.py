"""Rejection labels, for tasks with many right texts. They teach the critic to find the actor's premature guesses.

An example is a trajectory's canvas at one pass. Suspects are tokens committed hastily, tokens that the actor now gives
a low probability, and guesses planted before the decoder would commit. A suspect may still be a valid continuation,
so its label is how strongly the actor rejects the token when its position is masked again, as in a refill.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.networks.critic.inputs import COUNTS, WINDOWS, Verdict, VisibleSet
from acdir_server.training.probe import Opinion, Probe
from acdir_server.training.trajectories import NEVER, Trajectories

_SAMPLED_SHARE = 0.2  # The fraction of examples whose guesses are sampled; the rest are greedy.
_SUSPECT_BELOW = 0.7  # A visible token is a suspect below this probability.
_PROBES = 3  # The maximum number of actor passes to label an example.
_WIDE_WINDOW_WEIGHT = 20.0  # A window that is too narrow misses a mistake; one that is too wide costs nothing.


class Examples(NamedTuple):
    seen: VisibleSet
    labels: Tensor  # [examples, width]; from 0 (keep the token) to 1 (remask it)


class MistakeMaker:
    def __init__(self, probe: Probe, block_length: int, late_share: float) -> None:
        self.probe, self.block_length, self.late_share = probe, block_length, late_share
        self.mask = probe.special.mask

    def examples(self, batch: Trajectories, window: int) -> Examples:
        """Return one example per trajectory, with a window of `window` blocks. Uses torch's global generator."""
        passes, device = batch.commit_pass, batch.tokens.device
        blocks = self.probe.blocks(batch.prompt, passes.shape[1], self.block_length)
        when, late, delay = torch.rand(3, len(batch), 1, device=device)
        committed = passes.masked_fill(passes == NEVER, -1)
        guessed_at = (when * (committed.amax(1, keepdim=True) + 1)).int()
        block = block_at(guessed_at, passes, blocks)
        reach = committed.masked_fill(blocks >= block + window, -1).amax(1, keepdim=True)
        wait = (late < self.late_share) * (1 + 12 * window * delay**2).int()
        judged_at = 1 + torch.minimum(guessed_at + wait, reach)

        planted, guesses, confidence = self._guess(batch, guessed_at, blocks == block)
        tokens = torch.where(planted, guesses, batch.tokens)
        passes = torch.where(planted, guessed_at, passes)
        visible = passes < judged_at
        canvas = tokens.masked_fill(~visible, self.mask)
        distance = block_at(judged_at - 1, batch.commit_pass, blocks) - blocks
        shown = visible & (distance >= 0) & (distance < window)
        opinion = self.probe(batch.prompt, canvas, shown, tokens, with_hidden=True)
        confidence = torch.where(planted, confidence, batch.probability)
        differs = tokens != batch.tokens
        suspects = shown & (differs | batch.hasty | (opinion.asked_probability < _SUSPECT_BELOW))
        trust = confidence * opinion.asked_probability - differs.float()
        labels = self._rejection(batch.prompt, canvas, suspects, trust)
        return gather_examples(opinion, shown, tokens, confidence, judged_at - passes, distance, visible, labels)

    def _guess(self, batch: Trajectories, at: Tensor, in_block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the positions, tokens and confidences that a lower threshold would have committed at pass `at`."""
        sample_draw, threshold_draw, extra = torch.rand(3, len(batch), 1, device=at.device)
        canvas = batch.tokens.masked_fill(batch.commit_pass >= at, self.mask)
        waiting = in_block & (batch.commit_pass > at)
        temperature = (sample_draw[:, 0] < _SAMPLED_SHARE).float()
        guesses, confidence, _, _ = self.probe(batch.prompt, canvas, waiting, batch.tokens, temperature=temperature)
        planted = waiting & (confidence > 0.45 + 0.7 * threshold_draw)
        # Confident guesses are rarely mistakes, so plant up to two more that differ, weighted by confidence.
        differs = waiting & (guesses != batch.tokens)
        priority = (differs * confidence**4 / torch.empty_like(confidence).exponential_()).argsort(1, descending=True)
        count = (extra < 0.6).int() + (extra < 0.15).int()
        return planted | (differs & (priority.argsort(1) < count)), guesses, confidence

    def _rejection(self, prompt: Tensor, canvas: Tensor, suspects: Tensor, trust: Tensor) -> Tensor:
        """Return rejection labels. The probes mask the least trusted suspect, then the two least, and finally all.

        Of two conflicting tokens only the weaker is labelled, and two matching mistakes cannot support each other.
        """
        rank = trust.masked_fill(~suspects, torch.inf).argsort(1).argsort(1)
        probe = torch.arange(_PROBES, device=canvas.device)[:, None, None]
        needed = probe < suspects.sum(1, keepdim=True)
        masked = (suspects & needed & (rank.clamp(max=_PROBES - 1) <= probe)).flatten(0, 1)
        copies = canvas.repeat(_PROBES, 1)
        opinion = self.probe(prompt.repeat(_PROBES, 1), copies.masked_fill(masked, self.mask), masked, copies)
        support = opinion.asked_probability / opinion.choice_probability.clamp(min=1e-9)
        return (masked * (1 - support).clamp(min=0) ** 2).unflatten(0, (_PROBES, -1)).amax(0)


def gather_examples(
    opinion: Opinion,
    shown: Tensor,
    tokens: Tensor,
    confidence: Tensor,
    age: Tensor,
    distance: Tensor,
    visible: Tensor,
    labels: Tensor,
) -> Examples:
    """Convert tensors indexed by canvas position to the engine's layout: shown tokens first, then padding."""
    order = shown_first(shown)
    present = shown.gather(1, order)
    assert opinion.hidden is not None  # Every example has at least one committed token.
    hidden = opinion.hidden.new_zeros((*present.shape, *opinion.hidden.shape[1:]), dtype=torch.bfloat16)
    hidden[present] = opinion.hidden.bfloat16()  # Halves the memory of examples that are cached for reuse.
    by_position = {
        "probability": opinion.asked_probability,
        "commit_probability": confidence,
        "agrees": opinion.choice == tokens,
        "age": age.clamp(min=1).float(),
        "distance": (distance * shown).float(),
    }
    seen = VisibleSet(
        present=present,
        hidden=hidden,
        time=1 - visible.float().mean(1),
        **{name: values.gather(1, order) for name, values in by_position.items()},
    )
    return Examples(seen, (labels * shown).float().gather(1, order))


def shown_first(shown: Tensor) -> Tensor:
    """Return each canvas's positions with the shown ones first, cut to the most that any canvas shows."""
    return (~shown).to(torch.int8).argsort(dim=1, stable=True)[:, : max(2, int(shown.sum(1).max()))]


def block_at(moment: Tensor, passes: Tensor, blocks: Tensor) -> Tensor:
    """Return [examples, 1]: the block of the latest commit up to pass `moment`."""
    return (blocks * (passes <= moment)).amax(1, keepdim=True)


def supervised_loss(verdict: Verdict, examples: Examples) -> Tensor:
    """Return the loss summed over examples. The count and window heads' targets are sampled from the labels."""
    seen, labels = examples
    tokens = functional.binary_cross_entropy_with_logits(verdict.token_scores, labels, seen.present, reduction="sum")
    wrong = torch.rand_like(labels) < labels
    count = functional.cross_entropy(verdict.count_logits, wrong.sum(1).clamp(max=COUNTS - 1), reduction="sum")
    farthest = (seen.distance * wrong).amax(1).long().clamp(max=WINDOWS - 1)
    window = functional.cross_entropy(verdict.window_logits, farthest, reduction="none")
    return tokens + count / 2 + (window * torch.where(farthest > 0, 1, 1 / _WIDE_WINDOW_WEIGHT)).sum() / 2
