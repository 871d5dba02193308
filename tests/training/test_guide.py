"""The commands of docs/guides/training.md, at a small size on real weights. .ci/checks/pretrained.sh runs this."""

import json
import os
import re

import pytest

from acdir_server.commands import main
from tests.api.harness import ROOT, Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("ACDIR_TEST_HUB"), reason="downloads 270 MB: set ACDIR_TEST_HUB=1"),
]
GUIDE = (ROOT / "docs" / "guides" / "training.md").read_text()
TRAIN_ACTOR, TRAIN_CRITIC, SERVE, TRAIN_DRAFTER, SERVE_DRAFTER = map(str.split, re.findall(r"^acdir (.+)", GUIDE, re.M))
SMALL_CRITIC = (
    "--rollouts 2 --supervised_steps 1 --supervised_batch 2 --validation_size 1 --calibration_offsets 0 "
    "--answer_steps 0 --critic_width 16 --thresholds 0.5 --sweep_thresholds 0.5"
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, genres in {"actor": "jazz rock pop blues folk soul funk metal", "critic": "rap opera dance"}.items():
        rows = [{"question": f"Play some {genre}", "answer": "play()"} for genre in genres.split()]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def served(command, folder):
    return Server(folder, *(folder / word if word.startswith("my-") else word for word in command[1:]))


def test_a_public_model_becomes_a_served_actor_with_a_critic(tmp_path):
    assert main([*TRAIN_ACTOR, "--steps", "16", "--batch_size", "1", "--block_length", "4"]) == 0
    assert main([*TRAIN_CRITIC, *SMALL_CRITIC.split()]) == 0
    with served(SERVE, tmp_path) as server:
        assert server.choice("Play some salsa", remask_method="count_set")["message"]["content"] == "play()"


def test_a_public_model_gets_a_drafter_that_keeps_its_text(tmp_path):
    small = "--steps 2 --batch_size 1 --gen_length 6 --block_length 4 --lora_rank 8"
    assert main([*TRAIN_DRAFTER, *small.split()]) == 0
    with served(SERVE_DRAFTER, tmp_path) as server:
        drafted, plain = (
            server.choice("Play some salsa", max_tokens=8, trace=True, **fields)
            for fields in ({}, {"algorithm": "autoregressive"})
        )
    assert drafted["message"] == plain["message"]
    assert any("accepted" in record for record in drafted["acdir"]["trace"])
