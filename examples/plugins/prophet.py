"""A sampler: Prophet (Li et al., 2025, "Diffusion Language Models Know the Answer Before Decoding").

It decodes by confidence, and watches the mean gap between the two highest logits over the answer's positions. Once the
gap reaches a threshold, which falls as the steps go by, that pass fills every mask. The thresholds are the authors'
code's.

acdir serve --plugins examples/plugins/prophet.py --algorithm prophet --plugin_options '{"answer_length": 32}'
"""

import numpy as np
from pydantic import BaseModel, Field

from acdir_server.decoding.sampler import Passes, Predict, SamplerCanvas


class Options(BaseModel):
    gaps: tuple[float, float, float] = Field((7.5, 5.0, 2.5), description="The threshold in each third of the steps.")
    answer_start: int = Field(0, description="The answer's first position. Below 0 it counts from the canvas's end.")
    answer_length: int | None = Field(None, ge=1, description="Default: all the rest that is not an end token.")


def decode(canvas: SamplerCanvas) -> Passes:
    answer = range(len(canvas))[canvas.options.answer_start :][: canvas.options.answer_length]
    if not answer:
        raise ValueError(f"answer_start is beyond the canvas of {len(canvas)}")
    schedule = [(block, share) for block in canvas.blocks for share in canvas.shares(block)]
    for block, share in schedule:
        predicted = yield Predict(range(len(canvas)))
        watched, progress = predicted[answer], canvas.step / len(schedule)
        is_text = ~np.isin(watched.token, canvas.end_ids)
        if canvas.options.answer_length is None and is_text.any():  # The padding's wide gaps would end the first step.
            watched = watched[is_text]
        gap = np.log(watched.top_probability) - np.log(watched.runner_up_probability.clip(1e-37))
        if gap.mean() >= canvas.options.gaps[(progress >= 0.33) + (progress >= 0.67)]:
            canvas.commit(predicted[canvas.masks()])
            return
        canvas.commit(predicted[canvas.masks(block)].most_confident(share))
        canvas.settle()
