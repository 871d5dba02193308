"""Writes flags.json and stored/ with the released code. Their content is never edited by hand.

In an empty folder: PYTHONPATH=CHECKOUT_OF_THE_RELEASE python PATH/tests/released/record.py
"""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

from acdir_server.training.critic_stages import Stages
from runs import EVALUATE, PROMPT, REQUEST, REWARD, TRAIN, answer_of, flags

from acdir_server import Engine
from acdir_server.commands import COMMANDS, main
from tests import tiny
from tests.api.harness import Server

HERE = Path(__file__).parent


def interrupted(method, at, output):
    original = getattr(Stages, method)

    def step(self, number, *more):
        if number == at:
            raise KeyboardInterrupt
        return original(self, number, *more)

    with mock.patch.object(Stages, method, step):
        assert main([*TRAIN, *REWARD, "--output", output]) == 130


def store():
    tiny.CONFIG = dataclasses.replace(tiny.CONFIG, d_model=32, n_heads=1, mlp_hidden_size=32)
    Path("actor").mkdir()
    tiny.write_checkpoint(Path("actor"))
    shutil.rmtree("actor/critic")
    rows = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(30)]
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main([*TRAIN, *REWARD, "--output", "critic"]) == 0
    interrupted("supervised_step", 5, "training")

    with Engine("actor", critic_ckpt_path="critic", device="cpu") as engine:
        Path("answer.json").write_text(json.dumps(answer_of(engine)) + "\n")

    actor, critic = Path("actor").resolve(), Path("critic").resolve()
    with Server(Path("server").resolve(), "--ckpt_path", actor, "--critic_ckpt_path", critic) as server:
        for method in ("count_set", "actor_only"):
            server.chat(PROMPT, **REQUEST, remask_method=method, n=2)
    server.stats_path.rename("stats.jsonl")
    shutil.rmtree("server")

    assert main([*EVALUATE, "--output", "evaluation"]) == 0
    lines = Path("evaluation/predictions.jsonl").read_text().splitlines(keepends=True)
    Path("evaluation/predictions.jsonl").rename("whole_predictions.jsonl")
    Path("evaluation/predictions.jsonl").write_text("".join(lines[:2]) + lines[2][:90])  # As a kill leaves it.
    Path("evaluation/summary.json").unlink()


if __name__ == "__main__":
    (HERE / "flags.json").write_text(json.dumps({each: " ".join(flags(each)) for each in COMMANDS}, indent=1) + "\n")
    store()
    shutil.rmtree(HERE / "stored", ignore_errors=True)
    shutil.copytree(".", HERE / "stored", ignore=shutil.ignore_patterns(".locks", "lock"))
