"""`acdir train-critic` from end to end, on a tiny actor."""

import gc
import itertools
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from acdir_server.networks.critic.store import load_critic

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.workspace import Workspace
from tests.api.harness import environment

SMALL = """--device cpu --gen_length 12 --block_length 4 --scorer number --rollouts 6 --supervised_steps 12
--supervised_batch 4 --calibration_offsets 0 1 --critic_width 16
--critic_layers 1 --save_seconds 0 --answer_rollouts 3 --answer_steps 6 --answer_batch 3
--sweep_thresholds 0.5 --thresholds 0.5"""


@pytest.fixture(scope="module")
def command(actor, data):
    def arguments(output, *more):
        return list(
            map(str, ["train-critic", "--ckpt_path", actor, "--data", data, "--output", output, *SMALL.split(), *more])
        )

    return arguments


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "critic"
    assert main(command(output)) == 0
    return output


def record(folder):
    return json.loads((folder / "config.json").read_text())["training"]


def assert_same_critic(first, second):
    torch.testing.assert_close(load_critic(first).state_dict(), load_critic(second).state_dict(), atol=1e-6, rtol=0)


def interrupt(monkeypatch, at):
    """Stop the run at this optimizer step, counted over all stages."""
    original, steps = Optimizer.step, itertools.count()

    def step(self, rate):
        if next(steps) == at:
            raise KeyboardInterrupt
        return original(self, rate)

    monkeypatch.setattr(Optimizer, "step", step)


def test_the_critic_serves_and_records_how_it_was_made(actor, trained):
    assert {file.name for file in trained.iterdir()} == {"config.json", "critic.safetensors"}
    facts = record(trained)
    assert (facts["supervised_steps"], facts["data"], facts["validation"]["problems"]) == (12, "train.jsonl", 3)
    with Engine(actor, critic_ckpt_path=trained, device="cpu") as engine:
        stored = engine.generate("1 + 1?").stats
        stats = engine.generate("1 + 1?", remask_method="count_set", unmask_policy="critic", max_tries=2).stats
    # This actor gets nothing right. So its own setting is stored, with the flags, and the judge doubts all answers.
    assert (stored["remask_method"], stored["gen_length"], stored["block_length"]) == ("actor_only", 12, 4)
    assert stats["policy_decisions"] > 0 and stats["answer_score"] < 0.3
    assert (stats["tries"], stats["retry"], facts["chosen_labels"]) == (2, "backtrack", "reference")
    assert any("tries that backtrack" in point["decoding"] for point in facts["validation"]["tried"])


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_critic(command, trained, tmp_path, capsys, caplog):
    output = tmp_path / "critic"
    process = subprocess.Popen([sys.executable, "-m", "acdir_server", *command(output)], env=environment())
    try:
        while process.poll() is None and not Workspace(output).has("supervised"):
            time.sleep(0.002)
    finally:
        process.kill()
        process.wait()
    assert not (output / "config.json").exists()
    assert main(command(output)) == 0
    assert "resuming" in caplog.text and "nothing clearly beats the actor" in capsys.readouterr().out
    assert_same_critic(output, trained)


@pytest.mark.slow
@pytest.mark.parametrize(("at", "told"), [(14, "gate: 2/6"), (25, "judge: 4/6")])
def test_a_stage_resumes_but_not_with_other_flags(command, trained, tmp_path, monkeypatch, refusal, caplog, at, told):
    with monkeypatch.context() as patch:
        interrupt(patch, at)
        assert main(command(tmp_path)) == 130
    assert "pass_budget was None" in refusal(*command(tmp_path, "--pass_budget", 9))
    assert main(command(tmp_path)) == 0
    assert f"{told}, resuming" in caplog.text
    assert_same_critic(tmp_path, trained)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decoding_many_files_together_gives_the_same_critic(command, tmp_path, monkeypatch, device):
    monkeypatch.setattr("acdir_server.training.rollouts._PROBLEMS_IN_A_FILE", 2)
    monkeypatch.setattr("acdir_server.training.critic_training._is_host_bound", lambda config, device: True)
    thresholds = gc.get_threshold()
    for count in (1, 20):
        monkeypatch.setattr("acdir_server.training.critic_training._PARTS_AT_ONCE", count)
        assert main(command(tmp_path / str(count), "--device", device, "--max_memory_gib", 8)) == 0
    apart, together = (load_critic(tmp_path / name).state_dict() for name in ("1", "20"))
    torch.testing.assert_close(together, apart, atol=1e-3, rtol=0)
    assert record(tmp_path / "1")["validation"] == record(tmp_path / "20")["validation"]
    assert gc.get_threshold() == thresholds


