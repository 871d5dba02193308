"""A remask rule that wraps a critic from a .pt file, as the original research server loads one.

The original's class and weights are not public. `StandInCritic` only shows the wiring: put your own class in its place.

acdir serve --critic_ckpt_path critic.pt --plugins examples/plugins/original_critic.py --remask_method original_critic
"""

from pathlib import Path

import torch
from acdir_server.networks.card import ActorCard
from acdir_server.networks.critic import Critic, Verdict
from torch import Tensor, nn

from acdir_server.decoding.remask import Rule, Window
from acdir_server.errors import CheckpointError

LAYERS = (1, -2, -1)  # Indices into transformers' `hidden_states`.


class StandInCritic(nn.Module):
    def __init__(self, actor_width: int, width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(len(LAYERS) * actor_width, width), nn.GELU())
        self.token_head = nn.Linear(width, 1)
        self.count_head = nn.Linear(width, 3)  # Remask 0, 1 or 2 tokens.
        self.window_head = nn.Linear(width, 3)  # Look at the last 1, 2 or 3 blocks.

    def forward(self, hidden: Tensor, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        states = self.encoder(hidden.flatten(2))
        mean = (states * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)
        return self.token_head(states)[..., 0], self.count_head(mean), self.window_head(mean)


class OriginalCritic(Rule):
    needs_hidden = LAYERS
    needs_distribution = False
    capturable = True

    def __init__(self, network: StandInCritic) -> None:
        self.network = network

    def judge(self, window: Window) -> Verdict:
        return Verdict(*self.network(window.visible.hidden.float(), window.visible.present))


def build(critic: Critic | None, path: Path | None, device: torch.device, card: ActorCard) -> Rule | None:
    if path is None:
        return None
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)  # Refuses a pickle that would run code.
    except Exception as error:  # The type depends on what the file holds.
        raise CheckpointError(
            f"{path} is no file of plain tensors. Write it with torch.save(critic.state_dict(), path)."
        ) from error
    network = StandInCritic(card.width)
    try:
        network.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise CheckpointError(
            f"{path} does not fit the critic's class on an actor of width {card.width}. Give this actor's critic, or "
            f"correct the class. {' '.join(str(error).split()):.400}"
        ) from error
    return OriginalCritic(network.to(device).eval())
