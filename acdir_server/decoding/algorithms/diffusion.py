"""`algorithm: diffusion`, for models that fill masks."""

from acdir_server.decoding.algorithms import seeded_blocks
from acdir_server.decoding.algorithms.base import DecodingAlgorithm, DecodingContext
from acdir_server.decoding.algorithms.constrained import ConstrainedDiffusion
from acdir_server.decoding.algorithms.given_canvas import GivenCanvasDiffusion
from acdir_server.decoding.algorithms.given_masks import GivenMaskLikelihood
from acdir_server.decoding.algorithms.hole import ConstrainedHoleDiffusion, HoleDiffusion
from acdir_server.decoding.algorithms.likelihood import MaskedLikelihood
from acdir_server.decoding.algorithms.replay import Replay
from acdir_server.decoding.algorithms.retrying import RetryingDiffusion
from acdir_server.jobs import Job


def build(job: Job, context: DecodingContext) -> DecodingAlgorithm:
    if context.card.seeded_blocks:
        return seeded_blocks.build(job, context)
    if job.scoring:
        return (GivenMaskLikelihood if job.scoring.given_masks else MaskedLikelihood)(job, job.scoring, context)
    if job.answer is not None:
        return Replay(job, job.answer, context)
    if job.canvas:
        return GivenCanvasDiffusion(job, job.canvas, context)
    if job.hole:
        return (ConstrainedHoleDiffusion if job.grammar else HoleDiffusion)(job, job.hole, context)
    return ConstrainedDiffusion(job, job.grammar, context) if job.grammar else RetryingDiffusion(job, context)
