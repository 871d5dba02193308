"""Hang-ups, slow readers, overload, and faults in the engine."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api import faulty
from tests.api.harness import (
    CHAT,
    COMPLETIONS,
    Server,
    chat_body,
    data_of,
    error_of,
    read_reply,
    text_of,
    tiny_flags,
    wait_for,
)

BATCH, WAITING = 4, 130
PLAIN = {"remask_method": "actor_only", "ignore_eos": True}
SHORT = {"gen_length": 8, **PLAIN}
# Thousands of cheap passes: it outlasts any test, unless it is stopped.
ENDLESS = {"gen_length": 3000, "block_length": 4, "block_steps": 4, "llada_fast_mode": "truncate_future", **PLAIN}


def faulty_server(folder, *flags):
    return Server(folder, *tiny_flags(folder), *flags, module="tests.api.faulty", env={faulty.FOLDER_VARIABLE: folder})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--max_batch_size", BATCH, "--max_waiting_sequences", WAITING, "--stream_keepalive_s", 0.05]
    with faulty_server(tmp_path_factory.mktemp("faulty"), *flags) as running:
        yield running


@pytest.fixture
def mark(server):
    """Tells this test's rows from the others', and checks that it leaks no slot."""
    known = len(server.rows())
    yield lambda count: wait_for(lambda: len(rows := server.rows()[known:]) >= count and rows)
    server.wait_idle()


@contextlib.contextmanager
def held(server, **fields):
    """The engine stands still inside a pass of this request, whose socket this yields."""
    flag = server.folder / "held"
    with server.pending(chat_body(**{**SHORT, **fields}, seed=faulty.HELD)) as connection:
        wait_for(flag.exists)
        try:
            yield connection, flag.unlink
        finally:
            flag.unlink(missing_ok=True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_its_slots_within_one_step(server, mark, stream):
    with held(server, gen_length=64, llada_fast_mode="dual_cache", stream=stream, n=BATCH + 2) as (connection, _):
        assert server.health()["cache_tokens_used"] > 0
        connection.close()
        for _ in range(3):  # Each is a turn of the server's loop, which by then has seen the hang-up.
            server.health()
    rows = mark(BATCH + 2)
    assert [row["status"] for row in rows] == ["cancelled"] * (BATCH + 2)
    assert max(row["forward_passes"] for row in rows) == faulty.HELD_PASS


def test_a_hang_up_in_the_middle_of_a_body_is_quiet(server, mark):
    with server.pending(chat_body(), missing_bytes=10):
        server.health()
    server.chat(**SHORT)
    assert len(mark(1)) == 1 and "ClientDisconnect" not in server.log()


def test_a_waiting_stream_gets_comments(server, mark):
    with held(server, stream=True) as (connection, release):
        time.sleep(0.3)
        release()
        _, text = read_reply(connection)
    assert "\n\n: waiting\n\n" in text and data_of(text)[-1] == "[DONE]"


@pytest.mark.slow
def test_a_slow_reader_holds_nobody_up_and_loses_nothing(server, mark):
    # Over 10 MB, more than the sockets' buffers hold.
    fields = {"gen_length": 64, "steps": 2, "logprobs": True, "top_logprobs": 20, "n": 128, **PLAIN}
    with server.pending(chat_body("a", **fields, stream=True)) as connection:
        assert {row["status"] for row in mark(128)} == {"ok"}
        assert server.choice(**SHORT)["finish_reason"]
        _, text = read_reply(connection)
    assert len(text) > 8e6 and text.count('"acdir":') == 128 and text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a", "gen_length": 128, "block_length": 128, "logprobs": 20},
        {"prompt": "🙂" * 99, "echo": True, "n": 40},
    ],
    ids=["logprobs", "echo"],
)
def test_others_are_served_while_a_large_reply_is_rendered(server, mark, fields, stream):
    flag = server.folder / "held"
    with server.pending(
        {**SHORT, "steps": 1, **fields, "seed": faulty.HELD_REPLY, "stream": stream}, COMPLETIONS
    ) as large:
        wait_for(flag.exists)
        assert server.choice(**SHORT)["finish_reason"]
        flag.unlink()
        assert read_reply(large)[0] == 200


def test_long_requests_in_every_slot_do_not_starve_a_short_one(server, mark):
    with server.pending(chat_body("a", **ENDLESS, n=BATCH)):
        server.wait_until(running=BATCH)
        assert server.choice(**SHORT)["acdir"]["status"] == "ok"
        assert len(mark(1)) == 1


def test_a_wide_request_does_not_starve_a_later_one(server, mark):
    with held(server, n=40) as (wide, release), server.pending(chat_body(**SHORT, seed=-5)) as later:
        server.wait_until(waiting=40 - BATCH + 1)
        release()
        assert read_reply(later)[0] == read_reply(wide)[0] == 200
    assert [row["seed"] for row in mark(41)].index(-5) < 3 * BATCH


def test_a_flood_of_short_requests_does_not_starve_a_long_one(server, mark):
    with ThreadPoolExecutor(3 * BATCH + 1) as threads:

        def flood():
            while not long.done():
                server.chat("a", gen_length=2, **PLAIN)

        # Its prompt is a few hundred tokens, and it starts once the queue is full of short ones.
        long = threads.submit(lambda: mark(20) and server.choice("1 + " * 150, gen_length=32, **PLAIN))
        floods = [threads.submit(flood) for _ in range(3 * BATCH)]
        assert long.result(60)["acdir"]["completion_tokens"] == 32
        assert [each.result() for each in floods] == [None] * len(floods)


def test_past_the_waiting_limit_comes_429_with_retry_after(server, mark):
    filling = {"prompt": ["a", "b"], "n": WAITING // 2, "gen_length": 1, **PLAIN}
    with held(server) as (first, release), server.pending(filling, COMPLETIONS) as second:
        server.wait_until(waiting=WAITING)
        response = server.post(CHAT, chat_body())
        assert "--max_waiting_sequences" in error_of(response, 429)["message"]
        assert int(response.headers["retry-after"]) >= 1 and "x-should-retry" not in response.headers
        release()
        assert read_reply(first)[0] == read_reply(second)[0] == 200
    assert len(mark(1 + WAITING)) == 1 + WAITING and server.chat(**SHORT)


@pytest.mark.parametrize("mode", ["full_window", "dual_cache"])
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (chat_body(f"Tom has {faulty.POISON} apples."), "NaN"),
        (chat_body(seed=faulty.NEVER_FITS), "memory"),
        (chat_body(seed=faulty.FITS_ALONE), None),
    ],
    ids=["nan", "too large", "fits alone"],
)
def test_one_requests_fault_never_fails_its_neighbours(server, mark, fault, told, mode):
    fields = {"gen_length": 16, "llada_fast_mode": mode, "ignore_eos": True}
    alone = text_of(server.choice(**fields))
    with (
        held(server, **fields, remask_method=None) as (neighbour, release),
        server.pending(fault | fields) as plain,
        server.pending(fault | fields | {"stream": True}) as streamed,
    ):
        server.wait_until(waiting=2)
        release()
        (status, text), (_, events) = read_reply(plain), read_reply(streamed)
        assert text_of(json.loads(read_reply(neighbour)[1])["choices"][0]) == alone
    if told:
        assert status == 500 and told in json.loads(text)["error"]["message"]
        assert "event: error\n" in events and told in data_of(events)[-1]["error"]["message"] and "[DONE]" not in events
    else:
        assert status == 200 and data_of(events)[-1] == "[DONE]"
    assert sorted(row["status"] for row in mark(4)) == ["failed" if told else "ok"] * 2 + ["ok"] * 2
    assert text_of(server.choice(**fields)) == alone


def test_a_request_that_no_cache_could_hold_is_no_reason_to_retry(server, mark):
    response = server.post(CHAT, chat_body(gen_length=faulty.CACHE_TOKENS, llada_fast_mode="dual_cache"))
    error = error_of(response)
    assert error["code"] == "limit_exceeded" and "full_window" in error["message"]
    assert response.headers["x-should-retry"] == "false" and [row["status"] for row in mark(1)] == ["failed"]


def test_a_failed_choice_ends_the_rest_of_its_request(server, mark):
    error_of(server.post(CHAT, chat_body(**ENDLESS, n=2, seed=faulty.NEVER_FITS - 1)), 500)
    assert sorted(row["status"] for row in mark(2)) == ["cancelled", "failed"]


@pytest.mark.slow
def test_an_engine_that_cannot_go_on_fails_its_requests_and_health_and_exits(tmp_path):
    with (
        faulty_server(tmp_path) as server,
        server.pending(chat_body(**ENDLESS)) as plain,
        server.pending(chat_body(**ENDLESS, stream=True)) as streamed,
        server.pending(chat_body(), missing_bytes=1),
    ):
        server.wait_until(running=2)
        assert error_of(server.post(CHAT, chat_body(seed=faulty.KILLS_THE_DEVICE)), 503)["code"] == "engine_stopped"
        error_of(server.http.get("/health"), 503)
        error_of(server.post(CHAT, chat_body()), 503)
        assert read_reply(plain)[0] == 503 and "error" in data_of(read_reply(streamed)[1])[-1]
        assert server.process.wait(20) == 1
    assert [row["status"] for row in server.rows()] == ["failed"] * 3 and "launch failure" in server.log()


@pytest.mark.slow
def test_a_pass_that_hangs_fails_the_engine_too_and_idleness_does_not(tmp_path):
    with faulty_server(tmp_path, "--stall_timeout_s", 3) as server:
        time.sleep(3.5)
        with held(server) as (hung, _), server.pending(chat_body(stream=True)) as waiting:
            status, text = read_reply(hung)
            assert status == 503 and "--stall_timeout_s" in text and "error" in data_of(read_reply(waiting)[1])[-1]
            assert server.process.wait(20) == 1
    assert [row["status"] for row in server.rows()] == ["failed"] * 2


@pytest.mark.slow
def test_sigterm_drains_and_loses_no_row(tmp_path):
    with (
        faulty_server(tmp_path, "--max_batch_size", 1) as server,
        held(server, stream=True) as (running, release),
        server.pending(chat_body(**SHORT, n=3)) as waiting,
    ):
        server.wait_until(waiting=3)
        server.process.terminate()
        wait_for(lambda: "4 sequences" in server.log())
        with pytest.raises(httpx.TransportError):
            wait_for(lambda: not server.health())
        release()
        assert data_of(read_reply(running)[1])[-1] == "[DONE]" and read_reply(waiting)[0] == 200
        assert server.process.wait(20) == 0
    assert [row["status"] for row in server.rows()] == ["ok"] * 4 and "Traceback" not in server.log()


@pytest.mark.parametrize("flags", [["--drain_timeout_s", 0.1], []], ids=["time-out", "second signal"])
@pytest.mark.slow
def test_a_drain_that_is_cut_short_still_loses_no_row(tmp_path, flags):
    with faulty_server(tmp_path, *flags) as server, server.pending(chat_body(**ENDLESS, n=2)) as connection:
        server.wait_until(running=2)
        server.process.send_signal(signal.SIGINT)
        if not flags:
            wait_for(lambda: "2 sequences" in server.log())
            server.process.send_signal(signal.SIGINT)
        status, text = read_reply(connection)
        assert status == 503 and "shutting down" in text and server.process.wait(20) == 0
    assert [row["status"] for row in server.rows()] == ["cancelled"] * 2 and "Traceback" not in server.log()
