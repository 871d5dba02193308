"""The positions of lowest entropy: at least one, and more while their summed entropy is below `entropy_bound`."""

from torch import Tensor

from acdir_server.decoding.policy import Candidates, Policy
from acdir_server.networks.card import ActorCard


class EntropyBounded(Policy):
    capturable = True
    needs_noise = False

    def priority(self, candidates: Candidates) -> Tensor:
        return -candidates.entropy

    def also_commit(self, candidates: Candidates) -> Tensor:
        return candidates.running_sum(candidates.entropy, self.priority(candidates)) < candidates.entropy_bound

    def share(self, scheduled: int, card: ActorCard) -> int:
        return 1


policy = EntropyBounded()
