"""What users stored with the released version opens whole. That version wrote stored/; record.py tells how."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from acdir_server.networks.critic.store import load_critic
from safetensors.torch import load_file

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.evaluation.folder import RunFolder
from tests.released.runs import EVALUATE, PROMPT, REQUEST, TRAIN, answer_of


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_critic_gives_the_same_scores_and_the_same_answer():
    [released] = lines_of("answer.json")
    with Engine("actor", critic_ckpt_path="critic", device="cpu") as engine:
        assert answer_of(engine) == released | {"scores": pytest.approx(released["scores"], abs=1e-4)}
    assert released["remasked"]


@pytest.mark.slow
def test_an_interrupted_training_goes_on_from_its_checkpoint(caplog):
    caplog.set_level(logging.INFO)
    assert main([*TRAIN, "--output", "training"]) == 0
    assert "supervised: 5/12" in caplog.text and "supervised: 0/12" not in caplog.text
    assert json.loads(Path("training/config.json").read_text())["training"]["tokens_per_step"] == 2
    with Engine("actor", critic_ckpt_path="training", device="cpu") as engine:
        assert engine.generate(PROMPT, **REQUEST, remask_method="count_set", max_tries=1).stats["remask_count"]


@pytest.mark.slow
def test_a_run_that_had_calibrated_its_token_network_keeps_it_and_gains_a_judge(caplog):
    caplog.set_level(logging.INFO)
    stored = load_file("training-2/training-state/checkpoint.safetensors")
    command = [*TRAIN, "--answer_rollouts", "2", "--output", "training-2"]
    assert main([*command, "--pass_cost", "0.5"]) == 2 and "rollouts: " not in caplog.text
    assert main(command) == 0
    assert "rollouts: " not in caplog.text and "supervised: " not in caplog.text
    critic = load_critic(Path("training-2"))
    assert critic.judge and critic.gate
    for name, tensor in critic.state_dict().items():
        if not name.startswith(("judge.", "gate.", "heads.bias")):
            assert torch.equal(tensor, stored[f"best.{name}"])


def test_a_stats_file_is_summarised_and_new_rows_keep_its_keys(capsys):
    rows = lines_of("stats.jsonl")
    assert main(["stats", "stats.jsonl"]) == 0
    printed = capsys.readouterr().out
    assert "count_set" in printed and "actor_only" in printed
    with Engine("actor", critic_ckpt_path="critic", device="cpu") as engine:
        new = engine.generate(PROMPT, **REQUEST).stats
    assert rows[0].keys() <= new.keys()
    released = next(row for row in rows if (row["remask_method"], row["item_index"]) == ("count_set", 0))
    counts = {key: value for key, value in released.items() if key.endswith(("_count", "_tokens", "_passes", "sha256"))}
    assert counts.items() <= new.items()


def test_a_half_finished_evaluation_is_resumed_and_keeps_its_work():
    released = lines_of("whole_predictions.jsonl")
    assert main([*EVALUATE, "--output", "evaluation"]) == 0
    resumed = lines_of("evaluation/predictions.jsonl")
    assert [each["started"] for each in resumed[:2]] == [each["started"] for each in released[:2]]
    for old, new in zip(released, resumed, strict=True):
        assert (old["id"], old["correct"]) == (new["id"], new["correct"])
        assert old["stats"]["output_sha256"] == new["stats"]["output_sha256"]
    assert json.loads(Path("evaluation/summary.json").read_text())["complete"]


def test_an_evaluation_whose_file_was_misread_is_refused_with_the_cause_and_stays_readable(capsys):
    rows = [row | {"context": "Count in tens."} for row in lines_of("sums.jsonl")]  # The released reader dropped it.
    Path("sums.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert main([*EVALUATE, "--output", "evaluation"]) == 2
    told = capsys.readouterr().err
    assert "dropped passages" in told and "another --output" in told
    assert RunFolder(Path("evaluation")).write_summary()["count"] == 2