@pytest.mark.slow
def test_questions_alone_train_a_critic_and_such_a_run_resumes(command, tmp_path, monkeypatch, capsys, caplog):
    (tmp_path / "q.csv").write_text("question\n" + "".join(f"{n} + 1?\n" for n in range(10)))
    arguments = command(tmp_path / "critic", "--data", tmp_path / "q.csv", "--pass_budget", 30)
    with monkeypatch.context() as patch:
        interrupt(patch, 0)
        assert main(arguments) == 130
    assert main(arguments) == 0
    assert caplog.text.count("careful answers: 0/10") == 1 and "agreement %" in capsys.readouterr().out
    validation = record(tmp_path / "critic")["validation"]
    assert validation["pass_budget"] == 30 and any(point["accuracy"] for point in validation["tried"])


@pytest.mark.slow
def test_a_critic_without_one_gets_a_judge_and_keeps_its_token_network(actor, command, tmp_path):
    first = actor / "critic"
    sizes = ["--critic_width", 32, "--critic_layers", 2]
    steps = ["--supervised_steps", 0, "--calibration_offsets", 0]
    assert main(command(tmp_path, "--critic_ckpt_path", first, *sizes, *steps)) == 0
    before, after = load_critic(first).state_dict(), load_critic(tmp_path).state_dict()
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items()) and len(after) > len(before)


def test_choosing_settings_again_keeps_the_critic_and_stores_what_was_validated(command, trained, tmp_path):
    first = shutil.copytree(trained, tmp_path / "first")
    edited = json.loads((first / "config.json").read_text()) | {"safe_confidence": 0.5, "accept_score": 0.6}
    (first / "config.json").write_text(json.dumps(edited))
    again = ["--critic_ckpt_path", first, "--supervised_steps", 0, "--answer_steps", 0, "--calibration_offsets", -20]
    assert main(command(tmp_path / "again", *again, "--temperature", 1, "--no_sample")) == 0
    assert_same_critic(tmp_path / "again", first)
    config = load_critic(tmp_path / "again").config
    assert (config.safe_confidence, config.accept_score, config.settings["temperature"]) == (0.5, 0.6, 0)
    assert not any("remasks" in point["decoding"] for point in config.training["validation"]["tried"])


@pytest.mark.slow
def test_two_ranks_train_one_critic_under_torchrun(command, trained, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
    program = [Path(__file__).with_name("acdir_counting_groups.py"), *command(tmp_path)]
    variables = environment(GLOO_SOCKET_IFNAME=socket.if_indextoname(1))  # The loopback.
    done = subprocess.run([sys.executable, *launch.split(), *program], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.count(b"nothing clearly beats the actor") == 1
    assert done.stdout.count(b"groups used: 1, still alive: 0") == 2  # A live group's threads can abort a rank's exit.
    assert record(tmp_path)["ranks"] == 2
    assert record(tmp_path)["validation"]["actor_only"] == record(trained)["validation"]["actor_only"]


@pytest.mark.slow
def test_a_critic_is_trained_further_into_a_new_folder(command, trained, tmp_path, refusal):
    further = ["--critic_ckpt_path", trained, "--supervised_steps", 1]
    assert "Leave the flag out" in refusal(*command(tmp_path, *further, "--critic_width", 32))
    assert main(command(tmp_path, *further)) == 0
    change = (load_critic(tmp_path).from_hidden.weight - load_critic(trained).from_hidden.weight).abs().max()
    assert 0 < change < 1e-3


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--supervised_steps", 0], "nothing to train"),
        (["--pass_budget", 0.5], "pass_budget"),
        (["--unmask_policy", "critic"], "tries the gate itself"),
        (["--critic_heads", 3], "multiple of --critic_heads"),
        (["--data", ""], "--data is empty"),
        (["--scorer", "likelihood"], "Use --scorer choice"),
        (["--scorer", "exakt"], "is unknown"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--gen_length", 510], "none of the problems"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_writes(command, tmp_path, refusal, flags, told):
    assert told in refusal(*command(tmp_path / "critic", *flags))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [[], ["--task", "gsm8k"]])
def test_a_run_without_data_is_refused_before_it_writes(actor, tmp_path, refusal, flags):
    arguments = ["train-critic", "--ckpt_path", str(actor), "--output", str(tmp_path / "critic"), *flags]
    assert "Give --data FILE" in refusal(*arguments)
    assert not any(tmp_path.iterdir())


def test_neither_a_model_nor_a_running_run_is_overwritten(command, trained, tmp_path, refusal):
    shutil.copytree(trained, tmp_path / "done")
    assert "already holds a model" in refusal(*command(tmp_path / "done"))
    running = Workspace(tmp_path / "busy")
    running.claim({})
    assert "Another run" in refusal(*command(tmp_path / "busy"))
    assert running.has("run")
    running.release(finished=False)
