"""Remask the tokens that the learned critic scores as wrong."""

from torch import Tensor

from acdir_server.decoding.remask import Rule, Window
from acdir_server.networks.critic.inputs import AnswerVerdict, Verdict
from acdir_server.networks.critic.judge import BlockView
from acdir_server.networks.critic.network import Critic


class CountSet(Rule):
    needs_hidden = True
    needs_distribution = False
    capturable = True

    def __init__(self, critic: Critic) -> None:
        self.critic = critic
        self.safe_confidence = critic.config.safe_confidence
        self.judges_answers = critic.config.judges_answers
        self.accept_score = critic.config.accept_score
        self.remask_above = critic.config.remask_above

    def judge(self, window: Window) -> Verdict:
        return self.critic(window.visible, window.allowed)

    def judge_in_graph(self, window: Window) -> Verdict:
        from acdir_server.networks.kernels.triton_critic import fused_verdict

        if type(self).judge is not CountSet.judge or type(self.critic) is not Critic:  # Kernels would skip overrides.
            return self.judge(window)
        return fused_verdict(self.critic, window.visible, window.allowed)

    def judge_answer(self, window: Window) -> AnswerVerdict:
        judge = self.critic.judge or self.critic.answer_head
        return judge(window.visible) if judge else super().judge_answer(window)

    def judge_candidates(self, block: BlockView) -> Tensor:
        return self.critic.gate(block) if self.critic.gate else super().judge_candidates(block)


def build(critic: Critic | None) -> Rule | None:
    return CountSet(critic) if critic else None
