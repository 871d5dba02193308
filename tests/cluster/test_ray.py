"""`acdir serve --replicas` on a real Ray. .ci/checks/ray.sh runs this, in a network that has only loopback."""

import contextlib
import ipaddress
import json
import os
import re
import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from acdir_server import Engine
from acdir_server.config.engine_config import DEMO_ACTOR
from tests.api.harness import (
    CHAT,
    COMPLETIONS,
    LOGLIKELIHOOD,
    ROOT,
    UPDATE,
    Server,
    chat_body,
    data_of,
    environment,
    error_of,
    joined,
    wait_for,
)
from tests.api.own_plugins import assert_plugins_work, write_plugins
from tests.weights import write_retrained

pytestmark = [
    pytest.mark.skipif(not os.environ.get("ACDIR_TEST_RAY"), reason=".ci/checks/ray.sh runs it"),
    pytest.mark.timeout(900),
]
PROBLEMS = [
    json.loads(line)["question"] for line in (ROOT / "examples" / "demo_problems.jsonl").read_text().splitlines()
]
ENDLESS = chat_body(gen_length=1024, block_steps=32, ignore_eos=True, llada_fast_mode="dual_cache")


def traced(log):
    """A prefix that logs every address that a command and all its descendants bind or contact."""
    # strace stops a new thread at every call until it makes a listed one. The last is among any thread's first.
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg,set_robust_list"
    return ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-e", "signal=none", "-s", "0", "-o", str(log)]


def addresses_in(log):
    found = re.findall(r'inet_addr\("(.*?)"|AF_INET6, "(.*?)"', log.read_text())
    return {ipaddress.ip_address(four or six.removeprefix("::ffff:")) for four, six in found}


def assert_only_loopback(log):
    assert addresses_in(log) and all(address.is_loopback for address in addresses_in(log)), addresses_in(log)
    assert "htons(53)" not in log.read_text()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def replicas_under(process):
    """By their numbers."""
    found = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if title := re.match(r"ray::ServeReplica:acdir-\w+-(\d+)", " ".join(child.cmdline())):
                found[int(title[1])] = child
    return found


def essence(reply):
    return [
        (each["acdir"]["output_sha256"], each["acdir"]["forward_passes"], each["finish_reason"])
        for each in reply["choices"]
    ]


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    flags = ["--replicas", 2, "--max_batch_size", 4, "--enable_admin", *write_plugins(folder)]
    with Server(folder, *flags, prefix=traced(folder / "calls"), cwd=folder, env={"PYTHONPATH": ROOT}) as running:
        yield running


