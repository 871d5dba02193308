"""The gate's examples: an open block as it stood before some pass, and which of the actor's candidates are right."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from acdir_server.networks.critic.judge import BlockView
from acdir_server.training.mistakes import block_at
from acdir_server.training.probe import Probe
from acdir_server.training.trajectories import NEVER, Trajectories, among

_LOSS_SCALE = 0.25  # A block has many candidates. This keeps the gradient near the norm at which it is clipped.


class CandidateExamples(NamedTuple):
    block: BlockView
    right: Tensor  # [examples, width]


def moments_on_course(answers: Trajectories, ends: tuple[int, ...]) -> Tensor:
    """Return [moments, 2]: a trajectory and one of its passes, before which the canvas matched the target."""
    passes = answers.commit_pass
    last = passes.masked_fill(passes == NEVER, -1).amax(1)
    first_wrong = passes.masked_fill(~answers.differs(ends), NEVER).amin(1)
    return (torch.arange(passes.shape[1], device=passes.device) <= last.minimum(first_wrong)[:, None]).nonzero()


def candidate_examples(probe: Probe, answers: Trajectories, at: Tensor) -> CandidateExamples:
    """Return each trajectory's open block before the pass `at`, with the inputs that the engine gives the gate."""
    assert answers.reference is not None
    passes, ends, length = answers.commit_pass, probe.special.ends, answers.tokens.shape[1]
    is_open, blocks = passes >= at[:, None], probe.blocks(answers.prompt, length, probe.block_length)
    in_block = blocks == block_at(at[:, None], passes, blocks)
    canvas = answers.tokens.masked_fill(is_open, probe.special.mask)
    opinion = probe(answers.prompt, canvas, in_block, answers.tokens, with_hidden=True)
    assert opinion.hidden is not None
    tokens = torch.where(is_open, opinion.choice, answers.tokens)
    right = (tokens == answers.reference) | (among(tokens, ends) & among(answers.reference, ends))
    probability = torch.where(is_open, opinion.choice_probability, opinion.asked_probability)

    columns = torch.arange(min(probe.block_length, length), device=at.device)
    present = columns < in_block.sum(1, keepdim=True)
    positions = in_block.int().argmax(1, keepdim=True) + columns * present
    hidden = opinion.hidden.new_zeros((*present.shape, *opinion.hidden.shape[1:]), dtype=torch.bfloat16)
    hidden[present] = opinion.hidden.bfloat16()
    is_open, tokens, probability, right = (each.gather(1, positions) for each in (is_open, tokens, probability, right))
    return CandidateExamples(BlockView(present, is_open & present, probe.embed(tokens), hidden, probability), right)


def candidate_loss(log_odds: Tensor, examples: CandidateExamples) -> Tensor:
    weights = examples.block.is_open * _LOSS_SCALE
    return functional.binary_cross_entropy_with_logits(log_odds, examples.right.float(), weights, reduction="sum")
