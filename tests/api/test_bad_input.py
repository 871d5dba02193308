"""Limits, and bodies that no client should send. None gives a 500."""

import asyncio
import http.client
import json
import socket
import threading
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import ClientDisconnect, Request

from acdir_server.api import bodies
from acdir_server.api.chat import ChatRequest
from acdir_server.api.completions import CompletionRequest
from acdir_server.api.errors import ApiError
from acdir_server.api.options import ServerOptions
from acdir_server.api.reply_size import estimate_reply_bytes
from acdir_server.api.request_parser import RequestParser
from acdir_server.api.wire import encode_in_pieces
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import OverloadedError
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from tests.api.harness import CHAT, COMPLETIONS, LOGLIKELIHOOD, chat_body, error_of, read_reply, text_of, wait_for

MIB = 2**20
HELLO = [{"role": "user", "content": "a"}]
TINY = {"gen_length": 1, "remask_method": "actor_only"}


def nested(depth):
    return [nested(depth - 1)] if depth > 1 else []


def request_with(body, more_body=False):
    """A request, and the queue of what its client sends."""
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body, "more_body": more_body})
    return Request({"type": "http", "headers": []}, messages.get), messages


@pytest.fixture(scope="module")
def parser():
    return RequestParser(Planner(EngineConfig(EngineOptions())), ServerOptions())


@pytest.fixture(scope="module")
def server(tiny_server):
    return tiny_server


@pytest.fixture(scope="module")
def context(server):
    return server.http.get("/v1/models").json()["data"][0]["max_model_len"]


@pytest.mark.parametrize(
    ("flag", "limit", "fields"),
    [
        ("max_json_depth", 64, lambda count: {"metadata": nested(count - 1)}),
        ("max_messages", 1024, lambda count: {"messages": [{"role": "user"}] * (count - 1) + HELLO}),
        ("max_n", 128, lambda count: {"n": count}),
        ("max_stop_strings", 64, lambda count: {"stop": [f"stop {each}" for each in range(count)]}),
        ("max_stop_chars", 4096, lambda count: {"stop": "s" * count}),
        ("max_logit_biases", 1024, lambda count: {"logit_bias": dict.fromkeys(range(count), 1)}),
        ("max_prompts", 256, lambda count: {"prompt": ["a"] * count}),
    ],
)
def test_a_limit_admits_its_value_and_names_itself_beyond(server, flag, limit, fields):
    path, base = (COMPLETIONS, TINY) if flag == "max_prompts" else (CHAT, chat_body("a", **TINY, flatten_messages=True))
    assert server.ask(path, base | fields(limit))["choices"]
    message = error_of(server.post(path, base | fields(limit + 1)))["message"]
    assert f"--{flag}" in message and str(limit) in message


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, LOGLIKELIHOOD, "/tokenize", "/detokenize"])
def test_every_list_and_object_is_counted_before_it_is_validated(server, path):
    for fields in (
        {"stop_token_ids": [-1] * 20_000},
        {"structured_outputs": dict.fromkeys(range(20_000), 0)},
        {"messages": [{"role": "user", "content": [None] * 20_000}]},
        {"items": [{"context": [0.5] * 20_000}]},
        {"metadata": [[0] * 1000] * 100},
        dict.fromkeys(range(20_000), None),
    ):
        assert error_of(server.post(path, {"prompt": "a"} | fields))["code"] == "limit_exceeded"


@pytest.mark.parametrize("entry", [b'"xy",', b"[],", b'{"a":0},'])
def test_millions_of_entries_are_refused_before_they_are_built(parser, entry):
    async def read():
        return await parser.read(request_with(b'{"stop_token_ids":[%b0]}' % (entry * 10**6))[0], dict)

    tracemalloc.start()
    with pytest.raises(ApiError, match="entries in all"):
        asyncio.run(read())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(entry) * 10**6  # A few copies of the body. Its parsed form takes 12 to 30 times its size.