class TestPrivateRay:
    """In order: the last test stops the server."""

    def test_answers_equal_a_single_servers_and_share_one_stats_file(self, cluster, tmp_path):
        asked = [(CHAT, chat_body(question)) for question in PROBLEMS[:3]]
        asked.append((CHAT, chat_body(n=3, temperature=1, seed=5, max_tokens=32, llada_fast_mode="dual_cache")))
        asked.append((COMPLETIONS, {"prompt": ["Tom has", "So 3 +"], "max_tokens": 8, "logprobs": 1}))
        with Server(tmp_path) as single, ThreadPoolExecutor(len(asked)) as pool:
            wanted, got = (list(pool.map(server.ask, *zip(*asked, strict=True))) for server in (single, cluster))
        assert list(map(essence, got)) == list(map(essence, wanted))
        rows = cluster.rows(status="ok")
        assert len(rows) == 8 and {row["replica"] for row in rows} == {0, 1}
        chunks = cluster.stream(CHAT, asked[0][1] | {"trace": True})
        assert joined(chunks) == wanted[0]["choices"][0]["message"]["content"]
        steps = [chunk for chunk in chunks if "step" in chunk["choices"][0].get("acdir", {})]
        assert len(steps) == wanted[0]["choices"][0]["acdir"]["forward_passes"]

    def test_plugins_and_likelihoods(self, cluster, tmp_path):
        assert_plugins_work(cluster.choice)
        items = [{"context": question, "continuation": " 42"} for question in PROBLEMS[:4]]
        data = cluster.ask(LOGLIKELIHOOD, {"items": items})["data"]
        with Engine(device="cpu") as engine:
            wanted = [each.loglikelihood for each in engine.loglikelihood(items)]
        assert [entry["loglikelihood"] for entry in data] == pytest.approx(wanted, abs=1e-3)
        assert {entry["acdir"]["replica"] for entry in data} == {0, 1}
        # A restarted replica must run the code that the others run, whatever has become of the files.
        (cluster.folder / "My-Rule.py").write_text("raise SystemExit")

    def test_work_avoids_a_busy_replica_and_a_hang_up_cancels(self, cluster):
        with cluster.pending(ENDLESS):
            cluster.wait_until(running=1)
            [free] = {cluster.choice(max_tokens=4)["acdir"]["replica"] for _ in range(4)}
        cluster.wait_idle()
        [row] = wait_for(lambda: cluster.rows(status="cancelled"))
        assert row["replica"] == 1 - free

    def test_a_killed_replica_loses_no_request_breaks_its_stream_and_comes_back(self, cluster):
        bodies = [chat_body(question, gen_length=16) for question in PROBLEMS[:16]]
        wanted = [essence(cluster.ask(CHAT, body)) for body in bodies[:4]]
        begun, lines = threading.Event(), []

        def stream():
            with cluster.http.stream("POST", CHAT, json=ENDLESS | {"stream": True, "trace": True}) as response:
                for line in response.iter_lines():
                    lines.append(line)
                    if '"step"' in line:
                        begun.set()

        with ThreadPoolExecutor(1 + len(bodies)) as pool:
            streaming = pool.submit(stream)
            assert begun.wait(60)
            victim = 1 - cluster.choice(max_tokens=4)["acdir"]["replica"]
            process = replicas_under(cluster.process)[victim]
            process.suspend()  # So that it is sure to hold requests when it dies.
            replies = [pool.submit(cluster.ask, CHAT, body) for body in bodies]
            wait_for(lambda: (now := cluster.health())["running"] + now["waiting"] > 10)
            process.kill()
            replies = [reply.result() for reply in replies]
            streaming.result()
        assert list(map(essence, replies[:4])) == wanted
        assert any(reply["choices"][0]["acdir"]["replica_retries"] for reply in replies)
        assert all(len(cluster.rows(request_id=reply["id"].rpartition("-")[2])) == 1 for reply in replies)
        assert "event: error" in lines and "was lost" in data_of("\n".join(lines))[-1]["error"]["message"]

        wait_for(lambda: cluster.health()["engine"].startswith("2 of 2"), 240, "the replica's return")
        assert {choice["acdir"]["replica"] for choice in cluster.chat(n=2, max_tokens=4)["choices"]} == {0, 1}
        assert len({json.dumps(row["plugins"]) for row in cluster.rows()}) == 1

    def test_new_weights_and_sleep_reach_every_replica_and_one_that_restarts(self, cluster, tmp_path):
        def served():
            choices = cluster.complete("Tom has", n=2, gen_length=8, ignore_eos=True, logprobs=1)["choices"]
            assert {each["acdir"]["replica"] for each in choices} == {0, 1}
            return {(each["acdir"]["actor_hash"], *each["logprobs"]["token_logprobs"]) for each in choices}

        [old], folder = served(), write_retrained(DEMO_ACTOR, tmp_path / "new")
        refusal = error_of(cluster.post(UPDATE, {"model_path": str(tmp_path)}))
        assert "config.json is missing" in refusal["message"] and served() == {old}
        digest = cluster.ask(UPDATE, {"model_path": str(folder)})["actor_hash"]
        [new] = served()
        assert new[0] == digest != old[0] and new[1:] != old[1:]
        assert cluster.http.post("/sleep?level=2").json() == {"is_sleeping": True}
        assert error_of(cluster.post(CHAT, chat_body()), 503)["code"] == "engine_asleep"
        replicas_under(cluster.process)[0].kill()
        wait_for(lambda: cluster.health()["engine"].startswith("1 of 2"), what="the replica's loss")
        assert cluster.http.post("/wake_up").json() == {"is_sleeping": False}
        wait_for(lambda: cluster.health()["engine"].startswith("2 of 2"), 240, "the replica's return")
        assert served() == {new}

    def test_it_stops_all_that_it_started_and_has_kept_to_loopback(self, cluster):
        started = psutil.Process(cluster.process.pid).children(recursive=True)
        cluster.process.terminate()
        assert cluster.process.wait(60) == 0, cluster.log()
        wait_for(lambda: not any(map(is_alive, started)), what="the end of Ray's processes")
        assert len(started) > 4
        assert_only_loopback(cluster.folder / "calls")


def test_on_a_running_cluster_plugins_arrive_and_replicas_leave_when_the_front_end_is_killed(tmp_path):
    own = tmp_path / "own"
    plugins = write_plugins(own)
    variables = {
        "PYTHONPATH": ROOT,
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    }
    # The nodes get a file system in which the plug-ins' folder is empty, as it would be on another machine.
    elsewhere = ["unshare", "--mount", "sh", "-ec", f'mount -t tmpfs none {own}; exec "$@"', "-"]
    start = [*elsewhere, *traced(tmp_path / "nodes"), sys.executable, "-m", "tests.cluster.nodes"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(start, env=environment(**variables), cwd=ROOT, **pipes) as head:
        flags = ["--replicas", 1, "--ray_address", head.stdout.readline().strip(), *plugins]
        with Server(tmp_path, *flags, env=variables, cwd=own, prefix=traced(tmp_path / "calls")) as server:
            assert "42" in server.choice()["message"]["content"]
            assert_plugins_work(server.choice)
            [replica] = replicas_under(head).values()
            server.process.kill()
            wait_for(lambda: not is_alive(replica), what="the replica's end")
    assert_only_loopback(tmp_path / "calls")
    assert_only_loopback(tmp_path / "nodes")
