"""Remask the tokens that the actor now gives a probability below `remask_threshold`, the least likely first."""

from acdir_server.decoding.remask import Rule, Window, certain_verdict
from acdir_server.networks.critic.inputs import Verdict
from acdir_server.networks.critic.network import Critic


class LowConfidence(Rule):
    needs_distribution = False
    capturable = True

    def judge(self, window: Window) -> Verdict:
        probability = window.visible.probability
        doubtful = window.allowed & (probability < window.threshold[:, None])
        return certain_verdict(-probability.clamp(min=1e-9).log(), doubtful.sum(-1))


def build(critic: Critic | None) -> Rule:
    return LowConfidence()
