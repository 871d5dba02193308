"""Host and Origin checks, CORS and a path prefix. tests/playground tries them in a browser, behind a real proxy."""

import json

import httpx
import pytest
from pydantic import ValidationError
from starlette.datastructures import Headers

from acdir_server.api.browsers import OWN_PAGE_HEADER, BrowserChecks
from acdir_server.api.options import ServerOptions
from tests.api.harness import CHAT, Server, chat_body, error_of

ORIGIN = "http://localhost:24519"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}


def post(server, **headers):
    """As a form or a `no-cors` fetch sends it, which needs no preflight."""
    headers = {name.replace("_", "-"): value.format(port=server.port) for name, value in headers.items()}
    body = json.dumps(chat_body(gen_length=1))
    return server.http.post(CHAT, content=body, headers={"content-type": "text/plain", **headers})


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "https://other.example", "content_type": "application/json", "sec_fetch_site": "cross-site"},
        {"origin": "https://other.example", "x_forwarded_host": "other.example"},
        {"origin": "http://127.0.0.1:1", "sec_fetch_site": "same-site"},
        {"origin": "http://127.0.0.1:{port}.other.example"},
        {"origin": "null"},
        {"origin": ""},
    ],
)
def test_a_post_from_another_origin_is_refused_and_runs_nothing(server, headers):
    before = len(server.rows())
    error = error_of(post(server, **headers), 403)
    assert error["code"] == "origin_not_allowed" and "--allowed_origins" in error["message"]
    assert len(server.rows()) == before


@pytest.mark.parametrize(
    "host", ["other.example", "other.example:{port}", "localhost.other.example", "127.0.0.1.other.example", "["]
)
def test_a_foreign_host_gets_nothing_but_the_bare_health(server, host):
    rebound = post(server, host=host, origin=f"http://{host}", sec_fetch_site="same-origin")
    assert error_of(rebound, 403)["code"] == "host_not_allowed" and "--allowed_hosts" in rebound.text
    headers = {"host": host.format(port=server.port)}
    for path in ("/", "/docs", "/v1/models", "/metrics", "/playground/about"):
        assert error_of(server.http.get(path, headers=headers), 403)
    assert server.http.get("/health", headers=headers).json() == {"status": "ok"}


@pytest.mark.parametrize(
    "headers",
    [
        {"content_type": "application/x-www-form-urlencoded"},  # As `curl -d` sends it.
        {"origin": "http://127.0.0.1:{port}"},
        {"host": "LocalHost:8000", "origin": "http://localhost:8000"},  # Through a tunnel.
        {"host": "[::1]:{port}", "origin": "http://[::1]:{port}"},
        *({"host": host} for host in ("localhost.", "llm.localhost", "0.0.0.0:1", "host.docker.internal:1")),
        {"origin": "https://proxy.example", "sec_fetch_site": "same-origin"},
        {"origin": "http://proxy.example", OWN_PAGE_HEADER: "1"},
    ],
)
def test_programs_and_the_servers_own_pages_pass(server, headers):
    assert post(server, **headers).status_code == 200


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, False),
        ({"allowed_origins": ["*"]}, False),
        ({"allowed_origins": ["https://llm.example"]}, True),
        ({"allowed_hosts": ["a.example,LLM.example"]}, True),
        ({"host": "llm.example"}, True),
        ({"api_key": "k"}, True),
        ({"allow_unauthenticated": True}, True),
        ({"api_key": "k", "allowed_hosts": ["a.example"]}, False),
        ({"allow_unauthenticated": True, "allowed_hosts": ["localhost"]}, False),
    ],
)
def test_the_flags_that_allow_a_host(options, allowed):
    refusal = BrowserChecks(ServerOptions(**options)).host_refusal(Headers({"host": "llm.example:8443"}))
    assert (refusal is None) == allowed


def test_a_star_allows_every_origin():
    assert not BrowserChecks(ServerOptions(allowed_origins=["*"])).origin_refusal("POST", Headers({"origin": "null"}))


def test_cors_is_off_by_default(server):
    response = server.http.options(CHAT, headers={"origin": ORIGIN, **PREFLIGHT})
    assert response.status_code == 405 and "access-control-allow-origin" not in response.headers


@pytest.mark.slow
def test_an_allowed_origin_under_a_prefix_with_a_key(tmp_path):
    flags = ["--allowed_origins", f"{ORIGIN}/", "--root_path", "llm/", "--api_key", "k"]
    with Server(tmp_path, *flags, key="k") as server, httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for origin, allowed in ((ORIGIN, ORIGIN), ("http://localhost:1", None)):
            response = stranger.options(CHAT, headers={"origin": origin, **PREFLIGHT})
            assert response.headers.get("access-control-allow-origin") == allowed
            assert response.is_success == bool(allowed)
            assert post(server, origin=origin, host="llm.example").status_code == (200 if allowed else 403)
        for prefix in ("", "/llm"):  # A proxy may strip it or not.
            refused = stranger.post(prefix + CHAT, headers={"origin": ORIGIN})
            assert error_of(refused, 401) and refused.headers["access-control-allow-origin"] == ORIGIN
            assert server.ask(prefix + CHAT, chat_body(gen_length=1))["choices"]
            assert '"/llm/openapi.json"' in stranger.get(f"{prefix}/docs").text
            assert stranger.get(f"{prefix}/health").json() == {"status": "ok"}
        assert stranger.get("/llm").headers["location"] == "/llm/"
        assert {stranger.get(path).status_code for path in ("/llmhealth", "/llm/llm/health", "/llm/metrics")} == {401}


@pytest.mark.slow
def test_every_example_in_the_description_works(server):
    description = server.http.get("/openapi.json").json()
    posts = {path: methods["post"] for path, methods in description["paths"].items() if "post" in methods}
    assert len(posts) >= 4
    for path, operation in posts.items():
        name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        assert server.ask(path, description["components"]["schemas"][name]["examples"][0])


def test_origins_are_spelt_as_browsers_send_them():
    given = ["HTTPS://Example.org:443/,http://a:8080", "*"]
    assert ServerOptions(allowed_origins=given).allowed_origins == ["https://example.org", "http://a:8080", "*"]


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_origins": ["localhost:3000"]},
        {"allowed_origins": ["http://a/page"]},
        {"root_path": "http://host/llm"},
        {"root_path": "/v1"},
        {"allowed_hosts": ["*"]},
        {"allowed_hosts": ["http://llm.example"]},
    ],
)
def test_an_origin_or_prefix_that_could_never_match_is_refused(options):
    with pytest.raises(ValidationError):
        ServerOptions(**options)
