"""A remask rule: remask the tokens that the actor would no longer choose, or on which it wavers.

acdir serve --plugins examples/plugins/second_thoughts.py --remask_method second_thoughts
"""

from acdir_server.networks.critic import Critic, Verdict
from pydantic import BaseModel, Field

from acdir_server.decoding.remask import Rule, Window, certain_verdict


class Options(BaseModel):
    max_entropy: float = Field(1.0, ge=0, description="Above this many nats, the actor wavers.")


class SecondThoughts(Rule):
    capturable = True

    def judge(self, window: Window) -> Verdict:
        wavers = window.entropy > window.options.max_entropy
        doubtful = window.allowed & (~window.visible.agrees | wavers)
        scores = 20 * (2 * doubtful.float() - window.visible.probability)
        return certain_verdict(scores, count=doubtful.sum(-1))


def build(critic: Critic | None) -> Rule:
    return SecondThoughts()
