"""The most confident token, and every other that reaches `confidence_threshold`."""

from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy
from acdir_server.networks.card import ActorCard


class Threshold(Policy):
    capturable = True
    needs_distribution = needs_noise = postpones_end_tokens = False

    def priority(self, candidates: Candidates) -> Tensor:
        return candidates.confidence

    def also_commit(self, candidates: Candidates) -> Tensor:
        return candidates.confidence >= candidates.threshold

    def share(self, scheduled: int, card: ActorCard) -> int:
        """Return the minimum commits: 1, or the scheduled number for block-causal models, as their samplers do."""
        return scheduled if card.block_causal else 1


policy = Threshold()
