"""The positions with the widest gap between the two likeliest tokens first."""

from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy


class Margin(Policy):
    capturable = True
    needs_noise = False

    def priority(self, candidates: Candidates) -> Tensor:
        return candidates.top_probability - candidates.runner_up_probability


policy = Margin()
