"""What load balancers, dashboards and tracing see: 503 while loading, the probes, request ids and histograms."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acdir_server.api.loading import answering_503
from acdir_server.api.request_ids import client_request_id
from acdir_server.client import Client
from acdir_server.version import __version__
from tests.api.harness import CHAT, COMPLETIONS, JUDGE, LOGLIKELIHOOD, Server, chat_body, error_of, wait_for

QUICK = {"gen_length": 8, "max_tries": 1}


def test_every_route_gets_503_while_loading_and_later_clients_wait():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with answering_503(listener), httpx.Client(base_url=f"http://127.0.0.1:{address[1]}", trust_env=False) as http:
            for response in (http.get("/health"), http.post(CHAT, content=b" " * 2**22)):
                assert error_of(response, 503)["code"] == "model_loading" and response.headers["retry-after"] == "1"
        with socket.create_connection(address) as client:
            client.sendall(b"later")
            listener.settimeout(10)
            with listener.accept()[0] as accepted:
                assert accepted.recv(5) == b"later"


@pytest.mark.slow
def test_a_start_in_vllms_manner_goes_from_503_to_200_without_a_lost_request(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    (template := tmp_path / "chat.jinja").write_text("{{ messages[-1].content }} =")
    (config := tmp_path / "config.yaml").write_text(f"served-model-name: mine\nchat-template: {template}\napi-key: k")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def watch():
        wait_for(is_listening)
        with httpx.Client(trust_env=False, timeout=60) as http:
            statuses = [http.get(f"{url}/ping").status_code]
            while statuses[-1] != 200:
                time.sleep(0.005)
                statuses.append(http.get(f"{url}/ping").status_code)
        return statuses

    with ThreadPoolExecutor(2) as pool:
        statuses = pool.submit(watch)
        card = pool.submit(lambda: wait_for(is_listening) and Client(url, "k").model_card())
        flags = ("acdir_server/demo/actor", "--config", config, "--port", port, "--trust-remote-code", "-tp", 1)
        with Server(tmp_path, *flags, key="k") as server:
            assert set(statuses.result()[:-1]) == {503} and card.result()["id"] == "mine"
            row = server.choice("So 12 + 30", **QUICK)["acdir"]
            assert row["prompt_tokens"] == server.ask("/tokenize", {"prompt": "So 12 + 30 ="})["count"]
            assert row["chat_template"] == str(template) and len(row["chat_template_hash"]) == 16


def test_ping_version_and_load(server):
    assert [server.http.request(method, "/ping").status_code for method in ("GET", "POST", "HEAD")] == [200] * 3
    assert server.http.get("/version").json() == {"version": __version__}
    with server.pending(chat_body(n=3, gen_length=256, steps=256, ignore_eos=True)):
        wait_for(lambda: server.http.get("/load").json() == {"server_load": 3})
    server.wait_idle()
    assert server.http.get("/load").json() == {"server_load": 0}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat_body(**QUICK)),
        (COMPLETIONS, {"prompt": "So", "stream": True, **QUICK}),
        (LOGLIKELIHOOD, {"items": [{"context": "So", "continuation": " 4"}]}),
        (JUDGE, chat_body(answers=["4"], gen_length=8)),
    ],
)
def test_the_clients_id_is_in_the_header_the_reply_the_log_and_the_row(server, path, body):
    name = f"trace{path}"
    response = server.http.post(path, json=body, headers={"X-Request-Id": name})
    (row,) = [row for row in server.rows() if row["request_id"].startswith(f"{name}-")]
    assert response.headers.get_list("x-request-id") == [name] and f'-acdir-{row["request_id"]}"' in response.text
    wait_for(lambda: f"request {row['request_id']} status=ok" in server.log())
    refused = server.http.post(path, json={}, headers={"x-request-id": name})
    assert (refused.status_code, refused.headers["x-request-id"]) == (400, name)


def test_a_hang_up_spares_another_request_with_the_same_id(server):
    def stream():
        body = chat_body(gen_length=48, steps=48, max_tries=1, ignore_eos=True, remask_method="actor_only", stream=True)
        return server.http.stream("POST", CHAT, json=body, headers={"x-request-id": "twin"})

    with stream() as kept:
        with stream():
            pass
        assert kept.read().endswith(b"[DONE]\n\n")
    server.wait_idle()
    rows = [row for row in server.rows() if row["request_id"].startswith("twin-")]
    assert sorted(row["status"] for row in rows) == ["cancelled", "ok"]


@given(st.binary(max_size=300))
def test_any_id_becomes_one_short_printable_word(raw):
    kept = client_request_id({"headers": [(b"x-request-id", raw)]})
    assert len(kept) <= 128 and bool(kept) == bool(raw)
    assert kept.isascii() and kept.isprintable() and not set(kept) & set(" \"'<>\\")


def test_the_histograms_follow_the_row(server):
    server.wait_idle()
    before = server.metrics()
    row = server.choice(block_length=8, max_tries=1, remask_method="actor_only")["acdir"]
    server.ask(LOGLIKELIHOOD, {"items": [{"context": "So", "continuation": " 4"}]})
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert row["queue_s"] < row["first_token_s"] < row["elapsed_s"]
    per_token = (row["elapsed_s"] - row["first_token_s"]) / (row["completion_tokens"] - 1)
    for name, seconds in (("time_to_first_token", row["first_token_s"]), ("request_time_per_output_token", per_token)):
        assert grown[f"acdir_{name}_seconds_count"] == 1
        assert grown[f"acdir_{name}_seconds_sum"] == pytest.approx(seconds)
