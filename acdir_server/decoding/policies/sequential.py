"""From left to right."""

from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy


class Sequential(Policy):
    capturable = True
    needs_distribution = needs_noise = False

    def priority(self, candidates: Candidates) -> Tensor:
        return -candidates.position


policy = Sequential()
