import contextlib
import functools
import os
import shutil

import pytest

from tests.api.harness import Server

KEY = "open sesame"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The bundled demo, behind a key."""
    with Server(tmp_path_factory.mktemp("playground"), "--api_key", KEY, key=KEY) as running:
        yield running


@pytest.fixture(scope="session")
def family_server(checkpoint, tmp_path_factory):
    """Call it with `llada`, `dream`, `sdar`, `llada2` or `gemma`, for a tiny model's server. SDAR's context is real."""
    from tests.golden.gemma import write_checkpoint
    from tests.tiny import write_family

    contexts = {"dream": 1024, "sdar": 32768, "llada2": 512}

    @functools.cache
    def start(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "llada":
            return servers.enter_context(Server(folder, "--ckpt_path", checkpoint))
        if name == "gemma":
            return servers.enter_context(Server(folder, "--ckpt_path", write_checkpoint(folder / "actor")))
        actor = write_family(folder / "actor", name, max_position_embeddings=contexts[name])
        return servers.enter_context(Server(folder, "--ckpt_path", actor, "--max_model_len", contexts[name]))

    with contextlib.ExitStack() as servers:
        yield start


@pytest.fixture(scope="module")
def browser():
    from tests.playground.browser import QUIET, playwright

    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"), args=QUIET)


@pytest.fixture
def locked(browser, server):
    """The page before it has the key. No test may see it throw, break its policy or ask another host."""
    page = browser.new_page(viewport={"width": 1180, "height": 700}, device_scale_factor=1.5)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
    page.goto(server.url)
    page.wait_for_selector("#key:focus")
    yield page
    page.close()
    assert not problems


@pytest.fixture
def page(locked):
    locked.keyboard.type(KEY + "\n")
    locked.wait_for_selector("#prompt:focus")
    return locked
