"""`networks` and `metrics` under both of their names, also beside a user's own modules of those names."""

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


@pytest.mark.parametrize("first", ["networks.card, metrics.demo_task.splits", "acdir_server.networks.card"])
def test_the_top_level_names_give_the_same_modules(tmp_path, monkeypatch, first):
    script = f"""
import {first}
import pickle, networks.card, acdir_server.networks.card
from metrics.demo_task import splits
from acdir_server.metrics.demo_task import splits as own
print(splits is own, pickle.loads(b"cnetworks.card\\nActorCard\\n.") is acdir_server.networks.card.ActorCard)
"""
    assert python(tmp_path, monkeypatch, "-c", script) == "True True\n"


@pytest.mark.parametrize("files", [("__init__", "critic"), ("critic",)])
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


def test_a_missing_module_is_still_missing():
    for name in ("networks.nothing", "acdir_server.metrics.nothing", "acdir_server.engine.nothing"):
        with pytest.raises(ModuleNotFoundError, match="nothing"):
            __import__(name)
