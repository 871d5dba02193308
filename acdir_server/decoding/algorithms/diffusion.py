"""`algorithm: diffusion`, for models that fill masks."""

from acdir_server.decoding.algorithms.base import DecodingAlgorithm, DecodingContext
from acdir_server.decoding.algorithms.constrained import ConstrainedDiffusion
from acdir_server.decoding.algorithms.given_canvas import GivenCanvasDiffusion
from acdir_server.decoding.algorithms.hole import ConstrainedHoleDiffusion, HoleDiffusion
from acdir_server.decoding.algorithms.likelihood import MaskedLikelihood
from acdir_server.decoding.algorithms.replay import Replay
from acdir_server.decoding.algorithms.retrying import RetryingDiffusion
from acdir_server.jobs import Job


def build(job: Job, context: DecodingContext) -> DecodingAlgorithm:
    if job.scoring:
        return MaskedLikelihood(job, job.scoring, context)
    if job.answer is not None:
        return Replay(job, job.answer, context)
    if job.canvas:
        return GivenCanvasDiffusion(job, job.canvas, context)
    if job.hole:
        return (ConstrainedHoleDiffusion if job.grammar else HoleDiffusion)(job, job.hole, context)
    return ConstrainedDiffusion(job, job.grammar, context) if job.grammar else RetryingDiffusion(job, context)
