"""A sampler: ReMDM (Wang et al., 2025, "Remasking Discrete Diffusion Models with Inference-Time Scaling").

A step from time t to s remasks each token with probability sigma, and fills each mask with the probability that leaves
a share alpha_s = 1 - s of tokens. Steps may outnumber tokens. Each block is sampled so; the paper has `block_length` 0.

acdir serve --plugins examples/plugins/remdm.py --algorithm remdm --block_steps 128 --temperature 1
"""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from acdir_server.decoding.sampler import Passes, Predict, SamplerCanvas


class Options(BaseModel):
    sigma: Literal["cap", "rescale"] = Field("cap", description="`eta` caps the largest valid sigma, or multiplies it.")
    eta: float = Field(0.02, ge=0, le=1, description="At 0 nothing is remasked, which is MDLM's sampler.")


def decode(canvas: SamplerCanvas) -> Passes:
    settings, eta = canvas.settings, canvas.options.eta
    for block in canvas.blocks:
        positions, steps = np.asarray(block), math.ceil(settings.block_steps * len(block) / settings.block_length)
        for step in range(steps):
            alpha_t, alpha_s = step / steps, (step + 1) / steps
            largest = min(1, (1 - alpha_s) / alpha_t) if step else 1
            sigma = min(eta, largest) if canvas.options.sigma == "cap" else eta * largest
            filling = (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
            is_mask, chance = canvas.tokens[positions] == canvas.mask_id, canvas.random.random(len(block))
            canvas.commit((yield Predict(positions[is_mask & (chance < filling)])))
            canvas.remask(positions[~is_mask & (chance < sigma)])
        canvas.settle(block.stop)
