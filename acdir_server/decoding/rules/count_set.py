"""Remask what the learned critic doubts."""

from acdir_server.decoding.remask import Rule, Window
from acdir_server.networks.critic import Critic, Verdict


class CountSet(Rule):
    needs_hidden = True
    capturable = True

    def __init__(self, critic: Critic) -> None:
        self.critic = critic
        self.safe_confidence = critic.config.safe_confidence

    def judge(self, window: Window) -> Verdict:
        return self.critic(window.visible, window.allowed)


def build(critic: Critic | None) -> Rule | None:
    return CountSet(critic) if critic else None