def test_token_ids_and_brackets_in_text_are_not_counted(parser):
    async def read(body):
        return await parser.read(request_with(json.dumps(body).encode())[0], dict)

    for body in (
        {"prompt": [[5] * 20_000] * 8, "logit_bias": dict.fromkeys(map(str, range(1024)), 1)},
        {"items": [{"context": [5] * 100, "continuation": [6] * 20}] * 1024},
        {"tokens": [5] * 100_000},
        {"prompt": '{"a": [\\' * 100_000},
    ):
        assert asyncio.run(read(body)) == body


def test_waiting_bodies_are_bounded_and_those_of_departed_clients_are_dropped(parser):
    release, parsed, large = threading.Event(), [], b"{}".ljust(8 * MIB)

    def work(data):
        parsed.append(data)
        return release.wait(60)

    async def run():
        clients = [request_with(large) for _ in range(20)]
        reads = [asyncio.ensure_future(parser.read(request, work)) for request, _ in clients]
        await asyncio.wait(reads[-1:])
        assert await parser.read(request_with(b'{"a": 1}')[0], dict) == {"a": 1}
        for _, messages in clients:
            messages.put_nowait({"type": "http.disconnect"})
        errors = await asyncio.gather(*reads, return_exceptions=True)
        assert [type(each) for each in errors] == [ClientDisconnect] * 16 + [OverloadedError] * 4
        release.set()
        assert await parser.read(request_with(large)[0], dict) == {}

    asyncio.run(run())
    assert len(parsed) <= 1


def test_a_body_that_stops_coming_gives_up_its_room(parser, monkeypatch):
    async def read():
        await parser.read(request_with(b"{", more_body=True)[0], dict)

    monkeypatch.setattr(bodies, "_SILENCE_S", 0.01)
    with pytest.raises(ApiError, match="No more of the body"):
        asyncio.run(read())


def test_more_choices_than_may_ever_wait_is_no_reason_to_retry(server):
    error = error_of(server.post(COMPLETIONS, {"prompt": ["a"] * 33, "n": 128}))
    assert "4096" in error["message"] and "--max_waiting_sequences" in error["message"]


def test_the_body_limit_with_a_length_and_without(server):
    body = json.dumps(chat_body(**TINY)).encode().ljust(8 * MIB)
    assert server.http.post(CHAT, content=body).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        assert "--max_body_bytes" in error_of(server.http.post(CHAT, content=content), 413)["message"]


@pytest.mark.parametrize(("path", "body"), [("/tokenize", b'{"prompt": "a"}'), ("/detokenize", b'{"tokens": [5]}')])
def test_the_tokenizers_routes_have_a_lower_limit(server, path, body):
    assert server.http.post(path, content=body.ljust(MIB)).status_code == 200
    assert "--max_tokenize_bytes" in error_of(server.http.post(path, content=body.ljust(MIB + 1)), 413)["message"]


