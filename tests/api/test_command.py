"""The command line, short of a running server."""

import argparse
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from acdir_server.api import server as server_module
from acdir_server.api.options import ServerOptions
from acdir_server.commands import COMMANDS, main, serve
from acdir_server.commands.flags import read_flags
from acdir_server.config.engine_config import DEMO_ACTOR
from acdir_server.options import EngineOptions
from tests.api.harness import ROOT, environment, tiny_flags


def parse(line):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return read_flags(parser.parse_args(line.split()), EngineOptions).named()


def test_only_the_flags_given_count_as_set():
    assert parse("") == {}
    assert parse("--gen_length 512 --block-length=8") == {"gen_length": 512, "block_length": 8}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--no_sample", {"no_sample": True}),
        ("--no-sample", {"no_sample": True}),
        ("--no-no_sample", {"no_sample": False}),
        ("--no-use-chat-template", {"use_chat_template": False}),
        ("--sdar_confidence_threshold 0.5", {"confidence_threshold": 0.5}),
        ("--count_logit_bias 0,0.6,0.9", {"count_logit_bias": (0, 0.6, 0.9)}),
        ("--count_logit_bias -1,0,1", {"count_logit_bias": (-1, 0, 1)}),
        ("--eos_id -1 --critic_ckpt_path=", {"eos_id": -1, "critic_ckpt_path": ""}),
        ("--llada_fast_mode prefix-cache", {"llada_fast_mode": "block_cache"}),
        ("--remask_method no_op", {"remask_method": "actor_only"}),
    ],
)
def test_spellings(line, named):
    assert parse(line) == named


@pytest.mark.parametrize("arguments", [["--help"], *([name, "--help"] for name in COMMANDS)], ids=" ".join)
def test_help_takes_under_a_second_and_imports_no_torch(arguments):
    before = psutil.Process().cpu_times()
    command = [sys.executable, "-X", "importtime", "-m", "acdir_server", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    after = psutil.Process().cpu_times()
    assert done.returncode == 0 and done.stdout.startswith("usage: acdir")
    assert "| torch\n" not in done.stderr and " torch._C" not in done.stderr
    if arguments[0] in ("--help", "serve"):
        # Processor time, which other tests on the same cores do not stretch.
        assert after.children_user + after.children_system - before.children_user - before.children_system < 1


@pytest.mark.parametrize("moment", ["add_arguments", "run"])
def test_an_early_interrupt_ends_quietly(monkeypatch, capsys, moment):
    monkeypatch.setattr(serve, moment, lambda _: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    assert (main(["serve"]), *capsys.readouterr()) == (130, "", "")


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--block_lenght 8", "Did you mean --block_length?"),
        ("--block_length -1", "--block_length '-1'"),
        ("--temperature nan", "--temperature"),
        ("--port 70000", "--port"),
        ("--api_key k --allow_unauthenticated", "contradicts"),
        ("--count_logit_bias 1,2", "three numbers"),
        ("--llada_fast_mode quick", "full_window"),
        ("--gen_length 1000000", "gen_length"),
        ("--steps 1000000", "context length"),
        ("--max_model_len 1000000", "--rope_scaling"),
        ("--remask_method best", "actor_only"),
        ("--critic_ckpt_path= --preset original", "needs a critic"),
        ("--time_embed_dim 12345", "--time_embed_dim"),
        ("--ckpt_path ./nowhere", "does not exist"),
    ],
)
def test_impossible_settings(bad_start, flags, told):
    assert told in bad_start(*flags.split())


@pytest.mark.parametrize(
    "variable", ["ACDIR_SERVER_LOG_LEVEL", "ACDIR_SERVER_PROMPT_PREVIEW_CHARS", "LLADA_LMDEPLOY_FAST_MODE"]
)
def test_a_bad_variable_is_named(bad_start, monkeypatch, variable):
    monkeypatch.setenv(variable, "nonsense")
    assert variable in bad_start()


def test_a_port_in_use(bad_start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in bad_start("--port", port)


def test_a_stats_path_that_cannot_be_written(bad_start, tmp_path):
    assert "--stats_jsonl" in bad_start("--stats_jsonl", tmp_path)


def test_a_missing_shard(bad_start, tmp_path):
    shutil.copytree(DEMO_ACTOR, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-2-of-2.safetensors"}}')
    assert "model-2-of-2.safetensors is missing" in bad_start("--ckpt_path", tmp_path)


def test_a_critic_for_another_actor(bad_start, tmp_path):
    line = bad_start("--critic_ckpt_path", tiny_flags(tmp_path)[-1])
    assert "width" in line and "train-critic" in line


def test_a_critic_in_another_format(bad_start, tmp_path):
    (tmp_path / "critic.pt").write_bytes(b"\x80\x04not ours")
    assert "train-critic" in bad_start("--critic_ckpt_path", tmp_path / "critic.pt")


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "192.0.2.7"])
def test_an_address_beyond_loopback_without_a_key_is_refused_before_it_is_bound(bad_start, monkeypatch, host):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("the address was bound"))
    line = bad_start("--host", host)
    assert "ACDIR_API_KEY" in line and "--allow_unauthenticated" in line


@pytest.mark.parametrize(
    ("address", "options", "warns"),
    [
        ("0.0.0.0", {"allow_unauthenticated": True}, True),
        ("::", {"api_key": "key"}, False),
        ("127.0.0.2", {}, False),
        ("::1", {}, False),
    ],
)
def test_a_key_or_the_flag_allows_any_address(caplog, address, options, warns):
    server_module.check_exposure(address, ServerOptions(**options))
    assert ("without an API key" in caplog.text) == warns


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_host_or_key_is_refused(bad_start, monkeypatch, empty):
    for flag in ("--host", "--api_key", "--allowed_hosts"):
        assert flag in bad_start(flag, empty)
    monkeypatch.setenv("ACDIR_API_KEY", empty)
    assert "the key is empty" in (line := bad_start()) and "$ACDIR_API_KEY" in line
    assert ServerOptions(api_key=" key\n").api_key == "key"
