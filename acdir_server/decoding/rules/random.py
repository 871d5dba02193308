"""A control baseline: in a fraction `remask_rate` of checks, remask one random candidate."""

from acdir_server.decoding.remask import Rule, Window, certain_verdict
from acdir_server.networks.critic.inputs import Verdict
from acdir_server.networks.critic.network import Critic


class Random(Rule):
    needs_distribution = False
    capturable = True

    def judge(self, window: Window) -> Verdict:
        return certain_verdict(window.noise, (window.chance < window.rate).long())


def build(critic: Critic | None) -> Rule:
    return Random()
