"""What all stages of a critic's training share. A stage's work depends only on the seed, so it can be redone."""

import random
from dataclasses import dataclass, field
from typing import Any

import torch

from acdir_server.engine.engine import Engine
from acdir_server.jobs import Job
from acdir_server.metrics.datafile import Item
from acdir_server.networks.critic.network import Critic
from acdir_server.settings import RequestSettings
from acdir_server.training.canvas_probe import CanvasProbe
from acdir_server.training.probe import Probe
from acdir_server.training.problem_sets import ProblemSets
from acdir_server.training.ranks import Ranks
from acdir_server.training.recipes import CriticRecipe
from acdir_server.training.workspace import Workspace

Settings = dict[str, Any]  # Decoding settings, over those of the flags.


def at_threshold(threshold: float, policy: str = "threshold") -> Settings:
    return {"unmask_policy": policy, "confidence_threshold": threshold}


@dataclass
class TrainingRun:
    engine: Engine
    critic: Critic  # The engine's rule `count_set` holds these same weights.
    sets: ProblemSets
    recipe: CriticRecipe
    ranks: Ranks
    workspace: Workspace
    save_seconds: float
    parts_at_once: int  # How many parts of a stage `decode_parts` submits to the engine together.
    probe: Probe = field(init=False)

    def __post_init__(self) -> None:
        self.probe = (CanvasProbe if self.engine.config.card.canvas_length else Probe)(self.engine)

    @property
    def device(self) -> torch.device:
        return self.critic.summary.device

    def seed(self, *parts: object) -> int:
        return random.Random(repr((self.engine.config.options.seed, *parts))).getrandbits(31)

    def job(self, item: Item, seed: int, settings: Settings) -> Job:
        """Drafts change no token, and would make the count of passes depend on the load."""
        return self.engine.planner.jobs([item.messages], RequestSettings(**settings, seed=seed, speculate=0))[0]
