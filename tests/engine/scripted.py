"""A critic that says what a test tells it to, and remembers what it was shown."""

from dataclasses import dataclass

import torch
from acdir_server.networks.critic.inputs import Verdict

from acdir_server.decoding.remask import Rule

KEEP, ONE, TWO = (40.0, 0.0, 0.0), (0.0, 40.0, -40.0), (0.0, 20.0, 40.0)


@dataclass
class Seen:
    number: int  # Of the pass.
    positions: list
    tokens: list
    allowed: list
    probability: list
    agrees: list
    age: list
    time: float


@dataclass
class Say:
    counts: tuple = KEEP
    scores: dict | None = None  # By position; others score 0.
    windows: tuple = (9.0, 0.0, 0.0)


def remask(*positions):
    return Say((KEEP, ONE, TWO)[len(positions)], {position: 12.0 - rank for rank, position in enumerate(positions)})


class Scripted(Rule):
    def __init__(self):
        self.play(lambda seen: None)

    def play(self, script):
        """`script` maps a `Seen` to a `Say`, or to None for keeping everything."""
        self.script, self.seen = script, []

    def judge(self, window):
        visible, scores, says = window.visible, torch.zeros(window.allowed.shape), []
        for index, count in enumerate(visible.present.sum(-1).tolist()):
            rows = (window.positions, window.tokens, window.allowed, visible.probability, visible.agrees, visible.age)
            seen = Seen(
                window.passes[index], *(row[index, :count].tolist() for row in rows), visible.time[index].item()
            )
            self.seen.append(seen)
            says.append(self.script(seen) or Say())
            scores[index, :count] = torch.tensor([(says[-1].scores or {}).get(each, 0.0) for each in seen.positions])
        return Verdict(scores, torch.tensor([say.counts for say in says]), torch.tensor([say.windows for say in says]))
