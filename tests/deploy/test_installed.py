"""An installation outside the checkout. .ci/checks/install.sh makes one from a wheel, and one from a git URL."""

import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest

from acdir_server.api.playground import FILES
from acdir_server.api.swagger import OPEN_PATHS
from tests.api.harness import CHAT, QUESTION, ROOT, chat_body, environment, wait_for
from tests.api.own_plugins import assert_plugins_work, write_plugins

INSTALLED = os.environ.get("ACDIR_INSTALLED")
pytestmark = pytest.mark.skipif(not INSTALLED, reason=".ci/checks/install.sh runs it")


def test_it_serves_the_demo_with_its_critic_the_pages_and_a_users_plugins(tmp_path):
    programs, log = Path(INSTALLED) / "bin", tmp_path / "log"
    elsewhere = {"cwd": tmp_path, "env": environment(PYTHONPATH=""), "text": True}
    find = "import acdir_server; print(acdir_server.__file__)"
    assert not subprocess.check_output([programs / "python", "-c", find], **elsewhere).startswith(str(ROOT))
    with log.open("w") as file:
        command = [programs / "acdir", "serve", "--port", "0", *write_plugins(tmp_path)]
        server = subprocess.Popen(command, stdout=file, stderr=file, **elsewhere)
    try:
        wait_for(lambda: "is ready" in log.read_text() or server.poll() is not None, 180)
        assert server.poll() is None, log.read_text()
        url = re.search(r"ready at (\S+)/v1", log.read_text())[1]
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            [choice] = http.post(CHAT, json=chat_body()).json()["choices"]
            assert "42" in choice["message"]["content"] and choice["acdir"]["remask_method"] == "count_set"
            assert {path: http.get(path).content for path in FILES} == {path: it for path, (it, _) in FILES.items()}
            assert http.get("/playground/about").json()["examples"]
            assert all(http.get(path).is_success for path in OPEN_PATHS)
            assert_plugins_work(lambda **fields: http.post(CHAT, json=chat_body(**fields)).json()["choices"][0])
        said = subprocess.check_output([programs / "acdir", "chat", "--url", url, QUESTION], **elsewhere)
        assert said == choice["message"]["content"] + "\n"
    finally:
        server.terminate()
        server.wait(30)
