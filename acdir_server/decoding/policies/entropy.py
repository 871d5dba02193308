"""The positions of lowest entropy first."""

from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy


class Entropy(Policy):
    capturable = True
    needs_noise = False

    def priority(self, candidates: Candidates) -> Tensor:
        return -candidates.entropy


policy = Entropy()
