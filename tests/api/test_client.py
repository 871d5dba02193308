"""The shared client, against a scripted server whose streams go wrong. Commands' tests cover it against a real one."""

import asyncio

import pytest

from acdir_server.client import Client, RefusalError
from acdir_server.errors import GenerationError
from tests.evaluation.harness import HANG_UP, Endpoint, refusal


@pytest.fixture(scope="module")
def endpoint():
    with Endpoint() as running:
        yield running


@pytest.fixture(params=["blocking", "concurrent"])
def stream(request, endpoint):
    client = Client(endpoint.url)

    async def concurrently():
        async with client.connect(1) as server:
            return [chunk async for chunk in server.stream("completions", {})]

    def read(answer):
        endpoint.answer = lambda body: (200, answer, {}) if isinstance(answer, bytes) else answer
        return list(client.stream("completions", {})) if request.param == "blocking" else asyncio.run(concurrently())

    return read


def test_comments_and_either_line_end_are_read(stream):
    assert stream(b': waiting\n\ndata: {"a": 1}\r\n\r\ndata:{"a": 2}\n\ndata: [DONE]\n\n') == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (b'data: {"a": 1}\n\n', "ended early"),
        (b'data: {"a": \n\n', "broke off"),
        (b"data: 5\n\ndata: [DONE]\n\n", "no JSON object"),
        (b'event: error\ndata: {"error": {"message": "NaN \\u001b[2J"}}\n\n', "failed: NaN [^\x1b]"),
        (HANG_UP, "broke off"),
    ],
)
def test_a_stream_that_does_not_end_well_raises(stream, answer, told):
    with pytest.raises(GenerationError, match=told):
        stream(answer)


def test_a_refusal_tells_its_kind(stream):
    with pytest.raises(RefusalError, match="status 400, The maximum context length") as caught:
        stream(refusal(400, "The maximum context length is 8."))
    assert caught.value.is_bad_request and caught.value.exceeds_context


def test_routes_keep_a_proxys_prefix():
    client = Client("example.test/llm/v1/")
    assert [client.url_of(route).path for route in ("models", "/health")] == ["/llm/v1/models", "/llm/health"]
