"""A server started with the research server's launch line, an API key and its environment variables."""

import json
import os
import shutil

import httpx
import psutil
import pytest

from acdir_server.config.engine_config import DEMO_ACTOR, DEMO_CRITIC
from tests.api.harness import CHAT, Server, chat_body, error_of, wait_for

KEY = "s3cret"
QUICK = {"gen_length": 2}
TORN = '{"request_id": "cut off by a ki'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    shutil.copytree(DEMO_CRITIC, folder / "critic-step-9")
    flags = (
        "--preset original --actor_forward_backend hf --actor_forward_dtype float32 --gen_length 64 --steps 32 "
        "--block_length 32 --block_steps 16 --temperature 0.0 --no_sample --mask_id 126336 --eos_id -1 --seed 113 "
        "--unmask_policy confidence --sdar_confidence_threshold 0.85 --remask_method count_set --time_embed_dim 0 "
        "--reforward_after_remask --deterministic_joint_argmax --count_logit_bias 0,0.6,0.9 --force_remask_window 1 "
        "--max_total_remask_per_sample 0 --remask_candidate_max_confidence 0 --use_chat_template --prompt_style default"
    )
    paths = ["--ckpt_path", DEMO_ACTOR, "--critic_ckpt_path", folder / "critic-step-9"]
    variables = {
        "ACDIR_API_KEY": KEY,
        "ACDIR_SERVER_PROMPT_PREVIEW_CHARS": 5,
        "LLADA_LMDEPLOY_FAST_MODE": "lmdeploy_cache",
    }
    with Server(folder, *flags.split(), *paths, env=variables, key=KEY) as running:
        yield running


def request_id(server):
    return server.choice(**QUICK)["acdir"]["request_id"]


def stored_ids(path):
    return [json.loads(line)["request_id"] for line in path.read_text().splitlines()]


def test_the_original_preset(server):
    messages = [{"role": "system", "content": "Ann\nhas 3 pens."}, {"role": "user", "content": "How many?"}]
    reply = server.chat(messages, temperature=0.7, max_tokens=5)
    row = reply["choices"][0]["acdir"]
    expected = {
        "gen_length": 64,
        "steps": 32,
        "block_steps": 16,
        "temperature": 0,
        "max_tokens": None,
        "count_logit_bias": "0,0.6,0.9",
        "llada_fast_mode": "block_cache",
        "remask_method": "count_set",
        "prompt_chars": len("Ann\nhas 3 pens.\nHow many?"),
    }
    assert {key: row[key] for key in expected} == expected and reply["model"] == "acdir:critic-step-9"
    assert row["prompt_tokens"] == server.choice("Ann\nhas 3 pens.\nHow many?", **QUICK)["acdir"]["prompt_tokens"]
    (line,) = wait_for(lambda: [line for line in server.log().splitlines() if f"request {row['request_id']}" in line])
    assert line.endswith(r"prompt='Ann\nh'")


@pytest.mark.slow
def test_the_originals_lines_appear_on_standard_output(tmp_path):
    output = tmp_path / "stdout"
    copying_stdout = ("bash", "-c", f'exec "$@" > >(tee {output})', "-")
    with Server(tmp_path, "--preset", "original", prefix=copying_stdout) as server:
        identifier = server.choice(**QUICK, n=2)["acdir"]["request_id"]
        wait_for(lambda: "request done" in output.read_text())
    _, ready, *lines = output.read_text().splitlines()
    assert ready == f"[acdir-server] ready on {server.url}"
    assert [line.partition(f" request_id={identifier} ")[0] for line in lines] == [
        f"[acdir-server] request {what}" for what in ("start", "item done", "item done", "done")
    ]


@pytest.mark.parametrize("role", [{"role": "HUMAN"}, {"role": None}, {}])
def test_any_role_passes_where_messages_are_flattened(server, role):
    messages = [{**role, "content": "Ann has 3 pens."}]
    assert server.choice(messages, **QUICK)["message"] == server.choice("Ann has 3 pens.", **QUICK)["message"]
    assert "role" in error_of(server.post(CHAT, chat_body(messages, flatten_messages=False)))["param"]


