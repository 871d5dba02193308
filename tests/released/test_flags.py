"""A command line that a release took is still taken."""

import json
from pathlib import Path

import pytest

from tests.released.runs import flags

FLAGS = json.loads(Path(__file__).with_name("flags.json").read_text())


@pytest.mark.parametrize("command", FLAGS)
def test_commands_take_their_released_flags(command):
    assert not set(FLAGS[command].split()) - set(flags(command))
