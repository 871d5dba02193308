"""The threshold policy, on the critic's score for each candidate. `decoding/gate.py` applies the scores."""

from acdir_server.decoding.policies.threshold import Threshold
from acdir_server.decoding.policy import Candidates


class Gated(Threshold):
    def also_commit(self, candidates: Candidates) -> None:  # type: ignore[override]
        return None


policy = Gated()