def test_a_request_may_repeat_the_servers_model_flags_but_not_change_them(server):
    critic = server.folder / "critic-step-9"
    assert server.chat(**QUICK, preset="original", critic_ckpt_path=f"{critic}/", adapter_path="", rope_scaling=1)
    others = {"preset": "fast", "critic_ckpt_path": "", "adapter_path": str(critic), "quantization": "fp8"}
    for name, value in [*others.items(), ("ckpt_path", ["\0"]), ("ckpt_path", "\0")]:
        error = error_of(server.post(CHAT, chat_body(**{name: value})))
        assert error["param"] == name and f"--{name}" in error["message"]


@pytest.mark.parametrize(
    "header", [None, "", "Bearer", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", b"Bearer \xe9"]
)
def test_the_key_guards_every_route(server, header):
    described = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods if path != "/health"]
    assert len(routes) >= 8
    headers = {} if header is None else {"authorization": header}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as stranger:
        for method, path in [
            *routes,
            ("get", "/openapi.json"),
            ("get", "/docs/../metrics"),
            ("get", "/health/../metrics"),
        ]:
            assert error_of(stranger.request(method, path, json=chat_body()), 401)["code"] == "invalid_api_key"
        assert stranger.get("/health").json() == {"status": "ok"}
    assert "running" in server.health() and KEY not in server.log()
    assert server.http.post(CHAT, json=chat_body(**QUICK), headers={"authorization": f"bearer {KEY}"}).is_success


def test_stats_survive_rotation_truncation_and_deletion(server):
    before, rotated = request_id(server), server.folder / "rows.jsonl.1"
    server.stats_path.rename(rotated)
    for disturb in (
        lambda: None,
        lambda: os.truncate(server.stats_path, 0),
        lambda: shutil.rmtree(server.stats_path.parent),
    ):
        disturb()
        assert [request_id(server), request_id(server)] == stored_ids(server.stats_path)
    assert stored_ids(rotated)[-1] == before


def test_a_torn_line_does_not_spoil_the_next(server):
    server.stats_path.unlink()
    server.stats_path.write_text(TORN)
    after = request_id(server)
    torn, whole = server.stats_path.read_text().splitlines()
    assert torn == TORN and json.loads(whole)["request_id"] == after


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs to limit another process's files")
def test_a_full_disk_is_logged_once_serving_goes_on_and_the_rows_follow(server):
    # A limit on the size of files stands in for the disk: a write stops in mid-row, and later ones fail.
    server.stats_path.write_text(json.dumps({"request_id": "old", "filler": " " * 10**6}) + "\n")
    process = psutil.Process(server.process.pid)
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (server.stats_path.stat().st_size + 100, usual[1]))
    ids = [request_id(server) for _ in range(3)]
    assert server.metrics()["acdir_stats_rows_waiting"] == 3
    process.rlimit(psutil.RLIMIT_FSIZE, usual)
    wait_for(lambda: server.metrics()["acdir_stats_rows_waiting"] == 0)
    assert stored_ids(server.stats_path) == ["old", *ids] and server.log().count("Cannot write stats") == 1


def test_a_stalled_stats_file_stalls_no_request(server):
    server.stats_path.unlink()
    os.mkfifo(server.stats_path)
    reader = os.open(server.stats_path, os.O_RDONLY | os.O_NONBLOCK)
    server.chat("a", **QUICK, n=128)  # More rows than a pipe holds.
    last = request_id(server)
    assert server.metrics()["acdir_stats_rows_waiting"] > 0
    os.set_blocking(reader, True)
    with open(reader) as pipe:
        assert [json.loads(pipe.readline())["request_id"] for _ in range(129)][-1] == last
    server.stats_path.unlink()
    assert [request_id(server)] == stored_ids(server.stats_path)
