"""A sampler: WINO (Hong et al., 2025, "Wide-In, Narrow-Out").

Each pass drafts every confident token of a block. In the same pass, a shadow block scores the block's earlier tokens
without seeing each directly, and the doubtful ones are masked again. The limits on both counts are the authors' code's.

acdir serve --plugins examples/plugins/wino.py --algorithm wino --plugin_options '{"draft_threshold": 0.7}'
"""

import numpy as np
from pydantic import BaseModel, Field

from acdir_server.decoding.sampler import Passes, Predict, SamplerCanvas, Shadow


class Options(BaseModel):
    draft_threshold: float = Field(0.6, ge=0, le=1, description="Commit the tokens above this confidence.")
    verify_threshold: float = Field(0.9, ge=0, le=1, description="Remask the tokens that the shadow puts below this.")


def decode(canvas: SamplerCanvas) -> Passes:
    for block in canvas.blocks:
        last_drafted = 1
        while len(masks := canvas.masks(block)):
            drafts, shadow = yield [Predict(masks), Shadow(block)]
            confident = int((drafts.confidence > canvas.options.draft_threshold).sum())
            drafted = min(max(confident, 1), np.clip(int(0.7 * len(masks)), 5, 20))
            canvas.commit(drafts.most_confident(drafted))
            if drafted > 1:
                earlier = shadow[~np.isin(shadow.position, masks)]
                doubted = earlier[earlier.scored_probability < canvas.options.verify_threshold]
                # Remasking fewer tokens than the last pass drafted makes every block end.
                canvas.remask(doubted.position[doubted.scored_probability.argsort(kind="stable")][: last_drafted - 1])
            last_drafted = drafted
        canvas.settle(block.stop)
