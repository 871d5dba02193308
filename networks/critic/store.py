"""Reading and writing a critic: safetensors beside a JSON config."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from ..loader.checkpoint import CheckpointError, check_tensors, tensor_shapes
from .config import CONFIG_FILE, HOW_TO_TRAIN, WEIGHTS_FILE, CriticConfig, weights_path
from .network import Critic


def random_critic(config: CriticConfig, seed: int = 0) -> Critic:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Critic(config).eval()


def load_critic(path: Path) -> Critic:
    """Load the critic at `path` (its folder or a file in the folder) onto the CPU."""
    critic, file = random_critic(CriticConfig.read(path)), weights_path(path)
    expected = {name: tuple(tensor.shape) for name, tensor in critic.state_dict().items()}
    try:
        check_tensors(tensor_shapes(file), expected, f"The critic {file}")
    except CheckpointError as error:
        raise CheckpointError(f"{error} Or: {HOW_TO_TRAIN}") from error
    critic.load_state_dict(load_file(file))
    return critic


def save_critic(critic: Critic, folder: Path) -> None:
    """Write each file atomically. The config goes last, because it marks the folder as a critic."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = save({name: tensor.detach().cpu().contiguous() for name, tensor in critic.state_dict().items()})
    write_whole(folder / WEIGHTS_FILE, weights)
    write_whole(folder / CONFIG_FILE, f"{json.dumps(critic.config.as_json(), indent=2)}\n".encode())


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
