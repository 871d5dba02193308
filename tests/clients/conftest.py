"""These tests drive real clients, each from its own environment. `.ci/checks/clients.sh` sets up and runs them."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.api.harness import ROOT, Server, environment

CLIENTS = os.environ.get("ACDIR_CLIENTS")
KEY = "s3cret"
collect_ignore_glob = [] if CLIENTS else ["test_*.py"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--api_key", KEY, key=KEY) as running:
        yield running
        running.wait_idle()
        assert "Traceback" not in running.log()


@pytest.fixture
def run_client(tmp_path):
    """Run a client's program, offline, and return its output. It must exit with 0."""

    def run(program, *arguments, cwd=ROOT, **variables):
        offline = {
            "HF_HUB_OFFLINE": 1,
            "HF_DATASETS_OFFLINE": 1,
            "HF_HOME": tmp_path / "cache",
            "NO_PROXY": "127.0.0.1",
            "OPENAI_AGENTS_DISABLE_TRACING": 1,
            **dict.fromkeys(("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"), "false"),
        }
        path = Path(CLIENTS) / program
        search_path = f"{path.parent}{os.pathsep}{os.environ['PATH']}"
        env = environment(**offline, **variables, PATH=search_path, OPENAI_API_KEY=KEY)
        for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH"):
            env.pop(name, None)
        command = [path, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
        return done.stdout

    return run
