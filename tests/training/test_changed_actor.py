"""A training run is not resumed on other weights, however small the change."""

import shutil
from pathlib import Path
from unittest import mock

from acdir_server.commands import main
from acdir_server.training.optimizer import Optimizer
from tests.released import runs


def test_one_changed_weight_ends_the_resuming(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(runs.__file__).with_name("stored"), tmp_path / "stored"))
    with mock.patch.object(Optimizer, "step", side_effect=KeyboardInterrupt):
        assert main([*runs.TRAIN, "--output", "new"]) == 130
    weights = Path("actor/model.safetensors")
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    assert main([*runs.TRAIN, "--output", "new"]) == 2 and "actor_hash was" in capsys.readouterr().err
