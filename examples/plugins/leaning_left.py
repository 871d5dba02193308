"""An unmask policy: the widest margin over the runner-up first, with a handicap for later positions.

acdir serve --plugins examples/plugins/leaning_left.py --unmask_policy leaning_left --plugin_options '{"slope": 0.05}'
"""

from pydantic import BaseModel, Field
from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy


class Options(BaseModel):
    slope: float = Field(0.01, ge=0, description="The margin that one position to the right costs.")


class LeaningLeft(Policy):
    capturable = True

    def priority(self, candidates: Candidates) -> Tensor:
        margin = candidates.top_probability - candidates.runner_up_probability
        return margin - candidates.options.slope * candidates.position


policy = LeaningLeft()
