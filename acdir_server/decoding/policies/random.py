"""Positions in random order."""

from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy


class Random(Policy):
    capturable = True
    needs_distribution = postpones_end_tokens = False

    def priority(self, candidates: Candidates) -> Tensor:
        return candidates.noise


policy = Random()
