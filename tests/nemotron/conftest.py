import json

import pytest
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import random_critic, save_critic
from acdir_server.networks.families import read_family_config

from acdir_server import Engine
from tests.golden.nemotron import write_checkpoint


@pytest.fixture(scope="session")
def nemotron(tmp_path_factory):
    """The golden weights and drafter. The folder `critic` has a random critic whose judge accepts no answer."""
    folder = write_checkpoint(tmp_path_factory.mktemp("nemotron"))
    fit = actor_fit(read_family_config(folder).card)
    config = CriticConfig(fit, width=16, layers=1, judge_layers=1, gate_layers=1, accept_score=1.0)
    save_critic(random_critic(config), folder / "critic")
    return folder


@pytest.fixture(scope="session")
def engine(nemotron):
    with Engine(nemotron, device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def full_data(shared):
    return shared / "nemotron"


@pytest.fixture(scope="session")
def full_golden(full_data):
    return json.loads((full_data / "golden.json").read_text())
