"""The most confident tokens first."""

from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy


class Confidence(Policy):
    capturable = True
    needs_distribution = needs_noise = postpones_end_tokens = False

    def priority(self, candidates: Candidates) -> Tensor:
        return candidates.confidence


policy = Confidence()
