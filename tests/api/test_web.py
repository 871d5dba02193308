"""CORS and a path prefix. tests/playground tries both in a browser, behind a real proxy."""

import httpx
import pytest
from pydantic import ValidationError

from acdir_server.api.options import ServerOptions
from tests.api.harness import CHAT, Server, chat_body, error_of

ORIGIN = "http://localhost:24519"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}


def test_cors_is_off_by_default(server):
    response = server.http.options(CHAT, headers={"origin": ORIGIN, **PREFLIGHT})
    assert response.status_code == 405 and "access-control-allow-origin" not in response.headers


def test_an_allowed_origin_under_a_prefix_with_a_key(tmp_path):
    flags = ["--allowed_origins", f"{ORIGIN}/", "--root_path", "llm/", "--api_key", "k"]
    with Server(tmp_path, *flags, key="k") as server, httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for origin, allowed in ((ORIGIN, ORIGIN), ("http://localhost:1", None)):
            response = stranger.options(CHAT, headers={"origin": origin, **PREFLIGHT})
            assert response.headers.get("access-control-allow-origin") == allowed
            assert response.is_success == bool(allowed)
        for prefix in ("", "/llm"):  # A proxy may strip it or not.
            refused = stranger.post(prefix + CHAT, headers={"origin": ORIGIN})
            assert error_of(refused, 401) and refused.headers["access-control-allow-origin"] == ORIGIN
            assert server.ask(prefix + CHAT, chat_body(gen_length=1))["choices"]
            assert '"/llm/openapi.json"' in stranger.get(f"{prefix}/docs").text
            assert stranger.get(f"{prefix}/health").json() == {"status": "ok"}
        assert stranger.get("/llm").headers["location"] == "/llm/"
        assert {stranger.get(path).status_code for path in ("/llmhealth", "/llm/llm/health", "/llm/metrics")} == {401}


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
    ],
)
def test_an_origin_or_prefix_that_could_never_match_is_refused(options):
    with pytest.raises(ValidationError):
        ServerOptions(**options)