def test_a_client_that_sends_all_before_it_reads_still_gets_the_413(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", CHAT, b" " * 40 * MIB, {"connection": "close"})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_declared_length_is_refused_before_any_of_it_arrives(server):
    with server.pending({}, missing_bytes=2**40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    "sent",
    [b"hello\r\n\r\n", b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n"],
    ids=["line", "chunk"],
)
def test_broken_http_gets_openais_shape_too(server, sent):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(sent)
        status, text = read_reply(connection)
    assert status == 400 and "HTTP" in json.loads(text)["error"]["message"]


@pytest.mark.parametrize("field", ["steps", "block_steps"])
def test_steps_go_up_to_the_context(server, context, field):
    assert server.choice(gen_length=4, remask_method="actor_only", **{field: context})["acdir"]["forward_passes"] <= 4
    assert error_of(server.post(CHAT, chat_body(**{field: context + 1})))["param"] == field


def test_a_prompt_must_leave_room_for_one_token(server, context):
    assert (
        server.complete([5] * (context - 1), max_tokens=99, remask_method="none")["choices"][0]["acdir"]["gen_length"]
        == 1
    )
    for body in ({"prompt": [5] * context}, {"prompt": "a", "gen_length": context}, {"prompt": "1 " * context}):
        assert error_of(server.post(COMPLETIONS, body))["code"] == "context_length_exceeded"


@pytest.mark.parametrize("text", ["word 123 ", " " * 9])
def test_oversized_prompts_are_refused_without_stalling_others(text, monkeypatch):
    config = EngineConfig(EngineOptions())
    parser, encode = RequestParser(Planner(config), ServerOptions()), config.tokenizer.encode
    huge = chat_body(text * (7 * MIB // 9) + "?", use_chat_template=False)
    small_is_done, tokenised = threading.Event(), []

    def slow_encode(piece, *more):
        if text * 9 in piece:
            small_is_done.wait(120)
            tokenised.append(len(piece))
        return encode(piece, *more)

    def plan(body):
        request, _ = request_with(json.dumps(body).encode())
        return asyncio.ensure_future(parser.plan(request, ChatRequest, 0))

    async def run():
        refusals = [plan(huge) for _ in range(4)]
        await plan(chat_body(**TINY))
        assert not tokenised
        small_is_done.set()
        return await asyncio.gather(*refusals, return_exceptions=True)

    monkeypatch.setattr(config.tokenizer, "encode", slow_encode)
    assert {error.code for error in asyncio.run(run())} == {"context_length_exceeded"}
    assert 0 < sum(tokenised) / 4 < MIB / 4


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("stop", {"stop": [chr(0x1F600 + each) * 4096 for each in range(64)]}),
        ("top_logprobs", {"gen_length": 512, "steps": 1, "logprobs": 20}),
        ("trace", {"prompt": ["a"] * 8, "gen_length": 512, "steps": 1, "trace": True}),
        ("logit_bias", {"prompt": ["a"] * 32, "logit_bias": dict.fromkeys(range(1024), 1.5)}),
        ("allowed_token_ids", {"prompt": ["a"] * 32, "allowed_token_ids": [5] * 16000}),
        ("echo", {"prompt": ["🙂" * 900] * 32, "echo": True}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_product_of_allowed_values_is_refused_before_any_work(server, param, fields, stream):
    passes = server.health()["passes"]
    error = error_of(server.post(COMPLETIONS, {"prompt": "a", "n": 128, "stream": stream, **TINY, **fields}))
    assert (error["param"], error["code"]) == (param, "limit_exceeded") and "--max_reply_bytes" in error["message"]
    assert server.health()["passes"] == passes


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stop": ["🙂" * 4096] * 4},
        {"logprobs": 20},
        {"trace": True},
        {"trace": True, "remask_method": "random", "remask_rate": 1},
        pytest.param({"prompt": [[5] * 2000], "echo": True}, marks=pytest.mark.slow),
    ],
    ids=lambda fields: "+".join(fields),
)
def test_the_estimate_of_a_reply_is_near_its_size(server, fields):
    data = {"prompt": "a", "n": 2, "gen_length": 64, "ignore_eos": True, "remask_method": "actor_only", **fields}
    body = CompletionRequest.model_validate(data)
    jobs = Planner(EngineConfig(EngineOptions())).jobs(body.inputs(), body.settings())
    assert 0.2 < len(server.post(COMPLETIONS, data).content) / sum(estimate_reply_bytes(body, jobs).values()) < 2


def containers(inner):
    repeated = st.builds(lambda item, count: [item] * count, inner, st.sampled_from([0, 1, 32, 33, 64]))
    return st.dictionaries(st.text(max_size=2), inner | repeated.filter(lambda it: len(str(it)) < 9999), max_size=3)


@given(st.recursive(st.none() | st.floats(0, 1) | st.text(max_size=3), containers, max_leaves=9))
def test_content_encoded_in_pieces_is_the_same_json(content):
    whole = json.dumps({"choices": [content, content], "none": []}, separators=(",", ":")).encode()
    assert encode_in_pieces({"choices": iter([content, content]), "none": iter([])}) == whole


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"model=a&prompt=b",
        b"\xff\xfe\xfd",
        b'{"prompt": "\xed\xa0\x80"}',
        b'{"prompt": "a\x00"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": -Infinity}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "max_tokens": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b'{"prompt": "a", "cfg_scale": ' + b"9" * 400 + b"}",
        b'{"prompt": "a", "count_logit_bias": "nan,0,0"}',
        b'{"prompt": "a", "logit_bias": {"' + b"x" * 100_000 + b'": 1}}',
        b"[" * 100_000,
        json.dumps({"prompt": "a", **{f"x{each}": 1 for each in range(10_000)}}).encode(),
    ],
    ids=lambda body: repr(body[:40]),
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_malformed_bodies(server, path, body):
    response = server.http.post(path, content=body)
    assert error_of(response)["type"] == "invalid_request_error" and len(response.content) < 2000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(server, encoding):
    response = server.http.post(CHAT, content=json.dumps(chat_body(max_tokens=8)).encode(encoding))
    assert text_of(response.json()["choices"][0]) == text_of(server.choice(max_tokens=8))


@pytest.mark.parametrize(
    ("given", "read"),
    [("a\ud800", "a\ufffd"), ("\udc00\ud800🙂", "\ufffd\ufffd🙂"), ("\\ud800\0", "\\ud800\0")],
    ids=["lone", "reversed", "escaped"],
)
def test_a_lone_surrogate_is_read_as_a_replacement_character(server, given, read):
    assert server.complete(given, echo=True, stop=given, **TINY)["choices"][0]["text"].startswith(read)
    assert server.chat(given, model=given, user=given, **{given: given}, **TINY)["choices"]


atoms = st.sampled_from(
    [None, True, False, 0, -1, 1, 2, 20, 2**31 - 1, 2**63, -(2**63), 2**64, 10**40, 0.5, 1e-45, 1e-320, 100.0, 1e308]
) | st.sampled_from(["", "1", "\0", "\ud800", "a\nb", "nan", "<|mdm_mask|>", "dual_cache", "random", "1e9,-1e9,0"])
values = atoms | st.lists(atoms, max_size=3) | st.dictionaries(st.sampled_from(["1", "role", "type", ""]), atoms)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from([(CHAT, ChatRequest), (COMPLETIONS, CompletionRequest)]), st.data())
def test_any_value_in_any_field(server, route, data):
    path, model = route
    names = st.sampled_from([*model.model_fields, "tools", "best_of", "response_format"])
    base = {"messages": HELLO, "prompt": "a", "gen_length": 4, "temperature": 1}
    response = server.post(path, base | data.draw(st.dictionaries(names, values, min_size=1, max_size=2)))
    if response.status_code == 200:
        assert "event: error" not in response.text and "NaN" not in response.text and "Infinity" not in response.text
    else:
        error_of(response)


def test_wrong_routes_and_methods_have_openais_shape(server):
    assert "/v1" in error_of(server.post("/chat/completions", chat_body()), 404)["message"]
    response = server.http.get(CHAT)
    assert "POST" in error_of(response, 405)["message"] and response.headers["allow"] == "POST"


def test_repeated_errors_collapse_in_the_log_and_cannot_forge_a_line(server):
    for _ in range(50):
        error_of(server.post(CHAT, chat_body(logit_bias={"again\nFORGED": 1})))
    last = server.choice(**TINY)["acdir"]["request_id"]
    wait_for(lambda: last in server.log())
    assert server.log().count("FORGED") == 1 and "\nFORGED" not in server.log()
