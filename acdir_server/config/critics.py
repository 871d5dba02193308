"""An ACDiR critic's files, checked against the actor without torch."""

from pathlib import Path
from typing import Any, NamedTuple

from acdir_server.config.critic_defaults import stored_settings
from acdir_server.errors import CheckpointError
from acdir_server.networks.card import ActorCard
from acdir_server.networks.critic.config import HOW_TO_TRAIN, CriticConfig, weights_path
from acdir_server.networks.loader.checkpoint import tensor_shapes


class CriticFiles(NamedTuple):
    path: Path
    config: CriticConfig
    settings: dict[str, Any]  # The defaults that it stores.


def read_critic(path: Path, given_as: str, card: ActorCard, has_weights: bool) -> CriticFiles:
    config = CriticConfig.read(path)
    config.check_fits(card, given_as)
    if has_weights:
        try:
            tensor_shapes(weights_path(path))
        except CheckpointError as error:
            raise CheckpointError(f"{error} Or: {HOW_TO_TRAIN}") from error
    return CriticFiles(path, config, stored_settings(config, path))
