"""A user's own modules named `networks` and `metrics` do no harm, and come to none."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(folder, monkeypatch, *arguments):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("files", [("__init__", "critic"), ("critic",)])
@pytest.mark.slow
def test_a_users_own_metrics_and_networks_stay_theirs(tmp_path, monkeypatch, files):
    (tmp_path / "metrics.py").write_text("OWNER = 'user'")
    (tmp_path / "networks").mkdir()
    for name in files:
        (tmp_path / "networks" / f"{name}.py").write_text("OWNER = 'user'")
    (tmp_path / "script.py").write_text("""
import metrics
from acdir_server import Engine
import networks.critic
with Engine(device="cpu") as engine:
    print(metrics.OWNER, networks.critic.OWNER, engine.generate("Hi", gen_length=2).status)
""")
    assert python(tmp_path, monkeypatch, "script.py") == "user user ok\n"
    assert "--ckpt_path" in python(tmp_path, monkeypatch, "-m", "acdir_server", "eval", "--help")
