import json

import pytest
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import random_critic, save_critic
from acdir_server.networks.families import read_family_config

from acdir_server import Engine
from tests.golden.gemma import write_checkpoint


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """The golden weights. The folder `critic` in it has a random judge that accepts no answer."""
    folder = write_checkpoint(tmp_path_factory.mktemp("gemma"))
    fit, stored = actor_fit(read_family_config(folder).card), {"remask_method": "actor_only"}
    config = CriticConfig(fit, width=16, layers=1, judge_layers=1, accept_score=1.0, settings=stored)
    save_critic(random_critic(config), folder / "critic")
    return folder


@pytest.fixture(scope="session")
def engine(gemma):
    with Engine(gemma, critic_ckpt_path=gemma / "critic", device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def full_data(shared):
    return shared / "diffusion_gemma"


@pytest.fixture(scope="session")
def full_golden(full_data):
    return json.loads((full_data / "golden.json").read_text())
