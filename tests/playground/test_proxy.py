"""The pages behind nginx, configured as the manual says, and CORS from another origin's page."""

import contextlib
import os
import re
import shutil
import socket
import subprocess

import pytest

from tests.api.harness import CHAT, ROOT, Server, chat_body, wait_for
from tests.playground.browser import ACTOR, CRITIC, QUIET, ask, expect
from tests.playground.conftest import KEY

CONFIG = """daemon off; master_process off; pid pid; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; {location} location = /other {{ default_type text/html; return 200 "<p>"; }} }}
}}"""
FETCH = """async ([url, key, body]) => {
    const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
    const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => null);
    return response && [response.status, Boolean(response.headers.get("x-request-id"))];
}"""


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    """The proxy's origin, and the server behind it, which allows that origin."""
    folder = tmp_path_factory.mktemp("proxy")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    origin = f"http://127.0.0.1:{port}"
    with Server(folder, "--root_path", "/llm", "--allowed_origins", origin, "--api_key", KEY, key=KEY) as server:
        location = re.search(r"```nginx(.*?)```", (ROOT / "docs" / "guides" / "serving.md").read_text(), re.DOTALL)[1]
        (folder / "conf").write_text(CONFIG.format(port=port, location=location.replace("23333", str(server.port))))
        nginx = subprocess.Popen([os.environ["NGINX"], "-p", folder, "-c", "conf", "-e", "stderr"])
        try:
            wait_for((folder / "pid").exists)
            yield origin, server
        finally:
            nginx.terminate()
            nginx.wait()


def test_the_playground_streams_through_the_proxy(locked, proxy):
    page, (origin, server) = locked, proxy
    page.goto(f"{origin}/llm")
    page.wait_for_selector("#key:focus")
    page.keyboard.type(KEY + "\n")
    page.wait_for_selector("#prompt:focus")
    ask(page)
    expect(page.locator(f"{ACTOR} .answer")).to_contain_text("The answer is 42.")
    expect(page.locator("#verdict")).not_to_be_empty()
    ask(page, gen_length=3000, block_steps=32, count_logit_bias="0,50,0")
    expect(page.locator(f"{CRITIC} .figures")).to_contain_text("so far")
    assert server.health()["running"] == 1
    page.click("#stop")
    server.wait_idle()


def tokenize_in_docs(page, base):
    page.goto(f"{base}/docs")
    page.wait_for_selector("#key:focus")
    page.keyboard.type(KEY + "\n")
    page.get_by_text("/tokenize", exact=True).click()
    with page.expect_response(f"{base}/tokenize") as answered:
        page.get_by_role("button", name="Execute").click()
    return answered.value


@pytest.mark.parametrize("behind_proxy", [True, False])
def test_docs_work_offline_and_take_the_key(locked, proxy, server, behind_proxy):
    assert tokenize_in_docs(locked, f"{proxy[0]}/llm" if behind_proxy else server.url).json()["count"] > 0


def test_both_pages_work_through_a_plain_http_proxy_under_a_name_of_its_own(browser, proxy):
    """There the browser sends no Sec-Fetch-Site, and the Origin is neither the Host nor an allowed one."""
    base = proxy[0].replace("127.0.0.1", "proxy.test") + "/llm"
    flags = [flag for flag in QUIET if "host-resolver-rules" not in flag]
    flags.append("--host-resolver-rules=MAP proxy.test 127.0.0.1, MAP * ~NOTFOUND")
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    with contextlib.closing(browser.browser_type.launch(executable_path=program, args=flags)) as named:
        page = named.new_page()
        page.goto(base)
        page.wait_for_selector("#key:focus")
        page.keyboard.type(KEY + "\n")
        page.wait_for_selector("#prompt:focus")
        ask(page)
        expect(page.locator(f"{ACTOR} .answer")).to_contain_text("The answer is 42.")
        assert tokenize_in_docs(page, base).json()["count"] > 0


def test_only_an_allowed_origins_page_can_read_replies_and_errors(locked, proxy, server):
    page, (origin, allowing) = locked, proxy
    page.goto(f"{origin}/other")
    body = chat_body(gen_length=2)
    assert page.evaluate(FETCH, [allowing.url + CHAT, KEY, body]) == [200, True]
    assert page.evaluate(FETCH, [allowing.url + CHAT, "wrong", body]) == [401, False]
    assert page.evaluate(FETCH, [server.url + CHAT, KEY, body]) is None
