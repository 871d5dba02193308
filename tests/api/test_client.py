"""The shared client, against a scripted server whose streams go wrong. Commands' tests cover it against a real one."""

import asyncio
import email.utils
import time

import pytest

from acdir_server.client import Client, RefusalError
from acdir_server.client.address import base_url, bearer
from acdir_server.errors import GenerationError
from tests.evaluation.harness import HANG_UP, Endpoint, refusal

EVENTS = {"content-type": "text/event-stream"}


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
        endpoint.answer = lambda body: (200, answer, EVENTS) if isinstance(answer, bytes) else answer
        return list(client.stream("completions", {})) if request.param == "blocking" else asyncio.run(concurrently())

    return read


def test_comments_and_either_line_end_are_read(stream):
    assert stream(b': waiting\n\ndata: {"a": 1}\r\n\r\ndata:{"a": 2}\n\ndata: [DONE]\n\n') == [{"a": 1}, {"a": 2}]


def test_an_event_may_span_lines_and_hold_a_unicode_line_separator(stream):
    assert stream('retry: 5\n\ndata: {"a":\ndata: "b\u2028c"}\n\ndata: [DONE]\n\n'.encode()) == [{"a": "b\u2028c"}]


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


@pytest.fixture
def pauses(endpoint, monkeypatch):
    """Post a request that always gets `answer`, and return the pauses between its tries without taking them."""
    taken, sleep = [], asyncio.sleep

    async def note(seconds):
        taken.extend([seconds] if seconds else [])
        await sleep(0)

    async def post(retries):
        async with Client(endpoint.url, retries=retries).connect(1) as server:
            monkeypatch.setattr(asyncio, "sleep", note)
            await server.post("completions", {})

    def run(answer, retries=1):
        endpoint.answer = lambda body: answer
        with pytest.raises(GenerationError):
            asyncio.run(post(retries))
        return taken

    return run


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry_after_ms": "1500", "retry_after": "9"}, 1.5),
        ({"retry_after_ms": "soon", "retry_after": "2.5"}, 2.5),
        ({"retry_after": "110"}, 110),
        *(({"retry_after": each}, 0.375) for each in ("0", "-1", "nan", "soon", "Thu, 01 Jan 1970 00:00:00 GMT")),
    ],
)
def test_a_retry_waits_as_long_as_the_server_asks(pauses, headers, seconds):
    [pause] = pauses(refusal(429, "Busy.", **headers))
    assert seconds <= pause <= seconds * 4 / 3


def test_a_retry_waits_for_a_date(pauses):
    [pause] = pauses(refusal(503, "Busy.", retry_after=email.utils.formatdate(time.time() + 400, usegmt=True)))
    assert 300 < pause <= 500


def test_pauses_double_up_to_a_minute_and_are_spread(pauses):
    taken = pauses(HANG_UP, retries=10)
    longest = [min(0.5 * 2**number, 60) for number in range(10)]
    assert all(0.75 * most <= pause <= most for pause, most in zip(taken, longest, strict=True))
    assert len(set(taken)) == 10


@pytest.mark.parametrize(
    ("status", "headers", "retries"),
    [
        (409, {}, 1),
        (400, {}, 0),
        (400, {"x_should_retry": "true"}, 1),
        (500, {"x_should_retry": "false"}, 0),
        (429, {"retry_after": "86400"}, 0),
    ],
)
def test_which_refusals_are_tried_again(pauses, status, headers, retries):
    assert len(pauses(refusal(status, "No.", **headers))) == retries


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        *((each, True) for each in ("localhost:1", "127.0.0.2", "[::1]:5", "0.0.0.0:5", "https://OWN.test:443/x/v1")),
        *((each, False) for each in ("https://other.test", "http://own.test", "https://own.test:8443")),
        *((each, False) for each in ("localhost.other.test", "127.0.0.1.other.test", "https://own.test@other.test")),
    ],
)
def test_the_key_in_the_environment_goes_only_to_ones_own_server(monkeypatch, url, is_sent):
    monkeypatch.setenv("ACDIR_API_KEY", "own")
    monkeypatch.setenv("ACDIR_URL", "https://own.test/v1")
    assert bearer(base_url(url)) == ({"Authorization": "Bearer own"} if is_sent else {})
    assert bearer(base_url(url), "given") == {"Authorization": "Bearer given"}


def test_a_request_to_loopback_passes_no_proxy(endpoint, monkeypatch):
    with Endpoint() as proxy:
        monkeypatch.setenv("http_proxy", proxy.root)
        monkeypatch.setenv("no_proxy", "")
        assert Client(endpoint.url).model_card() == {"id": "other"}


def test_routes_keep_a_proxys_prefix():
    client = Client("example.test/llm/v1/")
    assert [client.url_of(route).path for route in ("models", "/health")] == ["/llm/v1/models", "/llm/health"]
