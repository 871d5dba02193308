"""A command line that a release took is still taken."""

import json
from pathlib import Path

import pytest

from tests.released.runs import flags

FLAGS = json.loads(Path(__file__).with_name("flags.json").read_text())
# The changelog gives their upgrade step.
DROPPED = {"train-critic": {"__reward_steps", "__reward_batch", "__reward_group", "__reward_learning_rate"}}


@pytest.mark.parametrize("command", FLAGS)
def test_commands_take_their_released_flags(command):
    dropped = {flag.replace("-", "_") for flag in set(FLAGS[command].split()) - set(flags(command))}
    assert dropped == DROPPED.get(command, set())
